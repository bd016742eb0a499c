"""From the words that name a study's arms to their recipes."""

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
from gptlab.plugins import Plugin
from gptlab_experiments.catalog import find_experiment, is_file
from gptlab_experiments.study.arms import pairs
from gptlab_experiments.study.plan import PLACEBO, Recipe

ArmSpec = str | Experiment | Mapping[str, Any]
_CHANGE = r"\s*[\w-]+\s*="


def recipes(specs: Sequence[ArmSpec], registry: Registry) -> list[Recipe]:
    arms: list[Recipe] = []
    for name, spec in map(_named, specs):
        arm = _recipe(spec, arms[0] if arms else None, registry)
        arms.append(dataclasses.replace(arm, name=name, typed=str(spec)) if name else arm)
    return arms


def plugins_among(specs: Sequence[ArmSpec]) -> list[Plugin]:
    experiments = filter(None, (_experiment(spec) for _, spec in map(_named, specs)))
    return [plugin for experiment in experiments for plugin in experiment.plugins]


def _named(spec: ArmSpec) -> tuple[str | None, ArmSpec]:
    """`Canon:attn=canon` is a name and an arm. `data=hf:a/b` and `C:\\idea.py` are only arms."""
    if not isinstance(spec, str) or ":" not in spec or re.match(_CHANGE, spec):
        return None, spec
    found = re.fullmatch(rf"(.*?):({_CHANGE}.*)", spec, re.DOTALL)
    if os.path.lexists(spec) or (os.path.splitdrive(spec)[0] and is_file(spec) and not found):
        return None, spec
    name, arm = (part.strip() for part in (found.groups() if found else spec.split(":", 1)))
    if not (name and arm):
        raise GptlabError(f"{spec!r} must be a name, a colon and an arm, as in Rotary:pos=rope.")
    return name, arm


def _experiment(spec: ArmSpec) -> Experiment | None:
    """None for an arm that changes the control."""
    if isinstance(spec, str) and spec != PLACEBO and not re.match(_CHANGE, spec):
        return find_experiment(spec, [PLACEBO])
    return spec if isinstance(spec, Experiment) else None


def _recipe(spec: ArmSpec, control: Recipe | None, registry: Registry) -> Recipe:
    if experiment := _experiment(spec):
        own: list[Overrides] = [
            parse_overrides(layer, registry) for layer in overrides_of(experiment)
        ]
        file = str(experiment.plugins[0]) if isinstance(spec, str) and is_file(spec) else None
        return Recipe(experiment.name, experiment.name, own, [], file)
    if spec == PLACEBO and not control:
        raise GptlabError("placebo is a copy of the control, so it cannot come first.")
    if isinstance(spec, Mapping):
        name, given = pairs(spec, ","), spec
    else:
        name, given = str(spec), parse_pairs("init_salt=1" if spec == PLACEBO else str(spec))
    control = control or Recipe("", "baseline", [], [])
    return control.changed(name, comparable(parse_overrides(given, registry)))


def parse_pairs(text: str) -> dict[str, str]:
    """`a=1,b=2,3` is {"a": "1", "b": "2,3"}."""
    found: dict[str, str] = {}
    for pair in re.split(rf",(?={_CHANGE})", text.strip().rstrip(",")):
        key, equals, value = pair.partition("=")
        if not equals or key_of(key) in found:
            raise GptlabError(f"{text!r} must be KEY=VALUE pairs, with commas and each key once.")
        found[key_of(key)] = value.strip()
    return found


def comparable(layer: Overrides) -> Overrides:
    for key in layer.keys() & {"seed", *keys_of(OutputConfig)}:
        raise GptlabError(f"A study gives all its arms the same {flag(key)}. Pass it as a flag.")
    return layer
