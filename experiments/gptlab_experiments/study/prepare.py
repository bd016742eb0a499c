"""Making a comparison fair before it runs: screening variants, matching budgets, tuning rates."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gptlab import GptlabError, Run
from gptlab.checks import FAULTS, LEAKS, screen
from gptlab.support import fingerprint
from gptlab.tools import step_seconds
from gptlab_experiments.study.arms import PLACEBO, Arm, refuse_twins
from gptlab_experiments.study.trials import Ledger, Tables, Trial
from gptlab_experiments.study.verdict.answer import Tuning

_START = (-1, 0, 1)
_FARTHEST = 6
"""The rates tried are the control's times 2 to a power, at most this far from 0."""
_TUNING_SEED = 10_000
"""Tuning's seed is this far past the study's first, and so is none of its own."""


def screen_arms(trials: Iterable[Trial], again: bool) -> None:
    """A leak stops the study, since it would win any comparison. Other faults become caveats."""
    for trial, checks in itertools.product(trials, (LEAKS, FAULTS)):
        for finding in screen(trial.config, checks, again):
            if finding.check in LEAKS and not finding.raised:
                raise GptlabError(
                    f"{finding.variant} fails the leak check {finding.check!r}, so its loss would "
                    f"mean nothing.\n{finding.message}"
                )
            caveat = f"{finding.variant} fails the check {finding.check} (run-exp check)"
            trial.arm.caveats.append(caveat)


def match(table: Sequence[Trial], budget: str, ledger: Ledger) -> list[Trial]:
    """Hold one budget equal by setting steps beforehand, so that every schedule still finishes."""
    key = ledger.recall(ledger.memory.steps, table, lambda keys: fingerprint(budget, keys))
    if key not in ledger.memory.steps:
        ledger.memory.steps[key] = _matched_steps(table, budget)
    matched = [
        t if steps == t.prepared.windows.steps else t.but(steps=steps, tokens=None, epochs=None)
        for t, steps in zip(table, ledger.memory.steps[key], strict=True)
    ]
    refuse_twins({trial.arm: trial.config for trial in matched})
    return matched


def _matched_steps(table: Sequence[Trial], budget: str) -> list[int]:
    runs = [trial.prepared for trial in table]
    per_update = [run.windows.per_update * run.windows.context for run in runs]
    prices: list[float] = [run.cost.flops_per_token if budget == "flops" else 1 for run in runs]
    for index, seconds in enumerate(step_seconds(runs, rounds=5) if budget == "time" else ()):
        if seconds is None:
            raise GptlabError(
                f"{table[index].label} fails to train, so its time cannot be matched."
            )
        prices[index] = seconds / per_update[index]
    steps = []
    for trial, run, price, update in zip(table, runs, prices, per_update, strict=True):
        tokens = runs[0].tokens * (1 if trial.arm.name == PLACEBO else prices[0] / price)
        # An arm that already has the budget keeps its own, short updates at an epoch's end and all.
        steps.append(run.windows.steps if tokens == run.tokens else max(1, round(tokens / update)))
    return steps


@dataclass
class _Search:
    trial: Trial
    centre: float
    losses: dict[int, float] = field(default_factory=dict)
    """By power of two. Infinite for a run that diverged or failed."""

    def at(self, power: int) -> Trial:
        training, rate = self.trial.config.training, self.centre * 2.0**power
        floor = float(f"{(training.min_lr or 0) / training.lr * rate:.12g}")
        return self.trial.but(lr=rate, min_lr=floor)

    def probe(self, power: int) -> Trial:
        trial = self.at(power).but(seed=self.trial.seed + _TUNING_SEED)
        return dataclasses.replace(trial, phase="tuning")

    @property
    def best(self) -> int:
        return min(sorted(self.losses), key=self.losses.__getitem__)

    @property
    def is_on_edge(self) -> bool:
        return self.best in (min(self.losses), max(self.losses))

    def next_powers(self) -> Sequence[int]:
        if not self.losses:
            return _START
        if not self.is_on_edge or abs(self.best) == _FARTHEST:
            return ()
        return [self.best + (1 if self.best == max(self.losses) else -1)]


def _searches(tables: Tables) -> dict[Arm, _Search]:
    return {t.arm: _Search(t, table[0].config.training.lr) for table in tables for t in table}


def first_probes(tables: Tables) -> list[Trial]:
    searches = [search for arm, search in _searches(tables).items() if arm.name != PLACEBO]
    return [search.probe(power) for search in searches for power in _START]


def tune(
    tables: Tables, run: Callable[[list[Trial]], list[Run | None]]
) -> tuple[Tables, list[Tuning]]:
    """Each arm at its best rate. A placebo takes its control's, or it would differ by more."""
    searches = _searches(tables)
    active = [search for arm, search in searches.items() if arm.name != PLACEBO]
    while wanted := [(search, power) for search in active for power in search.next_powers()]:
        runs = run([search.probe(power) for search, power in wanted])
        for (search, power), ended in zip(wanted, runs, strict=True):
            loss = ended.outcome.val_loss if ended else None
            search.losses[power] = math.inf if loss is None else loss
    records = []
    for search in active:
        arm, centre = search.trial.arm, search.centre
        points = [[centre * 2.0**power, loss] for power, loss in sorted(search.losses.items())]
        records.append(Tuning(arm.label, centre * 2.0**search.best, points))
        if search.is_on_edge:
            arm.caveats.append(f"the best rate for {arm.label} is at the search's limit")

    def at_best(trial: Trial, control: Trial) -> Trial:
        trial.arm.tuned = True
        leader = control if trial.arm.name == PLACEBO else trial
        return searches[trial.arm].at(searches[leader.arm].best)

    return [[at_best(trial, table[0]) for trial in table] for table in tables], records
