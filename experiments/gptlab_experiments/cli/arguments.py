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


def parse_words(
    words: Iterable[str], options: Mapping[str, Option], max_experiments: float
) -> tuple[list[str], dict[str, Any]]:
    """Split a command line into its positional arguments, and its flags' values by key.

    Values stay as text, since the core parses them. Up to `max_experiments` of the positional
    arguments may be experiments' files.
    """
    positionals: list[str] = []
    flags: dict[str, Any] = {}
    queue = deque(words)
    while queue:
        word = queue.popleft()
        if word == "--":
            return [*positionals, *queue], flags
        if not word.startswith("--") or word == "--help":
            positionals.append(word)
            continue
        name, has_equals, text = word.partition("=")
        key, value = _parse_flag(key_of(name), text if has_equals else None, queue, options)
        if key in REPEATABLE:
            flags.setdefault(key, []).append(value)
            if key == "data":
                wants_experiment = len(positionals) + ("experiment" in flags) < max_experiments
                flags[key] += _take_more_data(
                    word if has_equals else value, queue, wants_experiment
                )
        elif key in flags:
            raise GptlabError(f"{flag(key)} is given twice. Keep one.")
        elif value is not None:
            flags[key] = value
    return positionals, flags


def _parse_flag(
    key: str, text: str | None, queue: deque[str], options: Mapping[str, Option]
) -> tuple[str, Any]:
    """Return a flag's key and value. The value is the `text` after its =, or is in `queue`."""
    bare_key = key if key in options else key.removeprefix("no_")
    if bare_key in options and options[bare_key].kind is bool:
        if text is None:
            text = queue.popleft() if queue and queue[0].lower() in ("true", "false") else "true"
        if text.lower() in ("none", "null"):
            return bare_key, None
        value = options[bare_key].parse(text)
        return bare_key, value if bare_key == key else not value
    has_next_value = bool(queue) and (key == "prompt" or not queue[0].startswith("--"))
    if text is None and bare_key == key and has_next_value:
        text = queue.popleft()
    if key not in options:
        return key, text or ""  # the flag of a plugin that is not loaded yet, or a mistake
    if text is None and key == "html":  # its value may be left out
        return key, ""
    if text is None:
        raise GptlabError(f"{flag(key)} needs a value.")
    is_tuple = get_origin(options[key].kind) is tuple and not options[key].is_path
    while is_tuple and queue and re.fullmatch(r"[\d.]+,?", queue[0]):  # --betas 0.9 0.95
        text += f",{queue.popleft()}"
    return key, text


def _take_more_data(typed: str, queue: deque[str], wants_experiment: bool) -> list[str]:
    """Take from `queue` the other paths that a shell expanded `--data *` into, after `typed`.

    Raise if a .py file among them could be either text to train on or an experiment to run.
    """
    existing = list(itertools.takewhile(os.path.lexists, queue))

    def is_data(word: str) -> bool:
        """Return whether `word` is text to train on, and not a run, an experiment or a flag."""
        if is_file(word) and not word.startswith("--"):
            return only_code or not wants_experiment
        is_run = any(map(os.path.exists, (f"{word}/config.json", f"{word}/{PLAN}")))
        return not (is_run or word.startswith("--") or (word.isidentifier() and word in built_in()))

    data: list[str] = []
    only_code = is_file(typed)
    for word in itertools.takewhile(is_data, existing):
        data.append(queue.popleft())
        only_code = only_code and is_file(word)
    for word in existing[len(data) :]:
        # One glob gives paths that exist, and that are all absolute or all relative.
        is_same_glob = (
            os.path.lexists(typed) and Path(typed).is_absolute() == Path(word).is_absolute()
        )
        if word.startswith("--") or (
            is_file(word) and (is_same_glob or not sets_experiment(word, plainly=True))
        ):
            raise GptlabError(
                f"{word} follows --data, so it could be text to train on or something to run. "
                "Nothing was run.\nIf it is text, quote the pattern, as in --data 'folder/*', or "
                "give it a --data of its own. Otherwise put it before --data."
            )
    return data
