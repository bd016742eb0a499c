"""From per-seed differences to an interval and a verdict."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gptlab_experiments.study.plan import MOST_SEEDS
from gptlab_experiments.study.verdict.boundaries import reaches

Array = NDArray[Any]


class Judgement(NamedTuple):
    delta: float
    ci: tuple[float, float] | None
    verdict: str | None
    seeds_needed: int | None = None


def judge(
    deltas: ArrayLike, margin: float, rows: int, sequential: bool = False, folds: int | None = None
) -> Judgement:
    """A paired t-interval, widened so that all `rows` of a table hold together.

    `deltas` are (seed), or for tuned arms (the arm's rate, the control's rate, seed).
    """
    paired = np.array(deltas, ndmin=3)
    seeds, mean = paired.shape[-1], paired.mean(-1)
    delta = float(mean.max(-1).min(-1))  # the arm's best less the control's best
    if np.isnan(reaches(rows, sequential)[min(seeds, MOST_SEEDS)]):
        return Judgement(delta, None, None)
    # At this many seeds, and at every later count if the mean and spread held.
    counts = np.arange(min(seeds, MOST_SEEDS), (seeds if folds else MOST_SEEDS) + 1)
    low, high = interval(mean, spread_of(paired, -1, folds), counts, rows, sequential)
    verdict = verdicts(low, high, margin)
    settled = counts[verdict != "inconclusive"].tolist()
    needed = settled[0] if settled and verdict[0] == "inconclusive" else None
    return Judgement(delta, (float(low[0]), float(high[0])), str(verdict[0]), needed)


def spread_of(deltas: Array, axis: int, folds: int | None) -> Array:
    """Folds share training text, so they agree more than new texts would.

    Their mean's variance is (1 / n + validation / training) s², not s² / n. Nadeau and Bengio,
    "Inference for the generalization error", 2003.
    """
    widening = math.sqrt(1 + deltas.shape[axis] / (folds - 1)) if folds else 1
    return np.asarray(deltas.std(axis, ddof=1) * widening)


def interval(
    mean: Array, spread: Array, seeds: ArrayLike, rows: int, sequential: bool
) -> tuple[Array, Array]:
    """With one rate each, mean ± reach · spread. With more, nobody knows which are truly best.

    So the arm is credited only with what it gains, at some rate, over the control at every rate,
    and likewise the control. Each choice among rates counts as that many more intervals.
    """
    own, controls = (
        reaches(rows * rates, sequential)[np.asarray(seeds)][..., None, None]
        for rates in mean.shape[-2:]
    )
    return (mean - controls * spread).max(-1).min(-1), (mean + own * spread).min(-2).max(-1)


def verdicts(low: Array, high: Array, margin: float) -> Array:
    rules = {
        "equivalent": (-margin <= low) & (high <= margin),
        "better": high < 0,
        "worse": low > 0,
    }
    return np.select([*rules.values()], [*rules], "inconclusive")


def in_words(
    judged: Judgement,
    arm: str,
    control: str,
    seeds: int,
    margin: float,
    unit: str,
    folds: int | None = None,
) -> str:
    match judged:
        case Judgement(_, (low, high), "better" | "worse" as verdict):
            near, far = sorted([abs(low), abs(high)])
            least = f"{near:.3f}" if near >= 0.001 else f"{near:.1g}"
            return f"{arm} is {verdict} than {control}, by {least} to {far:.3f} {unit}."
        case Judgement(verdict="equivalent"):
            return f"{arm} is equivalent to {control}, to within {margin:.3g} {unit}."
        case Judgement(verdict="inconclusive") if folds:
            return f"{arm} cannot be told from {control} over {folds} folds of this text."
        case Judgement(verdict="inconclusive", seeds_needed=needed):
            amount = f"about {needed}" if needed else f"more than {MOST_SEEDS}"
            return f"{arm} cannot be told from {control} yet; {amount} seeds would settle it."
    delta = f"{judged.delta:+.3f} {unit}"
    at = "one seed" if seeds == 1 else f"{seeds} seeds"
    return f"{arm} is {delta} from {control} at {at}, too few for a verdict."


def margin_in_bits_per_byte(margin: float, tokens: int, text_bytes: int) -> float:
    return margin * tokens / (math.log(2) * text_bytes)
