"""--tune KEY=A,B,C: giving an arm a trial at each value, of which the verdict takes the best."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from gptlab import GptlabError
from gptlab.api import input_fingerprints, prepare_run
from gptlab.config import (
    BUDGETS,
    LR_KEYS,
    SHAPE,
    DataConfig,
    DeviceConfig,
    Overrides,
    Registry,
    flag,
    format_value,
    key_of,
    keys_of,
    parse_overrides,
)
from gptlab.plugins import PLUGIN_INPUT
from gptlab_experiments.study.arms import ArmResults, format_values
from gptlab_experiments.study.plan import Plan
from gptlab_experiments.study.scaling import rescale
from gptlab_experiments.study.trials import Trial

Grid = Mapping[str, list[Any]]
"""Each key of --tune, with its values."""
_MAX_COMBINATIONS = 64
_NOT_TUNED = {*BUDGETS, *SHAPE, *keys_of(DataConfig), *keys_of(DeviceConfig)}
_NOT_TUNED |= {"size", "ffn_width", "eval_tokens", "init_salt"}
"""The best of these would be the largest, the easiest or the luckiest."""


def parse_tune(plan: Plan, registry: Registry) -> Grid:
    """Return the values of each --tune, and raise if a key or a value cannot be tuned."""
    grid: dict[str, list[Any]] = {}
    for text in plan.settings.tune or ():
        name, _, listed = text.partition("=")
        key = key_of(name)
        option = registry.options.get(key)
        is_recipe = (
            option and option.affects == "experiment" and not (option.slot or option.is_path)
        )
        sets_difficulty = key in registry.owners and registry.owners[key].slot == "task"
        if option and (key in _NOT_TUNED or sets_difficulty or not is_recipe):
            raise GptlabError(
                f"--tune is for a variant's options and the training recipe, not for {flag(key)}. "
                "Use --vary, or an arm for each value."
            )
        parsed = [parse_overrides({key: v}, registry) for v in listed.strip(", ").split(",") if v]
        values = [each[key] for each in parsed]
        if len(set(values)) < max(2, len(values)):
            raise GptlabError("--tune takes a key and two or more different values: dropout=0,0.1.")
        if key in grid or (key in LR_KEYS and plan.settings.tune_lr):
            raise GptlabError(f"{flag(key)} is tuned twice. Keep one --tune or --tune-lr for it.")
        grid[key] = values
    if (count := math.prod(map(len, grid.values()))) > _MAX_COMBINATIONS:
        raise GptlabError(
            f"--tune would try {count} combinations, and the limit is {_MAX_COMBINATIONS}. Give "
            "fewer values."
        )
    return grid


def central_values(grid: Grid) -> dict[str, Any]:
    """Return the middle value of each key, at which an arm is planned and --tune-lr searches."""
    return {key: values[(len(values) - 1) // 2] for key, values in grid.items()}


def with_other_values(trial: Trial, grid: Grid, is_matched: bool) -> Trial:
    """Return the trial with an alternative for each other combination of the keys that it has."""
    own = {key: values for key, values in grid.items() if key in trial.config.settings}
    combinations = [dict(zip(own, each, strict=True)) for each in itertools.product(*own.values())]
    others = [_at_values(trial, values) for values in combinations if values != central_values(own)]
    for key, regime in itertools.product(own.keys() - {"lr"}, trial.arm.regimes):
        if any(rescale(t, regime).config.settings[key] != t.config.settings[key] for t in others):
            raise GptlabError(
                f"The protocol's regime {regime.name} scales {flag(key)}, so --tune cannot choose "
                "it. Use --vary."
            )
    if own.keys() & {"batch_size", "grad_accum"} and trial.config.training.steps and not is_matched:
        raise GptlabError(
            "At a fixed number of steps, the largest batch would win by training on the most "
            "tokens. Give --tokens, or add --match tokens."
        )
    if "lr" in own and trial.arm.ladder_width:
        raise GptlabError("--ladder scales the learning rate, so use --tune-lr with it.")
    return dataclasses.replace(trial, alternatives=others).with_design(tuned=tuple(own))


def _at_values(trial: Trial, values: Overrides) -> Trial:
    """Return the trial with these settings, which may change its model and the weights it loads."""
    try:
        run = prepare_run(trial.config.but(**values), trial.prepared.corpus)
        inputs = input_fingerprints(run, run.config.training.init_from)
        run.batches  # noqa: B018 (for its errors)
    except GptlabError as error:
        raise GptlabError(f"{trial.label} cannot have {format_values(values)}. {error}") from None
    # The trial already has those of the plugin files that its own worker imports.
    known = {k: v for k, v in inputs.items() if v and not k.startswith(PLUGIN_INPUT)}
    return dataclasses.replace(trial, prepared=run, inputs={**trial.inputs, **known})


def with_edge_caveats(arm: ArmResults) -> ArmResults:
    """Return the arm's results with a caveat for each best value that is at an end of a range."""
    caveats = []
    for key, best in (arm.tuned_values or {}).items():
        tried = {candidate.values[key] for candidate in arm.runs_by_candidate}
        is_range = len(tried) > 2 and all(type(value) in (int, float) for value in tried)
        if is_range and best and best in (min(tried), max(tried)) and not arm.design.is_placebo:
            caveats.append(
                f"the best {key} for {arm.design.label}, {format_value(best)}, is at an end of the "
                "values tried"
            )
    return arm.with_caveats(caveats)
