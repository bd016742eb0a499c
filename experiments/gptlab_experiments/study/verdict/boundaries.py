"""How wide an interval must be: at a number of seeds fixed beforehand, or at every number at once.

Looking after each seed and stopping at the first answer would name a false winner in one study of
five. So each look gets only a share of the error rate, and the shares sum to less than one.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from gptlab_experiments.study.plan import FIRST_LOOK, MOST_SEEDS

ERROR_RATE = 0.05
_SPENT_IN_ALL = 0.7
"""The rest is held back: early looks reach far into t's tails, which a skew in the noise bends."""
_HALF_SPENT_AT = 9
"""Seeds. A quiet protocol decides most rows about here."""
_PATHS = 400_000
_FEWEST_CROSSINGS = 12


@functools.cache
def reaches(intervals: int, sequential: bool) -> NDArray[np.float64]:
    """By the number of seeds, the half-width in spreads of the differences; NaN for too few.

    So many `intervals` hold together (Bonferroni). If `sequential`, they do so at all numbers of
    seeds at once, and so however the stopping is decided, and however often the study goes on.
    """
    from scipy.stats import t

    seeds = np.arange(FIRST_LOOK if sequential else 2, MOST_SEEDS + 1)
    shares = _spent(seeds) - _spent(seeds - 1) if sequential else np.ones(len(seeds))
    errors = ERROR_RATE / intervals * shares
    limits = t.ppf(1 - errors / 2, seeds - 1)
    if sequential:
        _tighten(limits, errors)
    return np.concatenate([np.full(seeds[0], np.nan), limits / np.sqrt(seeds)])


def _spent(seeds: NDArray[np.int_]) -> NDArray[np.float64]:
    """The share of the error rate that all looks up to `seeds` may use."""
    odds = ((seeds + 1 - FIRST_LOOK) / (_HALF_SPENT_AT + 1 - FIRST_LOOK)) ** 2
    return _SPENT_IN_ALL * odds / (1 + odds)


def _tighten(limits: NDArray[np.float64], errors: NDArray[np.float64]) -> None:
    """Luck that misleads one look mostly misleads the next too, and need be paid for only once.

    So each limit on t falls to what its share of simulated studies pass for the first time.
    """
    random = np.random.default_rng(0)
    draws = random.standard_normal((FIRST_LOOK - 1, _PATHS))
    total, squares = draws.sum(0), np.square(draws).sum(0)
    for look, crossings in enumerate((errors * _PATHS).astype(int)):
        seeds, draw = look + FIRST_LOOK, random.standard_normal(len(total))
        total, squares = total + draw, squares + draw**2
        t = np.abs(total) / np.sqrt((seeds * squares - total**2) / (seeds - 1))
        if crossings >= _FEWEST_CROSSINGS:
            limits[look] = min(limits[look], np.partition(t, -crossings)[-crossings])
        elif seeds > _HALF_SPENT_AT:
            return  # the rest are too rare to count, and keep their wider limits
        total, squares = total[t < limits[look]], squares[t < limits[look]]
