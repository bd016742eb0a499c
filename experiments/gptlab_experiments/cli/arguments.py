"""Telling flags and their values from the other words of a command.

argparse cannot do this part: `--bias false` and `--bias rope` must both work, a sweep writes
`--tie_embeddings=False`, and the words must be read once before plugins have added their flags.
"""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin

from gptlab import GptlabError
from gptlab.config import Option, flag, key_of
from gptlab_experiments.catalog import built_in, is_file, sets_experiment
from gptlab_experiments.study.plan import PLAN, REPEATABLE


def read_words(
    words: Iterable[str], options: Mapping[str, Option], experiments: float
) -> tuple[list[str], dict[str, Any]]:
    """The other words, and the flags by key. Values stay text, for the core parses them.

    Up to `experiments` of the other words may name files to run.
    """
    others: list[str] = []
    flags: dict[str, Any] = {}
    queue = deque(words)
    while queue:
        word = queue.popleft()
        if word == "--":
            return [*others, *queue], flags
        if not word.startswith("--") or word == "--help":
            others.append(word)
            continue
        name, attached, text = word.partition("=")
        key, value = _read_flag(key_of(name), text if attached else None, queue, options)
        if key in REPEATABLE:
            flags.setdefault(key, []).append(value)
            if key == "data":
                wanted = len(others) + ("experiment" in flags) < experiments
                flags[key] += _more_data(word if attached else value, queue, wanted)
        elif key in flags:
            raise GptlabError(f"{flag(key)} is given twice. Keep one.")
        elif value is not None:
            flags[key] = value
    return others, flags


def _read_flag(
    key: str, text: str | None, queue: deque[str], options: Mapping[str, Option]
) -> tuple[str, Any]:
    """Its key and its value: the `text` after its = sign, or words taken from `queue`."""
    plain = key if key in options else key.removeprefix("no_")
    if plain in options and options[plain].kind is bool:
        if text is None:
            text = queue.popleft() if queue and queue[0].lower() in ("true", "false") else "true"
        on = None if text.lower() in ("none", "null") else options[plain].parse(text)
        return plain, on if plain == key or on is None else not on
    if (
        text is None
        and queue
        and plain == key
        and (key == "prompt" or not queue[0].startswith("--"))
    ):
        text = queue.popleft()
    if key not in options:
        return key, text or ""  # a plugin's that is not loaded yet, or a mistake
    if text is None:
        raise GptlabError(f"{flag(key)} needs a value.")
    is_tuple = get_origin(options[key].kind) is tuple and not options[key].is_path
    while is_tuple and queue and re.fullmatch(r"[\d.]+,?", queue[0]):  # --betas 0.9 0.95
        text += f",{queue.popleft()}"
    return key, text


def _more_data(typed: str, queue: deque[str], wants_experiment: bool) -> list[str]:
    """The rest of what a shell made of `--data *`, whose first word was `typed`."""
    matched = list(itertools.takewhile(os.path.lexists, queue))

    def is_data(word: str) -> bool:
        """Rather than a run, or an experiment's name or file, that was typed after the flags."""
        if is_file(word) and not word.startswith("--"):
            return only_code or not wants_experiment
        is_run = any(map(os.path.exists, (f"{word}/config.json", f"{word}/{PLAN}")))
        return not (is_run or word.startswith("--") or (word.isidentifier() and word in built_in()))

    data: list[str] = []
    only_code = is_file(typed)
    for word in itertools.takewhile(is_data, matched):
        data.append(queue.popleft())
        only_code = only_code and is_file(word)
    for word in matched[len(data) :]:
        # One pattern gives paths that exist, and that are all absolute or all relative.
        alike = os.path.lexists(typed) and Path(typed).is_absolute() == Path(word).is_absolute()
        if word.startswith("--") or (
            is_file(word) and (alike or not sets_experiment(word, plainly=True))
        ):
            raise GptlabError(
                f"{word} follows --data, so it could be text to train on or something to run. "
                "Nothing was run.\nIf it is text, quote the pattern, as in --data 'folder/*', or "
                "give it a --data of its own. Otherwise put it before --data."
            )
    return data
