"""Making comparisons fair before they run: screening variants, and matching budgets."""

import dataclasses
from collections.abc import Sequence

from gptlab import GptlabError
from gptlab.checks import FAULTS, LEAKS, config_warnings, screen
from gptlab.support import fingerprint
from gptlab.tools import step_seconds
from gptlab_experiments.study.design import check_arms_differ
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, TrialGroups


def screen_arms(groups: TrialGroups, ignore_cache: bool) -> TrialGroups:
    """Check every arm's variants, and return the trials with each failed check as a caveat.

    A leak raises instead, and so does a combination of variants that is not what its name says.
    With `ignore_cache`, cached outcomes of the checks are ignored.
    """
    return [
        [trial.with_caveats(_screen(trial, ignore_cache)) for trial in group] for group in groups
    ]


def _screen(trial: Trial, ignore_cache: bool) -> list[str]:
    """Check one arm's variants and return its caveats. Raise if its loss would be meaningless."""
    caveats = list(config_warnings(trial.config))
    for checks in (LEAKS, FAULTS):
        for finding in screen(trial.config, checks, ignore_cache):
            if finding.check in LEAKS and not finding.raised:
                raise GptlabError(
                    f"{finding.variant} fails the leak check {finding.check!r}, so its loss would "
                    f"mean nothing.\n{finding.message}"
                )
            if finding.check == "combination" and not finding.raised:
                raise GptlabError(f"{trial.arm.label} is refused. {finding.message}")
            caveats.append(f"{finding.variant} fails the check {finding.check} (run-exp check)")
    return caveats


def match_budgets(group: Sequence[Trial], budget: str, store: StudyStore) -> list[Trial]:
    """Return the group with each arm's steps set so that it spends the control's `budget`.

    `budget` is "tokens", "flops" or "time". Setting the steps beforehand lets each learning-rate
    schedule finish.
    """
    steps = _timed_steps(group, store) if budget == "time" else _matched_steps(group, budget)
    matched = [
        dataclasses.replace(trial, arm=dataclasses.replace(trial.arm, is_matched=True))
        for trial in _with_steps(group, steps)
    ]
    check_arms_differ({trial.arm: trial.config for trial in matched})
    return matched


def _with_steps(group: Sequence[Trial], steps: Sequence[int]) -> list[Trial]:
    """Return the trials, each with its count in `steps`."""
    return [trial.with_steps(count) for trial, count in zip(group, steps, strict=True)]


def _timed_steps(group: Sequence[Trial], store: StudyStore) -> list[int]:
    """Return each arm's steps under --match time, timing the arms only the first time."""

    def has_runs(steps: Sequence[int]) -> bool:
        """Return whether the study holds a run of every arm at its count in `steps`."""
        if len(steps) != len(group) or steps[0] != group[0].prepared.sampler.steps:
            return False
        # Under --tune-lr an arm may have run only at other learning rates.
        assumed_inputs = store.state.assumed_inputs
        records = [(run.record, assumed_inputs.get(run.folder.name)) for run in store.runs()]
        return all(
            any(
                trial.with_lr(r.options["lr"]).but(seed=r.options["seed"]).matches(r, assumed)
                for r, assumed in records
            )
            for trial in _with_steps(group, steps)
        )

    # Of the settings, only those that were given, so that adding one to gptlab changes no key.
    given = [{k: v for k, v in t.config.given.items() if k in t.run_settings} for t in group]
    key = fingerprint(given, [trial.run_inputs for trial in group])
    if key not in store.state.steps:
        earlier = [steps for steps in store.state.unkeyed_steps if has_runs(steps)]
        store.state.steps[key] = earlier[-1] if earlier else _matched_steps(group, "time")
    return store.state.steps[key]


def _matched_steps(group: Sequence[Trial], budget: str) -> list[int]:
    """Return the steps at which each arm spends as many tokens, FLOPs or seconds as the control."""
    control, costs = group[0].prepared, _costs_per_token(group, budget)
    steps = []
    for trial, cost in zip(group, costs, strict=True):
        tokens = control.tokens * (1 if trial.arm.is_placebo else costs[0] / cost)
        if tokens == trial.prepared.tokens:
            # It keeps its own count, which allows for the short batch at the end of each epoch.
            steps.append(trial.prepared.sampler.steps)
        else:
            steps.append(max(1, round(tokens / _tokens_per_step(trial))))
    return steps


def _costs_per_token(group: Sequence[Trial], budget: str) -> list[float]:
    """Return what one training token costs each arm in `budget`. Time is measured here."""
    if budget == "tokens":
        return [1] * len(group)
    if budget == "flops":
        return [trial.prepared.cost.flops_per_token for trial in group]
    costs = []
    timings = step_seconds([trial.prepared for trial in group], rounds=5)
    for trial, seconds in zip(group, timings, strict=True):
        if seconds is None:
            raise GptlabError(f"{trial.label} fails to train, so its time cannot be matched.")
        costs.append(seconds / _tokens_per_step(trial))
    return costs


def _tokens_per_step(trial: Trial) -> int:
    sampler = trial.prepared.sampler
    return sampler.sequences_per_step * sampler.context
