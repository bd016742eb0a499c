"""Parsing a study's arms from what the user typed: experiments, KEY=VALUE changes, or placebo."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gptlab import Experiment, GptlabError
from gptlab.config import (
    OutputConfig,
    Overrides,
    Registry,
    flag,
    key_of,
    keys_of,
    overrides_of,
    parse_overrides,
)
from gptlab.plugins import Plugin, load_registry
from gptlab_experiments.catalog import find_experiment, is_file
from gptlab_experiments.study.arms import format_settings
from gptlab_experiments.study.plan import PLACEBO, ArmDefinition

ArmSpec = str | Experiment | Mapping[str, Any]
"""An arm as the user gives it."""
_KEY_EQUALS = r"\s*[\w-]+\s*="


def parse_arms(specs: Sequence[ArmSpec], registry: Registry) -> list[ArmDefinition]:
    """Return each arm's definition. The first is the control, which KEY=VALUE arms change."""
    arms: list[ArmDefinition] = []
    for name, spec in map(split_name, specs):
        arm = _parse_arm(spec, arms[0] if arms else None, registry)
        arms.append(dataclasses.replace(arm, name=name, typed=str(spec)) if name else arm)
    return arms


def plugins_of_arms(specs: Sequence[ArmSpec]) -> list[Plugin]:
    """Return the plugins that the experiments among `specs` bring with them."""
    experiments = [_as_experiment(spec) for _, spec in map(split_name, specs)]
    return [plugin for experiment in experiments if experiment for plugin in experiment.plugins]


def split_name(spec: ArmSpec) -> tuple[str | None, ArmSpec]:
    """Split `NAME:ARM` into its name and its arm. The name is None if there is none.

    The colons in `data=hf:a/b` and `C:\\idea.py` do not end a name.
    """
    if not isinstance(spec, str) or ":" not in spec or re.match(_KEY_EQUALS, spec):
        return None, spec
    named_change = re.fullmatch(rf"(.*?):({_KEY_EQUALS}.*)", spec, re.DOTALL)
    is_on_a_drive = os.path.splitdrive(spec)[0] and is_file(spec) and not named_change
    if os.path.lexists(spec) or is_on_a_drive:
        return None, spec
    parts = named_change.groups() if named_change else spec.split(":", 1)
    name, arm = (part.strip() for part in parts)
    if not (name and arm):
        raise GptlabError(f"{spec!r} must be a name, a colon and an arm, as in Rotary:pos=rope.")
    return name, arm


def is_change(spec: str) -> bool:
    """Return whether a typed arm is a change to the control, and so names no experiment."""
    return spec == PLACEBO or bool(re.match(_KEY_EQUALS, spec))


def parse_change(spec: str) -> dict[str, str]:
    """Return the settings, still as text, that a KEY=VALUE arm or the placebo changes."""
    return parse_key_values("init_salt=1" if spec == PLACEBO else spec)


def _as_experiment(spec: ArmSpec) -> Experiment | None:
    """Return the experiment that `spec` is or names, or None if it is a change to the control."""
    if isinstance(spec, str) and not is_change(spec):
        return find_experiment(spec, [PLACEBO])
    return spec if isinstance(spec, Experiment) else None


def _parse_arm(spec: ArmSpec, control: ArmDefinition | None, registry: Registry) -> ArmDefinition:
    """Return the definition of one arm. `control` is None if this arm is the control."""
    if experiment := _as_experiment(spec):
        settings: list[Overrides] = [
            parse_overrides(source, registry) for source in overrides_of(experiment)
        ]
        is_from_file = isinstance(spec, str) and is_file(spec)
        file = str(experiment.plugins[0]) if is_from_file else None
        files = [each for each in experiment.plugins if isinstance(each, str | os.PathLike)]
        plugins = tuple(map(str, load_registry(files).files)) if files else ()
        return ArmDefinition(experiment.name, experiment.name, settings, [], file, plugins=plugins)
    if spec == PLACEBO and not control:
        raise GptlabError("placebo is a copy of the control, so it cannot come first.")
    if isinstance(spec, Mapping):
        name, given = format_settings(spec, ","), spec
    else:
        name, given = str(spec), parse_change(str(spec))
    change = parse_overrides(given, registry)
    check_may_differ(change)
    base = control or ArmDefinition("", "baseline", [], [])
    return base.with_change(name, change)


def parse_key_values(text: str) -> dict[str, str]:
    """Parse comma-separated KEY=VALUE pairs: `a=1,b=2,3` gives {"a": "1", "b": "2,3"}."""
    values: dict[str, str] = {}
    for pair in re.split(rf",(?={_KEY_EQUALS})", text.strip().rstrip(",")):
        key, equals, value = pair.partition("=")
        if not equals or key_of(key) in values:
            raise GptlabError(f"{text!r} must be KEY=VALUE pairs, with commas and each key once.")
        values[key_of(key)] = value.strip()
    return values


def check_may_differ(change: Overrides) -> None:
    """Raise if `change` sets the seed or an output setting, which all arms must have in common."""
    if keys := sorted(change.keys() & {"seed", *keys_of(OutputConfig)}):
        raise GptlabError(
            f"A study gives all its arms the same {flag(keys[0])}. Pass it as a flag."
        )
