"""When an idea is dropped and when it is kept, as functions of its paired differences in loss.

Only a confirmation can keep an idea, and its seeds took no part in screening. So screening may drop
ideas by any rule at no cost to the error budget, which the confirmations share among them.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

Decision = Literal["keep", "discard", "unsure", "invalid"]

MIN_BATCH = 4
"""The fewest seeds that a whole screening has, and that a confirmation adds at a time."""
NUM_ANALYSES = 5
"""How many batches of seeds a confirmation may take. It is analysed after each."""
_HALF_SPENT_AFTER = 10
"""The number of confirmations that share the first half of the error budget."""


def batch_size(num_regimes: int) -> int:
    """Return the fewest seeds, from `MIN_BATCH` up, that give each regime as many."""
    return math.ceil(MIN_BATCH / num_regimes) * num_regimes


def survives(deltas: Sequence[float], batch: int, margin: float) -> bool:
    """Return whether an idea is still worth screening, or after a whole `batch` worth confirming.

    It must gain the margin on average. Until the batch is whole, it may be one margin behind that.
    """
    allowance = margin if len(deltas) < batch else 0
    return sum(deltas) < allowance - margin * len(deltas)


def may_be_best_lr(deltas: Sequence[float], batch: int, margin: float) -> bool:
    """Return whether a new learning rate changes the loss, and is within a margin of the best."""
    return any(deltas) and sum(deltas) < margin


def num_intervals(confirmation: int) -> int:
    """Return Bonferroni's count for each interval of a board's `confirmation`, counted from 1.

    The k-th gets the fraction h / ((k + h − 1)(k + h)) of the error rate, and divides it among its
    analyses. These fractions add up to 1, so all the intervals on a board hold together at 95%.
    """
    later = confirmation + _HALF_SPENT_AFTER
    return NUM_ANALYSES * math.ceil((later - 1) * later / _HALF_SPENT_AFTER)


def min_std(screening_deltas: Sequence[float]) -> float:
    """Return the least standard deviation that a confirmation's interval may assume.

    Such small error rates rely on the far tail of the t-distribution. Unless the noise is normal,
    a few seeds agree by chance far more often than that allows, but seldom in screening as well.
    """
    return float(np.std(screening_deltas, ddof=1))


def decide(delta: float, verdict: str | None, margin: float, analysis: int) -> Decision | None:
    """Return the decision at a confirmation's `analysis`, counted from 1, or None to go on."""
    if delta >= -margin:
        return "discard"
    if verdict == "better":
        return "keep"
    return "unsure" if analysis == NUM_ANALYSES else None
