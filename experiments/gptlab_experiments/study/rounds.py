"""Which seeds each row still needs."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gptlab.support import note
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.launch.announcing import announce_runs
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.plan import FIRST_LOOK, Seeding
from gptlab_experiments.study.trials import Tables, Trial
from gptlab_experiments.study.verdict.compare import Rules, compare, with_interval

_MOST_FAILURES = 3
"""After so many, a row is given up rather than run to its last seed."""
_CLUSTER_SLOTS = 32


@dataclass
class Row:
    control: Trial
    trial: Trial
    seeds: int = 0
    """How many it has taken in, failed ones included."""
    is_open: bool = True


class Rounds:
    """A row takes in its seeds in order, so the order in which runs end changes nothing."""

    def __init__(
        self, tables: Tables, seeding: Seeding, margin: float, scheduler: Scheduler
    ) -> None:
        self.rows = [Row(control, trial) for control, *others in tables for trial in others]
        self.rules = Rules(margin, len(self.rows), seeding.sequential)
        self._most, self._scheduler, self._first = seeding.most, scheduler, tables[0][0].seed
        self._trials: dict[tuple[Arm, int], list[Trial]] = {}

    def run(self) -> None:
        """Fill the arms with their runs."""
        certain = self._up_to(lambda row: FIRST_LOOK if self.rules.sequential else self._most)
        more = f"for {FIRST_LOOK} seeds, and more for the rows that stay open"
        announce_runs([*certain], self._scheduler, more if self.rules.sequential else None)
        self._scheduler.run(self._wanted)
        self._take_in()

    def _wanted(self) -> Iterator[Trial]:
        """The next seed of each open row, or several where that would leave slots idle."""
        self._take_in()
        ahead, scheduler = self._most, self._scheduler
        if self.rules.sequential:
            width = sum(not scheduler.is_reused(t) for t in self._up_to(lambda row: row.seeds + 1))
            ahead = max(1, (scheduler.launcher.at_once or _CLUSTER_SLOTS) // max(1, width))
        return self._up_to(lambda row: max(FIRST_LOOK, row.seeds + ahead))

    def _up_to(self, end: Callable[[Row], int]) -> Iterator[Trial]:
        """Seed by seed, so that a study that is cut short has whole pairs."""
        for index in range(self._most):
            rows = [row for row in self.rows if row.is_open and row.seeds <= index < end(row)]
            pairs = (trial for row in rows for trial in (row.control, row.trial))
            for trial in {trial.arm: trial for trial in pairs}.values():
                yield from self._at(trial, index)

    def _at(self, trial: Trial, index: int) -> list[Trial]:
        if (trial.arm, index) not in self._trials:
            self._trials[trial.arm, index] = trial.at_seed(self._first + index)
        return self._trials[trial.arm, index]

    def _take_in(self) -> None:
        for row in self.rows:
            while row.is_open and self._take_next_seed(row):
                is_settled = self.rules.sequential and self._look(row)
                row.is_open = row.seeds < self._most and not is_settled

    def _take_next_seed(self, row: Row) -> bool:
        sides = [self._at(trial, row.seeds) for trial in (row.control, row.trial)]
        if not all(map(self._scheduler.has_ended, itertools.chain(*sides))):
            return False
        for trials in sides:
            trials[0].arm.add(trials[0].seed, [*map(self._scheduler.run_of, trials)])
        row.seeds += 1
        return True

    def _look(self, row: Row) -> bool:
        """Show the row's interval. Returns whether more seeds would be of no use."""
        found = compare(row.control.arm, row.trial.arm, self.rules)
        has_failed = row.seeds - found.seeds >= _MOST_FAILURES
        if found.verdict is None:  # too early, or else withheld for good
            return has_failed or found.seeds >= FIRST_LOOK
        is_open = found.verdict == "inconclusive"
        shown = "" if found.delta is None else f" {with_interval(found.delta, found.ci)}"
        state = "open" if is_open else found.verdict
        note(f"  {row.trial.label} at {found.seeds} seeds:{shown} {state}")
        return has_failed or not is_open
