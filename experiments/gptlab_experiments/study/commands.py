"""Writing the shell command or the Python call that reproduces a study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gptlab import Experiment
from gptlab.config import Overrides, Registry, flag, merge
from gptlab.support import shell_quote, to_json
from gptlab_experiments.catalog import built_in
from gptlab_experiments.study.parse_arms import parse_arms
from gptlab_experiments.study.plan import REPEATABLE, ArmDefinition, Plan

_PYTHON_PREFIX = "gptlab_experiments.run_study("


def format_command(plan: Plan, folder: Path, registry: Registry) -> str:
    """Return a shell command or a Python call that reproduces `plan` in `folder`.

    It is Python if the study was started from Python, or if an arm cannot be typed in a shell.
    """
    settings = merge(plan.flags) | plan.options | {"out": str(folder)}
    settings.pop("fresh", None)
    arms = [_to_spec(arm, registry) for arm in plan.arms]
    plugins = [str(file) for file in registry.files]
    if plan.command.startswith(_PYTHON_PREFIX) or not all(isinstance(arm, str) for arm in arms):
        return format_python_call(arms, settings, plugins)
    flags = [f"--plugin={file}" for file in plugins]
    for key, value in settings.items():
        values = value if key in REPEATABLE and isinstance(value, tuple | list) else [value]
        flags += [f"{flag(key)}={_format_exactly(item)}" for item in values]
    return format_shell_command(["study", *arms, *flags])


def format_python_call(arms: Sequence[object], settings: Overrides, plugins: object) -> str:
    """Return the source code of a call of `run_study` with these arguments."""
    arguments = [repr(arm) for arm in arms]
    arguments += [f"{key}={value!r}" for key, value in settings.items()]
    if plugins:
        arguments.append(f"plugins={plugins!r}")
    return f"{_PYTHON_PREFIX}{', '.join(arguments)})"


def format_shell_command(args: Sequence[object]) -> str:
    """Return the `run-exp` command with these arguments, quoted for a shell."""
    return " ".join(map(shell_quote, ["run-exp", *args]))


def _to_spec(arm: ArmDefinition, registry: Registry) -> str | Experiment:
    """Return the string that parses to `arm`, or an `Experiment` if no string does."""
    if arm.typed:
        return f"{arm.name}:{arm.file or arm.typed}"
    if arm.file or arm.changes:
        return arm.file or arm.name
    if arm.name in built_in():
        (definition,) = parse_arms([arm.name], registry)
        if to_json(definition) == to_json(arm):
            return arm.name
    return Experiment(arm.name, **merge(arm.own))


def _format_exactly(value: Any) -> str:
    """Return a value as it is typed after a flag, with enough digits to parse back equal."""
    if isinstance(value, tuple | list):
        return ",".join(map(_format_exactly, value))
    return str(value)
