"""From per-seed differences to an interval and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ERROR_RATE = 0.05
DEFAULT_MARGIN = 0.02
"""Nats for each of the control's tokens, within which two arms count as equivalent."""
MOST_SEEDS = 1000


@dataclass(frozen=True)
class Judgement:
    delta: float
    ci: tuple[float, float] | None
    verdict: str | None
    seeds_needed: int | None = None


def judge(deltas: Sequence[float], margin: float, rows: int) -> Judgement:
    """A paired t-interval, widened so that all `rows` of a table hold together (Bonferroni)."""
    seeds, mean = len(deltas), float(np.mean(deltas))
    if seeds < 2:
        return Judgement(mean, None, None)
    spread = float(np.std(deltas, ddof=1))
    reach = float(_half_width(spread, np.array(seeds), rows))
    low, high = mean - reach, mean + reach
    if -margin <= low and high <= margin:
        return Judgement(mean, (low, high), "equivalent")
    if high < 0 or low > 0:
        return Judgement(mean, (low, high), "better" if high < 0 else "worse")
    # If the mean and spread held, when would the interval clear zero or fit within the margin?
    counts = np.arange(seeds + 1, MOST_SEEDS + 1)
    enough = counts[_half_width(spread, counts, rows) < max(abs(mean), margin - abs(mean))]
    return Judgement(mean, (low, high), "inconclusive", int(enough[0]) if len(enough) else None)


def _half_width(spread: float, seeds: np.ndarray, rows: int) -> np.ndarray:
    from scipy.special import stdtrit  # Student's t quantile, without scipy.stats' slow import

    quantile = stdtrit(seeds - 1, 1 - ERROR_RATE / (2 * rows))
    return np.asarray(quantile * spread / np.sqrt(seeds))


def margin_in_bits_per_byte(margin: float, tokens: int, text_bytes: int) -> float:
    return margin * tokens / (math.log(2) * text_bytes)
