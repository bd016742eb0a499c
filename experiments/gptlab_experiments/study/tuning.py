"""--tune-lr: narrowing each arm's rate down to a few, on a seed that the study does not use."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gptlab_experiments.study.arms import Arm, ArmTables
from gptlab_experiments.study.launch.progress import announce_runs
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.trials import Tables, Trial
from gptlab_experiments.study.verdict.answer import Tuning
from gptlab_experiments.study.verdict.compare import at_shared_rate, compare
from gptlab_experiments.study.verdict.contrast import Rules

_START = (-1, 0, 1)
_FARTHEST = 6
"""The rates tried are the control's times 2 to a power, at most this far from 0."""
_TUNING_SEED = 10_000
"""Tuning's seed is this far past the study's first, and so is none of its own."""


@dataclass
class _Search:
    trial: Trial
    centre: float
    losses: dict[int, float] = field(default_factory=dict)
    """By power of two. Infinite for a run that diverged or failed."""

    def rate(self, power: int) -> float:
        return self.centre * 2.0**power

    def probe(self, power: int) -> Trial:
        trial = self.trial.at_rate(self.rate(power)).but(seed=self.trial.seed + _TUNING_SEED)
        return dataclasses.replace(trial, phase="tuning")

    @property
    def best(self) -> int:
        return min(sorted(self.losses), key=self.losses.__getitem__)

    @property
    def is_on_edge(self) -> bool:
        return self.best in (min(self.losses), max(self.losses))

    @property
    def rivals(self) -> list[float]:
        """The rates beside the best, which one seed cannot rule out, and the untuned one."""
        powers = {self.best - 1, self.best + 1, 0} - {self.best}
        return [self.rate(p) for p in sorted(powers) if self.losses.get(p, math.inf) < math.inf]

    def next_powers(self) -> Sequence[int]:
        if not self.losses:
            return _START
        if not self.is_on_edge or abs(self.best) == _FARTHEST:
            return ()
        return [self.best + (1 if self.best == max(self.losses) else -1)]


def _searches(tables: Tables) -> dict[Arm, _Search]:
    return {t.arm: _Search(t, table[0].config.training.lr) for table in tables for t in table}


def tune(tables: Tables, scheduler: Scheduler) -> tuple[Tables, dict[Arm, Tuning]]:
    """Each arm at its best rate. A placebo takes its control's, or it would differ by more.

    There are no records if time runs out.
    """
    searches = _searches(tables)
    active = [search for arm, search in searches.items() if not arm.is_placebo]
    first = [search.probe(power) for search in active for power in _START]
    announce_runs(first, scheduler, "to search for rates, and more if a search is extended")
    while wanted := [(s, power, s.probe(power)) for s in active for power in s.next_powers()]:
        scheduler.run(lambda: [probe for *_, probe in wanted])
        if not all(scheduler.has_ended(probe) for *_, probe in wanted):
            return tables, {}
        for search, power, probe in wanted:
            run = scheduler.run_of(probe)
            loss = run.outcome.val_loss if run and not run.has_diverged else None
            search.losses[power] = math.inf if loss is None else loss
    records = {}
    for search in active:
        arm = search.trial.arm
        points = [[search.rate(power), loss] for power, loss in sorted(search.losses.items())]
        records[arm] = Tuning(arm.label, search.rate(search.best), points, search.centre)
        if search.is_on_edge:
            arm.caveats.append(f"the best rate for {arm.label} is at the search's limit")

    def at_best(trial: Trial, control: Trial) -> Trial:
        search = searches[control.arm if trial.arm.is_placebo else trial.arm]
        trial.arm.untuned_rate, trial.arm.other_rates = search.centre, search.rivals
        return trial.at_rate(search.rate(search.best))

    return [[at_best(trial, table[0]) for trial in table] for table in tables], records


def confirmed(searches: dict[Arm, Tuning], tables: ArmTables, rules: Rules) -> list[Tuning]:
    """With the rate that did best on the study's own seeds, and Δ at the untuned one."""
    records = []
    for control, arm in ((table[0], arm) for table in tables for arm in table if arm in searches):
        record = searches[arm]
        if arm.runs:
            record = dataclasses.replace(record, lr=arm.example.settings["lr"])
        if arm is not control and (
            shared := at_shared_rate(compare(control, arm, rules), control, arm, rules)
        ):
            record = dataclasses.replace(record, shared_delta=shared.delta, shared_ci=shared.ci)
        records.append(record)
    return records
