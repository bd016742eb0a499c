"""Making comparisons fair before they run: checking variants, and matching budgets."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from gptlab import GptlabError
from gptlab.api import most_repeated_text
from gptlab.checks import (
    FAULTS,
    LEAKS,
    check_config,
    config_warnings,
    is_leak,
    training_leak_caveat,
)
from gptlab.config import with_derived
from gptlab.data import is_sampled
from gptlab.support import fingerprint, from_json, to_json
from gptlab.tools import step_seconds
from gptlab_experiments.study.design import check_arms_differ
from gptlab_experiments.study.launch.exclusive import call_on_device
from gptlab_experiments.study.plan import StudyOptions
from gptlab_experiments.study.scaling import largest_config
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, TrialGroups, overridden_keys
from gptlab_experiments.study.tuned_values import Grid, with_other_values
from gptlab_experiments.study.verdict.fairness import MANY_EPOCHS


def check_arms(groups: TrialGroups, ignore_cache: bool) -> TrialGroups:
    """Check every arm's variants, and return the trials with each failed check as a caveat.

    A leak raises instead, and so does a combination of variants that is not what its name says.
    With `ignore_cache`, cached outcomes of the checks are ignored.
    """
    return [[_check_arm(trial, ignore_cache) for trial in group] for group in groups]


def _check_arm(trial: Trial, ignore_cache: bool) -> Trial:
    """Check one arm's variants, and add its caveats. Raise if its loss would be meaningless."""
    caveats, inert = list(config_warnings(trial.config)), []
    trial.prepared.batches.check()
    if (epochs := most_repeated_text(trial.prepared).epochs) > MANY_EPOCHS:
        caveats.append(f"a mix reads one --data path for {epochs:.0f} epochs")
    for checks in (LEAKS, FAULTS):
        for finding in check_config(largest_config(trial), checks, ignore_cache):
            if is_leak(finding):
                raise GptlabError(
                    f"{finding.variant} fails the leak check {finding.check!r}, so its loss would "
                    f"mean nothing.\n{finding.message}"
                )
            if finding.only_in_training:
                caveats.append(training_leak_caveat(finding.variant))
            elif finding.check in LEAKS:
                caveats.append(f"{finding.variant} could not be checked for leaks (run-exp check)")
            elif finding.status != "failed":
                continue
            elif finding.check == "combination" and not finding.raised:
                raise GptlabError(f"{trial.arm.label} is refused. {finding.message}")
            else:
                caveats.append(f"{finding.variant} fails the check {finding.check} (run-exp check)")
                inert += [finding.variant] if finding.check == "effect" else []
    return trial.with_caveats(dict.fromkeys(caveats)).with_design(inert_variants=tuple(inert))


def add_alternatives(
    group: Sequence[Trial], grid: Grid, options: StudyOptions, store: StudyStore
) -> list[Trial]:
    """Return the group with a trial for each value of --tune, checked and matched as an arm is."""
    trials = []
    for trial in (with_other_values(each, grid, bool(options.match)) for each in group):
        others = [_check_arm(each, options.fresh) for each in trial.alternatives]
        if options.match:
            _, *others = with_budget([group[0], *others], options.match, store, options.tune_lr)
        candidates, protocol = [trial, *others], group[0].config.training.protocol
        inert = set.intersection(*({*each.arm.inert_variants} for each in candidates))
        overridden = (key for each in candidates for key in overridden_keys(each, protocol))
        trial = trial.with_design(
            caveats=tuple(dict.fromkeys(text for each in candidates for text in each.arm.caveats)),
            inert_variants=tuple(sorted(inert)),
            overridden=tuple(dict.fromkeys(overridden)),
        )
        trials.append(dataclasses.replace(trial, alternatives=others))
    return trials


def match_budgets(
    group: Sequence[Trial], budget: str, store: StudyStore, tunes_lr: bool
) -> list[Trial]:
    """Return the group with each arm's steps set so that it spends the control's `budget`.

    `budget` is "tokens", "flops" or "time". Setting the steps beforehand lets each learning-rate
    schedule finish.
    """
    matched = [t.with_design(is_matched=True) for t in with_budget(group, budget, store, tunes_lr)]
    check_arms_differ({trial.arm: trial.config for trial in matched})
    return matched


