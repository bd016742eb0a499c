"""Which seeds each row still needs."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gptlab.support import note
from gptlab_experiments.study.arms import Arm, labelled, pairs
from gptlab_experiments.study.launch.progress import announce_runs
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.plan import FIRST_LOOK, Seeding
from gptlab_experiments.study.scaling import at_other_budgets
from gptlab_experiments.study.trials import Tables, Trial, arms_of
from gptlab_experiments.study.verdict.compare import with_interval
from gptlab_experiments.study.verdict.conclude import conclude
from gptlab_experiments.study.verdict.contrast import Rules
from gptlab_experiments.study.verdict.multiplier import is_precise

_MOST_FAILURES = 3
"""After so many, a row is given up rather than run to its last seed."""
_CLUSTER_SLOTS = 32


@dataclass
class StoppingGroup:
    """Rows that take their seeds together: one alone, an arm's rungs, or a factorial table."""

    tables: Tables
    budgets: list[Trial] = field(default_factory=list)
    seeds: int = 0
    """How many it has taken in, failed ones included."""
    is_open: bool = True

    @property
    def trials(self) -> list[Trial]:
        return [*itertools.chain(*self.tables), *self.budgets]


def families_of(tables: Tables, multiplier: bool) -> list[StoppingGroup]:
    found: dict[tuple[str, str], dict[Arm, list[Trial]]] = {}
    for control, *others in tables:
        is_crossed = any(trial.arm.parts for trial in others)
        for trial in others:
            key = "" if is_crossed else trial.arm.name, pairs(trial.arm.vary_along_ladder)
            found.setdefault(key, {}).setdefault(control.arm, [control]).append(trial)
    budgets = {table[0].arm: at_other_budgets(table[0]) if multiplier else [] for table in tables}
    return [
        StoppingGroup([*own.values()], [trial for control in own for trial in budgets[control]])
        for own in found.values()
    ]


class Rounds:
    """A family takes in its seeds in order, so the order in which runs end changes nothing."""

    def __init__(
        self, families: list[StoppingGroup], seeding: Seeding, rules: Rules, scheduler: Scheduler
    ) -> None:
        self._families, self._rules, self._scheduler = families, rules, scheduler
        self._most, self._first = seeding.most, families[0].trials[0].seed
        self._trials: dict[tuple[Arm, int], list[Trial]] = {}

    def run(self) -> None:
        """Fill the arms with their runs."""
        certain = self._up_to(lambda _: FIRST_LOOK if self._rules.sequential else self._most)
        more = f"for {FIRST_LOOK} seeds, and more for the rows that stay open"
        announce_runs([*certain], self._scheduler, more if self._rules.sequential else None)
        self._scheduler.run(self._wanted)
        self._take_in()

    def _wanted(self) -> Iterator[Trial]:
        """The next seed of each open family, or several where that would leave slots idle."""
        self._take_in()
        ahead, scheduler = self._most, self._scheduler
        if self._rules.sequential:
            width = sum(not scheduler.is_reused(t) for t in self._up_to(lambda f: f.seeds + 1))
            ahead = max(1, (scheduler.launcher.at_once or _CLUSTER_SLOTS) // max(1, width))
        return self._up_to(lambda family: max(FIRST_LOOK, family.seeds + ahead))

    def _up_to(self, end: Callable[[StoppingGroup], int]) -> Iterator[Trial]:
        """Seed by seed, so that a study that is cut short has whole pairs."""
        for index in range(self._most):
            wanting = [f for f in self._families if f.is_open and f.seeds <= index < end(f)]
            for trial in {t.arm: t for family in wanting for t in family.trials}.values():
                yield from self._at(trial, index)

    def _at(self, trial: Trial, index: int) -> list[Trial]:
        if (trial.arm, index) not in self._trials:
            self._trials[trial.arm, index] = trial.at_seed(self._first + index)
        return self._trials[trial.arm, index]

    def _take_in(self) -> None:
        for family in self._families:
            while family.is_open and self._take_next_seed(family):
                is_settled = self._rules.sequential and not self._needs_more(family)
                family.is_open = family.seeds < self._most and not is_settled

    def _take_next_seed(self, family: StoppingGroup) -> bool:
        sides = [self._at(trial, family.seeds) for trial in family.trials]
        if not all(map(self._scheduler.has_ended, itertools.chain(*sides))):
            return False
        for trials in sides:
            trials[0].arm.add(trials[0].seed, [*map(self._scheduler.run_of, trials)])
        family.seeds += 1
        return True

    def _needs_more(self, family: StoppingGroup) -> bool:
        """It shows each interval too."""

        def is_open(
            name: str, seeds: int, value: float | None, ci: tuple[float, float] | None, state: str
        ) -> bool:
            if ci or state == "diverged":
                shown = "" if value is None else f" {with_interval(value, ci)}"
                note(f"  {name} at {seeds} seeds:{shown} {state}")
            return state == "open" and family.seeds - seeds < _MOST_FAILURES

        answer, wants = conclude(arms_of(family.tables), self._rules), []
        for row in answer.comparisons:
            is_early = row.verdict is None and row.seeds < FIRST_LOOK  # or else withheld for good
            is_rough = row.multiplier and not is_precise(row.multiplier.tokens)
            is_undecided = is_early or is_rough or row.verdict == "inconclusive"
            state = "open" if is_undecided else str(row.verdict)
            wants.append(is_open(row.label, row.seeds, row.delta, row.ci, state))
        for line in (line for line in answer.trends if line.ci):
            name = f"the trend of {line.label}"
            state = "open" if line.trend == "unresolved" else line.trend
            wants.append(is_open(name, line.seeds, line.slope, line.ci, state))
        for pair in (pair for pair in answer.interactions if pair.ci):
            name = labelled(" × ".join(pair.arms), pair.vary)
            state = "open" if pair.verdict == "inconclusive" else str(pair.verdict)
            wants.append(is_open(name, pair.seeds, pair.delta, pair.ci, state))
        return any(wants)
