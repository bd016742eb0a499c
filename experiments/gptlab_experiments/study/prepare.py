"""Making a comparison fair before it runs: screening variants and matching budgets."""

from collections.abc import Iterable, Sequence

from gptlab import GptlabError
from gptlab.checks import FAULTS, LEAKS, config_warnings, screen
from gptlab.support import fingerprint
from gptlab.tools import step_seconds
from gptlab_experiments.study.design import refuse_twins
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial


def screen_arms(trials: Iterable[Trial], again: bool) -> None:
    """A leak stops the study, and so does an arm that is not what it says. The rest are caveats."""
    for trial in trials:
        trial.arm.caveats += config_warnings(trial.config)
        for finding in (f for each in (LEAKS, FAULTS) for f in screen(trial.config, each, again)):
            if finding.check in LEAKS and not finding.raised:
                raise GptlabError(
                    f"{finding.variant} fails the leak check {finding.check!r}, so its loss would "
                    f"mean nothing.\n{finding.message}"
                )
            if finding.check == "combination" and not finding.raised:
                raise GptlabError(f"{trial.arm.label} is refused. {finding.message}")
            caveat = f"{finding.variant} fails the check {finding.check} (run-exp check)"
            trial.arm.caveats.append(caveat)


def match(table: Sequence[Trial], budget: str, store: StudyStore) -> list[Trial]:
    """Hold one budget equal by setting steps beforehand, so that every schedule still finishes."""
    steps = _timed_steps(table, store) if budget == "time" else _matched_steps(table, budget)
    matched = _with_steps(table, steps)
    for trial in matched:
        trial.arm.is_matched = True
    refuse_twins({trial.arm: trial.config for trial in matched})
    return matched


def _with_steps(table: Sequence[Trial], steps: Sequence[int]) -> list[Trial]:
    return [trial.for_steps(count) for trial, count in zip(table, steps, strict=True)]


def _timed_steps(table: Sequence[Trial], store: StudyStore) -> list[int]:
    """Return each arm's steps under --match time, timing the arms only the first time."""

    def has_runs(steps: Sequence[int]) -> bool:
        if len(steps) != len(table) or steps[0] != table[0].prepared.sampler.steps:
            return False
        # Under --tune-lr an arm may have run only at other learning rates.
        assumed_inputs = store.state.assumed_inputs
        records = [(run.record, assumed_inputs.get(run.folder.name)) for run in store.runs()]
        return all(
            any(
                trial.at_rate(r.options["lr"]).but(seed=r.options["seed"]).matches(r, assumed)
                for r, assumed in records
            )
            for trial in _with_steps(table, steps)
        )

    # Of the settings, only those that were given, so that adding one to gptlab changes no key.
    given = [{k: v for k, v in t.config.given.items() if k in t.run_settings} for t in table]
    key = fingerprint(given, [trial.run_inputs for trial in table])
    if key not in store.state.steps:
        earlier = [steps for steps in store.state.unkeyed_steps if has_runs(steps)]
        store.state.steps[key] = earlier[-1] if earlier else _matched_steps(table, "time")
    return store.state.steps[key]


def _matched_steps(table: Sequence[Trial], budget: str) -> list[int]:
    runs = [trial.prepared for trial in table]
    per_update = [run.sampler.sequences_per_step * run.sampler.context for run in runs]
    prices: list[float] = [run.cost.flops_per_token if budget == "flops" else 1 for run in runs]
    for index, seconds in enumerate(step_seconds(runs, rounds=5) if budget == "time" else ()):
        if seconds is None:
            raise GptlabError(
                f"{table[index].label} fails to train, so its time cannot be matched."
            )
        prices[index] = seconds / per_update[index]
    steps = []
    for trial, run, price, update in zip(table, runs, prices, per_update, strict=True):
        tokens = runs[0].tokens * (1 if trial.arm.is_placebo else prices[0] / price)
        # An arm that already has the budget keeps its own, short updates at an epoch's end and all.
        steps.append(run.sampler.steps if tokens == run.tokens else max(1, round(tokens / update)))
    return steps
