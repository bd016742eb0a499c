"""The one question behind every answer: at each seed, a weighted sum of some arms' scores.

Δ weighs an arm +1 and its control −1. A trend, an interaction and a curve only take other weights
or another score, and `judge` makes an interval of any of them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gptlab import Run
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.verdict.boundaries import reaches
from gptlab_experiments.study.verdict.statistics import Array, spread_of

Score = Callable[[Run], ArrayLike]


@dataclass(frozen=True)
class Rules:
    """The counts say how many intervals of each kind must hold together."""

    margin: float
    rows: int
    sequential: bool = False
    trends: int = 1
    interactions: int = 1
    folds: int | None = None


class Band(NamedTuple):
    x: Array
    mean: Array
    low: Array
    high: Array

    def points(self) -> list[list[float | None]]:
        return [[None if np.isnan(v) else v for v in row] for row in np.stack(self, 1).tolist()]


def contrast(weights: Mapping[Arm, float], score: Score, folds: int | None = None) -> Array:
    """(seed, ...), at the seeds that all the arms have. A score may be a whole curve.

    With `folds` it is (fold, ...), since seeds on one fold say nothing new of the text.
    """
    seeds = shared_seeds(weights)
    terms = [
        weight * np.array([score(arm.runs[seed]) for seed in seeds], float)
        for arm, weight in weights.items()
    ]
    by_seed = np.asarray(np.sum(terms, axis=0))
    if not folds:
        return by_seed
    fold = np.array(seeds) % folds
    return np.array([by_seed[fold == each].mean(0) for each in dict.fromkeys(fold)])


def shared_seeds(arms: Iterable[Arm]) -> list[int]:
    return sorted(set.intersection(*(set(arm.runs) for arm in arms)))


def final(metric: str) -> Score:
    return lambda run: float(getattr(run.outcome, metric))


def band(x: ArrayLike, by_seed: Array, folds: int | None = None) -> Band:
    """A 95% t-interval at each point alone, which is for looking at. One seed gives NaN."""
    mean, seeds = by_seed.mean(0), len(by_seed)
    reach = reaches(1, False)[seeds] * spread_of(by_seed, 0, folds) if seeds > 1 else np.nan
    return Band(np.asarray(x, float), mean, mean - reach, mean + reach)