def with_budget(
    group: Sequence[Trial], budget: str, store: StudyStore, any_lr: bool = False
) -> list[Trial]:
    """Return the trials with the steps at which each spends as much of `budget` as the first."""
    if budget == "time":
        return _with_steps(group, _timed_steps(group, store, any_lr))
    return _with_steps(group, _matched_steps(group, budget))


def _with_steps(group: Sequence[Trial], steps: Sequence[int]) -> list[Trial]:
    """Return the trials, each with its count in `steps`."""
    return [trial.with_steps(count) for trial, count in zip(group, steps, strict=True)]


def _timed_steps(group: Sequence[Trial], store: StudyStore, any_lr: bool) -> list[int]:
    """Return each arm's steps under --match time, timing the arms only the first time."""
    key = fingerprint([(_non_default_settings(trial), trial.run_inputs) for trial in group])
    if key not in store.state.steps:
        steps = _steps_already_trained(group, store, any_lr)
        if len(steps) < len(group):
            steps = dict(enumerate(_matched_steps(group, "time"))) | steps
        store.state.steps[key] = [steps[index] for index in range(len(group))]
    return store.state.steps[key]


def _non_default_settings(trial: Trial) -> dict[str, Any]:
    """Return the settings that differ from their defaults. A new flag adds nothing to them."""
    options = trial.config.registry.options

    def default(key: str) -> Any:
        """Return the value that the setting would have if it were not given."""
        others = {name: value for name, value in trial.config.settings.items() if name != key}
        return from_json(to_json(with_derived(others, [options[key]])[key]))

    return {key: value for key, value in trial.run_settings.items() if value != default(key)}


def _steps_already_trained(
    group: Sequence[Trial], store: StudyStore, any_lr: bool
) -> dict[int, int]:
    """Return, by index in `group`, each arm's count in `unkeyed_steps` that has a stored run.

    With `any_lr`, a run at another learning rate counts too, as --tune-lr may have made only those.
    """
    runs = store.runs() if store.state.unkeyed_steps else []

    def has_run(trial: Trial) -> bool:
        """Return whether the study holds a run of `trial`, at any seed."""
        for run in runs:
            candidate = trial.with_lr(run.settings["lr"]) if any_lr else trial
            assumed_inputs = store.state.assumed_inputs.get(run.folder.name)
            if candidate.but(seed=run.settings["seed"]).matches(run.record, assumed_inputs):
                return True
        return False

    found: dict[int, int] = {}
    for steps in store.state.unkeyed_steps:
        if len(steps) == len(group) and steps[0] == group[0].prepared.batches.steps:
            trials = _with_steps(group, steps)
            found |= {index: steps[index] for index, trial in enumerate(trials) if has_run(trial)}
    return found


def _matched_steps(group: Sequence[Trial], budget: str) -> list[int]:
    """Return the steps at which each arm spends as many tokens, FLOPs or seconds as the control."""
    control, costs = group[0].prepared, _costs_per_token(group, budget)
    steps = []
    for trial, cost in zip(group, costs, strict=True):
        tokens = control.tokens * (1 if trial.arm.is_placebo else costs[0] / cost)
        if tokens == trial.prepared.tokens:
            # It keeps its own count, which allows for the short batch at the end of each epoch.
            steps.append(trial.prepared.batches.steps)
        elif is_sampled(trial.config):  # whose steps differ in size
            budgeted = trial.but(tokens=max(1, round(tokens)), steps=None, epochs=None)
            steps.append(budgeted.prepared.batches.steps)
        else:
            steps.append(max(1, round(tokens / trial.config.tokens_per_step)))
    return steps


def _costs_per_token(group: Sequence[Trial], budget: str) -> list[float]:
    """Return what one training token costs each arm in `budget`. Time is measured here."""
    if budget == "tokens":
        return [1] * len(group)
    if budget == "flops":
        return [trial.prepared.mean_cost().flops_per_token for trial in group]
    if uneven := [trial.label for trial in group if not trial.prepared.has_full_batches]:
        raise GptlabError(
            f"--match time measures a full batch, but the sampler of {uneven[0]} changes the "
            "batch's shape. Use --match flops."
        )
    costs = []
    runs = [trial.prepared for trial in group]
    timings = call_on_device(functools.partial(step_seconds, rounds=5), runs)
    for trial, seconds in zip(group, timings, strict=True):
        if seconds is None:
            raise GptlabError(f"{trial.label} fails to train, so its time cannot be matched.")
        costs.append(seconds / trial.config.tokens_per_step)
    return costs
