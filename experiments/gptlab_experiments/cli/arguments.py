"""What must be read from the arguments, or mended in them, before cyclopts parses them."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_origin

from gptlab.config import CORE_OPTIONS, Registry, flag, key_of, read_toml
from gptlab_experiments.catalog import built_in, is_file

BETWEEN_PATHS = "\0"
"""Joins a glob's files into one word, since cyclopts takes minutes over thousands of them."""


def with_hyphens(words: Sequence[str]) -> list[str]:
    """A W&B sweep spells flags with underscores."""
    spelt = []
    for before, word in itertools.pairwise(["", *words]):
        name, equals, value = word.partition("=")
        is_flag = name.startswith("--") and before != "--prompt"
        spelt.append(name.replace("_", "-") + equals + value if is_flag else word)
    return spelt


def split_toml(path: Path | None) -> tuple[dict[str, Any], list[str]]:
    """The file's settings, and the plugins that it names."""
    settings = read_toml(path) if path else {}
    plugins = settings.pop("plugin", [])
    return settings, [str(p) for p in (plugins if isinstance(plugins, list) else [plugins])]


def plugin_files(words: Sequence[str]) -> list[str]:
    """Plugins bring flags, so they are loaded first. A .py file after --data is only text."""
    switches = {flag(key) for key, option in CORE_OPTIONS.items() if option.kind is bool}
    switches |= {"--json", "--tune-lr"}
    files, owner = [], None
    for word in words:
        if word.startswith("--"):
            owner, equals, word = word.partition("=")
            if owner in switches or owner.startswith("--no-"):
                owner = None
            if not equals or owner is None:
                continue
        if owner == "--plugin" or (owner in (None, "--experiment") and is_file(word)):
            files.append(word)
        elif owner == "--config":
            files += split_toml(Path(word))[1]
        owner = owner if owner == "--data" else None
    return files


def with_values_attached(words: Sequence[str], registry: Registry) -> list[str]:
    """Accept `--bias false`, `--betas 0.9 0.95`, and `--data *.txt` as a shell expands it."""
    result: list[str] = []
    name, taken = "", 0
    for word in words:
        option = registry.options.get(key_of(name))
        kind = option.kind if option else None
        if word.startswith("--"):
            name, taken = word.partition("=")[0], int("=" in word)
            result.append(word)
            continue
        if kind is bool and not taken and word.lower() in ("true", "false"):
            result[-1] += f"={word}"
        elif name == "--data" and taken and _is_more_data(word, after=result[-1]):
            result[-1] += BETWEEN_PATHS + word
        elif get_origin(kind) is tuple and taken and re.fullmatch(r"[\d.]+,?", word):
            result[-1] += f",{word}"
        else:
            name = name if not taken and kind is not bool else ""
            result.append(word)
        taken += 1
    return result


def _is_more_data(word: str, after: str) -> bool:
    """Rather than a run, or an experiment's name or file, that was typed after the flags."""
    if is_file(word):
        return is_file(after)
    is_run = any(map(os.path.exists, (f"{word}/config.json", f"{word}/plan.json")))
    return os.path.lexists(word) and not is_run and not (word.isidentifier() and word in built_in())
