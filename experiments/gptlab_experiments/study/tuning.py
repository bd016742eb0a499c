"""The same learning-rate search for every arm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gptlab_experiments.study.design import Cell

START = (-1, 0, 1)
FARTHEST = 6
"""Grid points are the control's rate times 2 to a power, at most this far from 0."""
SEED_OFFSET = 10_000
"""Tuning's seed is this far past the study's first, and so is none of its own."""


@dataclass
class Search:
    cell: Cell
    centre: float
    losses: dict[int, float] = field(default_factory=dict)
    """By power of two. Infinite for a run that diverged or failed."""

    def at(self, power: int) -> Cell:
        training = self.cell.request.config.training
        rate = self.centre * 2.0**power
        return self.cell.but(
            lr=rate, min_lr=float(f"{(training.min_lr or 0) / training.lr * rate:.12g}")
        )

    @property
    def best(self) -> int:
        return min(sorted(self.losses), key=self.losses.__getitem__)

    @property
    def is_on_edge(self) -> bool:
        return self.best in (min(self.losses), max(self.losses))

    def next_powers(self) -> Sequence[int]:
        if not self.losses:
            return START
        if not self.is_on_edge or abs(self.best) == FARTHEST:
            return ()
        return [self.best + (1 if self.best == max(self.losses) else -1)]

    def describe(self) -> dict[str, object]:
        points = [[self.centre * 2.0**power, self.losses[power]] for power in sorted(self.losses)]
        return {"arm": self.cell.label, "lr": self.centre * 2.0**self.best, "points": points}


def tune(
    groups: Sequence[Sequence[Cell]], score: Callable[[list[Cell]], list[float | None]]
) -> tuple[list[list[Cell]], list[Search]]:
    """Each cell at its best rate. A placebo takes its control's, or it would differ by more."""
    searches = {
        cell.label: Search(cell, group[0].request.config.training.lr)
        for group in groups
        for cell in group
    }
    active = [search for search in searches.values() if not search.cell.is_placebo]
    while wanted := [(search, power) for search in active for power in search.next_powers()]:
        losses = score([search.at(power) for search, power in wanted])
        for (search, power), loss in zip(wanted, losses, strict=True):
            search.losses[power] = math.inf if loss is None else loss
    tuned = [
        [
            searches[c.label].at(searches[(group[0] if c.is_placebo else c).label].best)
            for c in group
        ]
        for group in groups
    ]
    return tuned, active
