"""From per-seed differences to an interval and a verdict."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gptlab_experiments.study.plan import MOST_SEEDS

ERROR_RATE = 0.05


class Judgement(NamedTuple):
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
    reach = spread * _reach(rows)[min(seeds, MOST_SEEDS)]
    low, high = mean - reach, mean + reach
    if -margin <= low and high <= margin:
        return Judgement(mean, (low, high), "equivalent")
    if high < 0 or low > 0:
        return Judgement(mean, (low, high), "better" if high < 0 else "worse")
    # If the mean and spread held, when would the interval clear zero or fit within the margin?
    room, more = max(abs(mean), margin - abs(mean)), range(seeds + 1, MOST_SEEDS + 1)
    first = bisect.bisect(more, False, key=lambda count: spread * _reach(rows)[count] < room)
    return Judgement(mean, (low, high), "inconclusive", more[first] if first < len(more) else None)


def in_words(judged: Judgement, arm: str, control: str, margin: float, unit: str) -> str:
    match judged:
        case Judgement(_, (low, high), "better" | "worse" as verdict):
            near, far = sorted([abs(low), abs(high)])
            return f"{arm} is {verdict} than {control}, by {near:.3f} to {far:.3f} {unit}."
        case Judgement(verdict="equivalent"):
            return f"{arm} is equivalent to {control}, to within {margin:.3g} {unit}."
        case Judgement(verdict="inconclusive", seeds_needed=needed):
            amount = f"about {needed}" if needed else f"more than {MOST_SEEDS}"
            return f"{arm} cannot be told from {control} yet; {amount} seeds would settle it."
    delta = f"{judged.delta:+.3f} {unit}"
    return f"{arm} is {delta} from {control} at one seed, too few for a verdict."


@functools.cache
def _reach(rows: int) -> dict[int, float]:
    """By the number of seeds, the interval's half-width in units of the differences' spread."""
    from scipy.stats import t

    seeds = np.arange(2, MOST_SEEDS + 1)
    reach = t.ppf(1 - ERROR_RATE / (2 * rows), seeds - 1) / np.sqrt(seeds)
    return dict(zip(seeds.tolist(), reach.tolist(), strict=True))


def margin_in_bits_per_byte(margin: float, tokens: int, text_bytes: int) -> float:
    return margin * tokens / (math.log(2) * text_bytes)
