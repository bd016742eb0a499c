"""From per-seed differences to a confidence interval and a verdict.

The number of seeds is either fixed beforehand, or the study is sequential: it makes an interim
analysis after each seed, and stops once it has a verdict. Plain t-intervals would then name a false
winner in one study of five, so each interim analysis spends only a fraction of the error rate.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gptlab_experiments.study.arms import Candidate
from gptlab_experiments.study.metrics import SIGNS, Direction
from gptlab_experiments.study.plan import MAX_SEEDS, MIN_AUTO_SEEDS
from gptlab_experiments.study.results import Interval, Limit

Array = NDArray[Any]

ERROR_RATE = 0.05
_TOTAL_SPENT = 0.7
"""The fraction of the error rate that all interim analyses together may spend.

The rest is held back, because early analyses rely on the far tails of the t-distribution, which
skewed noise distorts.
"""
_HALF_SPENT_AT_SEEDS = 9
"""A protocol with little noise decides most comparisons at about this many seeds."""
_SIMULATED_STUDIES = 400_000
_MIN_CROSSINGS = 12


class Judgement(NamedTuple):
    """A mean difference with its confidence interval and verdict, both None at too few seeds."""

    delta: float
    ci: tuple[float, float] | None
    verdict: str | None
    seeds_needed: int | None = None
    """If it is inconclusive, an estimate of how many seeds would decide it."""


def judge(
    deltas: ArrayLike,
    margin: float,
    num_intervals: int,
    sequential: bool = False,
    folds: int | None = None,
    direction: Direction = "lower",
    min_std: float = 0,
) -> Judgement:
    """Return the mean of paired differences, its 95% t confidence interval, and the verdict.

    `deltas` has the shape (seed), or for tuned arms (arm's candidate, control's candidate,
    seed). The interval is widened so that `num_intervals` of them hold together. `direction` says
    whether a lower or a higher difference is better. A standard deviation under `min_std` is raised
    to that.
    """
    sign = SIGNS[direction]
    loss_deltas = sign * np.array(deltas, ndmin=3)
    seeds, mean = loss_deltas.shape[-1], loss_deltas.mean(-1)
    delta = sign * float(mean.max(-1).min(-1))  # the arm's best minus the control's best
    if np.isnan(half_widths(num_intervals, sequential)[min(seeds, MAX_SEEDS)]):
        return Judgement(delta, None, None)
    # Judge at this many seeds, and at every larger count as if the mean and deviation held.
    counts = np.arange(min(seeds, MAX_SEEDS), (seeds if folds else MAX_SEEDS) + 1)
    std = sample_std(loss_deltas, -1, folds).clip(min=min_std)
    lows, highs = confidence_interval(mean, std, counts, num_intervals, sequential)
    verdicts = classify(lows, highs, margin)
    decided = counts[verdicts != "inconclusive"].tolist()
    needed = decided[0] if decided and verdicts[0] == "inconclusive" else None
    low, high = sorted([sign * float(lows[0]), sign * float(highs[0])])
    return Judgement(delta, (low, high), str(verdicts[0]), needed)


def explain_interval(
    deltas: ArrayLike,
    num_intervals: int,
    sequential: bool = False,
    folds: int | None = None,
    direction: Direction = "lower",
    candidates: Sequence[Candidate] = (),
    control_candidates: Sequence[Candidate] = (),
    min_std: float = 0,
) -> Interval | None:
    """Return the numbers from which a reader can compute `judge`'s interval, if it gives one.

    `candidates` and `control_candidates` are those along the first two axes of `deltas`.
    """
    by_pair = np.array(deltas, ndmin=3)
    n = min(by_pair.shape[-1], MAX_SEEDS)
    if np.isnan(half_widths(num_intervals, sequential)[n]):
        return None

    def limit(pair: tuple[int, int], choices: int) -> Limit:
        """Return the limit that a pair of candidates sets, given by their indices."""
        t = float(half_widths(num_intervals * choices, sequential)[n]) * math.sqrt(n)
        mean, sd = float(by_pair[pair].mean()), max(float(by_pair[pair].std(ddof=1)), min_std)
        if not candidates:
            return Limit(mean, sd, t, choices, None, None)
        own, other = candidates[pair[0]], control_candidates[pair[1]]
        values = own.values or None, other.values or None
        return Limit(mean, sd, t, choices, own.lr, other.lr, *values)

    loss_deltas = SIGNS[direction] * by_pair
    mean, std = loss_deltas.mean(-1), sample_std(loss_deltas, -1, folds).clip(min=min_std)
    lows, highs = _limits_by_pair(mean, std, n, num_intervals, sequential)
    arm, control = int(lows.max(1).argmin()), int(highs.min(0).argmax())
    best_case = limit((arm, int(lows[arm].argmax())), by_pair.shape[1])
    worst_case = limit((int(highs[:, control].argmin()), control), by_pair.shape[0])
    low, high = (best_case, worst_case) if direction == "lower" else (worst_case, best_case)
    variance_factor = 1 / n + (1 / (folds - 1) if folds else 0)
    return Interval(1 - ERROR_RATE, n, num_intervals, sequential, folds, variance_factor, low, high)


def sample_std(deltas: Array, axis: int, folds: int | None) -> Array:
    """Return the sample standard deviation along `axis`, corrected for cross-validation.

    Folds share training text, so they agree more than new texts would. The variance of their mean
    is (1 / n + validation / training) s², not s² / n. Nadeau and Bengio, "Inference for the
    generalization error", 2003.
    """
    correction = math.sqrt(1 + deltas.shape[axis] / (folds - 1)) if folds else 1
    return np.asarray(deltas.std(axis, ddof=1) * correction)


def confidence_interval(
    mean: Array, std: Array, seeds: ArrayLike, num_intervals: int, sequential: bool
) -> tuple[Array, Array]:
    """Return the (low, high) limits on a difference in loss, at each count in `seeds`.

    `mean` and `std` have the shape (..., arm's candidate, control's candidate). With one
    candidate each, the limits are mean ± half-width · std. With more, the truly best ones are
    unknown. So the arm is credited only with what it gains, at some candidate, over the control
    at every one, and likewise the control. Each choice among them counts as that many intervals.
    """
    lows, highs = _limits_by_pair(mean, std, seeds, num_intervals, sequential)
    return lows.max(-1).min(-1), highs.min(-2).max(-1)


def _limits_by_pair(
    mean: Array, std: Array, seeds: ArrayLike, num_intervals: int, sequential: bool
) -> tuple[Array, Array]:
    """Return the lower and the upper limit at each pair of candidates."""
    arm_half_width, control_half_width = (
        half_widths(num_intervals * choices, sequential)[np.asarray(seeds)][..., None, None]
        for choices in mean.shape[-2:]
    )
    return mean - control_half_width * std, mean + arm_half_width * std


def classify(low: Array, high: Array, margin: float) -> Array:
    """Return the verdict for each confidence interval on a difference in loss."""
    conditions = {
        "equivalent": (-margin <= low) & (high <= margin),
        "better": high < 0,
        "worse": low > 0,
    }
    return np.select(list(conditions.values()), list(conditions), "inconclusive")


@functools.cache
def half_widths(num_intervals: int, sequential: bool) -> NDArray[np.float64]:
    """Return a confidence interval's half-width in standard deviations, indexed by seed count.

    It is NaN for too few seeds. `num_intervals` hold together (Bonferroni). If `sequential`, they
    hold at all seed counts at once, whatever decides the stopping and however often it resumes.
    """
    from scipy.stats import t

    seeds = np.arange(MIN_AUTO_SEEDS if sequential else 2, MAX_SEEDS + 1)
    fractions = _alpha_spent(seeds) - _alpha_spent(seeds - 1) if sequential else np.ones(len(seeds))
    error_rates = ERROR_RATE / num_intervals * fractions
    critical_values = t.ppf(1 - error_rates / 2, seeds - 1)
    if sequential:
        _tighten(critical_values, error_rates)
    return np.concatenate([np.full(seeds[0], np.nan), critical_values / np.sqrt(seeds)])


def critical_value(num_intervals: int, count: int) -> float:
    """Return Student's t for the mean of `count` values, with Bonferroni's correction."""
    from scipy.stats import t

    return float(t.ppf(1 - ERROR_RATE / num_intervals / 2, count - 1))


def _alpha_spent(seeds: NDArray[np.int_]) -> NDArray[np.float64]:
    """Return the fraction of the error rate that the interim analyses up to `seeds` may spend."""
    odds = ((seeds + 1 - MIN_AUTO_SEEDS) / (_HALF_SPENT_AT_SEEDS + 1 - MIN_AUTO_SEEDS)) ** 2
    return _TOTAL_SPENT * odds / (1 + odds)


def _tighten(critical_values: NDArray[np.float64], error_rates: NDArray[np.float64]) -> None:
    """Lower each interim analysis's critical value of t in place, by simulating null studies.

    Noise that misleads one analysis mostly misleads the next too, and need be counted only once.
    So each value falls until its error rate is the fraction of studies that first cross it there.
    """
    random = np.random.default_rng(0)
    draws = random.standard_normal((MIN_AUTO_SEEDS - 1, _SIMULATED_STUDIES))
    total, squares = draws.sum(0), np.square(draws).sum(0)
    for index, crossings in enumerate((error_rates * _SIMULATED_STUDIES).astype(int)):
        seeds = index + MIN_AUTO_SEEDS
        draw = random.standard_normal(len(total))
        total, squares = total + draw, squares + draw**2
        t = np.abs(total) / np.sqrt((seeds * squares - total**2) / (seeds - 1))
        if crossings >= _MIN_CROSSINGS:
            simulated = np.partition(t, -crossings)[-crossings]
            critical_values[index] = min(critical_values[index], simulated)
        elif seeds > _HALF_SPENT_AT_SEEDS:
            return  # later crossings are too rare to count, so those values stay higher
        continues = t < critical_values[index]
        total, squares = total[continues], squares[continues]
