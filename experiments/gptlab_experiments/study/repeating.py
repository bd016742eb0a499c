"""The command that repeats a study whose plan has been amended."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gptlab import Experiment
from gptlab.config import CORE_OPTIONS, Layer, Registry, flag, merge
from gptlab.support import quoted, to_json
from gptlab_experiments.catalog import built_in
from gptlab_experiments.study.arms import recipes
from gptlab_experiments.study.plan import Plan, Recipe

IN_PYTHON = "gptlab_experiments.run_study("


def command_for(plan: Plan, folder: Path, registry: Registry) -> str:
    """In the language that the study was asked in, unless only Python can name an arm."""
    settings = merge(plan.flags) | plan.options | {"out": str(folder)}
    settings.pop("fresh", None)
    arms, plugins = [_spec(arm, registry) for arm in plan.arms], [*map(str, registry.files)]
    if plan.command.startswith(IN_PYTHON) or not all(isinstance(arm, str) for arm in arms):
        return in_python(arms, settings, plugins)
    flags = [f"--plugin={file}" for file in plugins]
    for key, value in settings.items():
        is_paths = key in CORE_OPTIONS and CORE_OPTIONS[key].is_path and isinstance(value, tuple)
        flags += [f"{flag(key)}={_spelt(each)}" for each in (value if is_paths else [value])]
    return in_a_shell(["study", *arms, *flags])


def in_python(arms: Sequence[object], settings: Layer, plugins: object) -> str:
    listed = [*map(repr, arms), *(f"{key}={value!r}" for key, value in settings.items())]
    return f"{IN_PYTHON}{', '.join(listed + ([f'plugins={plugins!r}'] if plugins else []))})"


def in_a_shell(words: Sequence[object]) -> str:
    return " ".join(map(quoted, ["run-exp", *words]))


def _spec(recipe: Recipe, registry: Registry) -> str | Experiment:
    if recipe.file or recipe.changes:
        return recipe.file or recipe.name
    is_ours = recipe.name in built_in() and to_json(recipes([recipe.name], registry)) == to_json(
        [recipe]
    )
    return recipe.name if is_ours else Experiment(recipe.name, **merge(recipe.own))


def _spelt(value: Any) -> str:
    """Unlike `show`, to the last digit, and with None as every option reads it."""
    if isinstance(value, tuple | list):
        return ",".join(map(_spelt, value))
    return str(value)
