"""Contrasts: at each seed, a weighted sum of some arms' scores.

Δ weighs an arm +1 and its control −1. A trend, an interaction and a curve only take other weights
or another score, and `judge` gives any of them a confidence interval.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gptlab import Run
from gptlab_experiments.study.arms import ArmResults, Candidate
from gptlab_experiments.study.metrics import Metric
from gptlab_experiments.study.results import Interval
from gptlab_experiments.study.verdict.statistics import (
    Array,
    Judgement,
    critical_value,
    explain_interval,
    half_widths,
    judge,
    sample_std,
)


@dataclass(frozen=True)
class VerdictConfig:
    """How a study is judged. The counts say how many confidence intervals must hold together."""

    margin: float
    num_comparisons: int
    sequential: bool = False
    num_trends: int = 1
    num_interactions: int = 1
    folds: int | None = None
    min_std: float = 0
    """A floor on the standard deviation of the differences, from other runs or from items."""

    def allowing_for_items(
        self, weights: Mapping[ArmResults, float], num_intervals: int
    ) -> "VerdictConfig":
        """Return the config for a contrast, with a `min_std` that counts its items' variance too.

        Every seed is scored on the same items, so more seeds do not average their luck away. A
        two-way analysis of variance gives that part. The half-widths for seeds and for items, each
        with its own degrees of freedom, are added in quadrature. Banerjee, Sankhyā 23, 1961.
        """
        arm = next(iter(weights))
        if arm.scorer.by_item(arm.first_run) is None:
            return self
        deltas = contrast(weights, lambda run: arm.scorer.by_item(run) or (), self.folds)
        seeds, items = deltas.shape
        per_std = half_widths(num_intervals, self.sequential)[seeds]
        if np.isnan(per_std):
            return self
        residuals = deltas - deltas.mean(0) - deltas.mean(1, keepdims=True) + deltas.mean()
        noise = np.square(residuals).sum() / ((seeds - 1) * (items - 1))
        item_variance = max(0, deltas.mean(0).var(ddof=1) - noise / seeds)
        for_items = critical_value(num_intervals, items) * math.sqrt(item_variance / items)
        seed_std = sample_std(deltas.mean(1), 0, self.folds)
        return replace(self, min_std=math.hypot(seed_std, for_items / per_std))

    def judge(
        self, deltas: ArrayLike, metric: Metric, margin: float, num_intervals: int
    ) -> Judgement:
        """Return the confidence interval and verdict for per-seed differences in `metric`."""
        return judge(
            deltas,
            margin,
            num_intervals,
            self.sequential,
            self.folds,
            metric.direction,
            self.min_std,
        )

    def explain(
        self,
        deltas: ArrayLike,
        metric: Metric,
        num_intervals: int,
        candidates: Sequence[Candidate] = (),
        control_candidates: Sequence[Candidate] = (),
    ) -> Interval | None:
        """Return what `judge` computes its interval from."""
        return explain_interval(
            deltas,
            num_intervals,
            self.sequential,
            self.folds,
            metric.direction,
            candidates,
            control_candidates,
            self.min_std,
        )


class ConfidenceBand(NamedTuple):
    """A curve's mean over seeds, with the lower and upper confidence limit at each `x`."""

    x: Array
    mean: Array
    low: Array
    high: Array

    def points(self) -> list[list[float | None]]:
        """Return [x, mean, low, high] for each point, with None in place of NaN."""
        points = np.stack(self, 1).tolist()
        return [[None if np.isnan(value) else value for value in point] for point in points]


def contrast(
    weights: Mapping[ArmResults, float], score: Callable[[Run], ArrayLike], folds: int | None = None
) -> Array:
    """Return the weighted sum of the arms' scores, at each seed that all the arms have.

    `score` maps a run to a number or a whole curve, so the shape is (seed, ...). With `folds` it is
    each fold's mean, (fold, ...), since more seeds on one fold say nothing new about the text.
    """
    seeds = common_seeds(weights)
    terms = [
        weight * np.array([score(arm.runs[seed]) for seed in seeds], float)
        for arm, weight in weights.items()
    ]
    by_seed = np.asarray(np.sum(terms, axis=0))
    if not folds:
        return by_seed
    fold_of_seed = np.array(seeds) % folds
    return np.array([by_seed[fold_of_seed == fold].mean(0) for fold in dict.fromkeys(fold_of_seed)])


def common_seeds(arms: Iterable[ArmResults]) -> list[int]:
    """Return the seeds at which every one of `arms` has a run, in order."""
    return sorted(set.intersection(*(set(arm.runs) for arm in arms)))


def confidence_band(x: ArrayLike, by_seed: Array, folds: int | None = None) -> ConfidenceBand:
    """Return the pointwise 95% confidence band of curves with the shape (seed, point).

    It is for plots, and is not corrected for the number of points. One seed gives limits of NaN.
    """
    mean, seeds = by_seed.mean(0), len(by_seed)
    if seeds > 1:
        half_width = half_widths(1, sequential=False)[seeds] * sample_std(by_seed, 0, folds)
    else:
        half_width = np.nan
    return ConfidenceBand(np.asarray(x, float), mean, mean - half_width, mean + half_width)
