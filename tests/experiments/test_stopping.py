"""The error rates of --seeds auto and --tune-lr, in simulated studies."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from gptlab_experiments.study.plan import DEFAULT_MAX_SEEDS, MIN_AUTO_SEEDS
from gptlab_experiments.study.tuning import LrSearch
from gptlab_experiments.study.verdict.statistics import classify, confidence_interval, judge

STUDIES, MARGIN = 20_000, 0.02
PLACEBOS = json.loads(Path(__file__).with_name("placebo-deltas.json").read_text("utf-8"))["deltas"]


def noise(kind, comparisons, seeds):
    """Differences (study, comparison, seed). A study's comparisons share their control's luck."""
    random, shape = np.random.default_rng(comparisons), (STUDIES, comparisons + 1, seeds)
    if kind == "placebo":
        return random.choice(np.array(PLACEBOS) - np.mean(PLACEBOS), (STUDIES, comparisons, seeds))
    losses = random.normal(size=shape) if kind == "gaussian" else random.standard_t(3, shape)
    return 0.007 * (losses[:, 1:] - losses[:, :1])


def stopped(deltas, margin):
    """Each comparison's interval at the first seed that decides it, or at the last."""
    comparisons, last = deltas.shape[1:]
    low, high = np.full((2, STUDIES, comparisons), [[[-np.inf]], [[np.inf]]])
    for seeds in range(MIN_AUTO_SEEDS, last + 1):
        is_open = classify(low, high, margin) == "inconclusive"
        seen = deltas[is_open][:, None, None, :seeds]
        low[is_open], high[is_open] = confidence_interval(
            seen.mean(-1), seen.std(-1, ddof=1), seeds, comparisons, sequential=True
        )
    return low, high


def error_rate(name, is_error):
    print(f"{name}: {is_error.any(1).mean():.2%}")
    return is_error.any(1).mean()


@pytest.mark.parametrize("comparisons", [1, 6])
@pytest.mark.parametrize("kind", ["gaussian", "heavy-tailed", "placebo"])
@pytest.mark.long
def test_stopping_keeps_the_error_rates(kind, comparisons):
    deltas = noise(kind, comparisons, DEFAULT_MAX_SEEDS)
    # With no margin, no false winner can hide behind `equivalent`.
    named = classify(*stopped(deltas, 0), 0) != "inconclusive"
    assert 0.005 < error_rate(f"{kind}, {comparisons} comparisons, false winners", named) <= 0.05
    alike = classify(*stopped(deltas + MARGIN, MARGIN), MARGIN) == "equivalent"
    assert error_rate("false equivalents", alike) <= 0.05
    for effect in (0, 0.01, -0.05):
        low, high = stopped(deltas + effect, MARGIN)
        assert error_rate(f"missed {effect}", (effect < low) | (high < effect)) <= 0.05


def test_so_does_raising_the_most_seeds_again_and_again():
    named = classify(*stopped(noise("gaussian", 1, 150), 0), 0) != "inconclusive"
    assert (
        0.03 < error_rate("150 seeds", named) <= 0.038
    )  # the 3.5% that may be spent, all but spent


def test_the_first_interim_analysis_spends_its_share_as_a_plain_t_test_would():
    deltas = [0.1, 0.13, 0.12, 0.11]
    expected = scipy.stats.ttest_1samp(deltas, 0).confidence_interval(1 - 0.05 * 0.7 / 37)
    assert judge(deltas, MARGIN, 1, sequential=True).ci == pytest.approx(tuple(expected), rel=0.06)
    assert judge(deltas[:3], MARGIN, 1, sequential=True).verdict is None


def tuned_study(random, curvature, offset, effect, sequential):
    """The real search, on loss curves that are parabolas in the learning rate's powers of two.

    Returns the interval, and the one that would come of trusting the search.
    """
    most, powers = (12 if sequential else 5), np.arange(-7, 8)
    sides = []
    for gain in (0, effect):
        # A seed's luck with one rate is partly its luck with the others, and partly not.
        luck = random.normal(0, 0.01, (len(powers), 1 + most)) + random.normal(0, 0.01, 1 + most)
        losses = dict(
            zip(powers, gain + curvature * (powers[:, None] - offset) ** 2 + luck, strict=True)
        )
        search = LrSearch(untuned_lr=1)
        while wanted := search.next_powers():
            search.losses |= {power: losses[power][0] for power in wanted}
        sides.append(
            np.array([losses[p][1:] for p in [search.best_power, *np.log2(search.other_lrs)]])
        )
    paired = sides[1][:, None] - sides[0][None]

    def limits(paired):
        for seeds in range(MIN_AUTO_SEEDS if sequential else most, most + 1):
            seen = paired[..., :seeds]
            low, high = confidence_interval(
                seen.mean(-1), seen.std(-1, ddof=1), seeds, 1, sequential
            )
            if high < 0 or low > 0 or max(-low, high) <= MARGIN:
                break
        return low, high

    return limits(paired), limits(paired[:1, :1])


@pytest.mark.parametrize(
    ("curvature", "offset", "effect", "sequential"),
    [
        (0.01, 0, 0, False),
        (0.05, 0.4, 0, False),
        (0.2, 2, 0, False),
        (0.05, 0.4, 0, True),
        (0.05, 0.4, MARGIN, True),
    ],
)
@pytest.mark.long
def test_tuned_intervals_hold_the_difference_at_the_truly_best_rates(
    curvature, offset, effect, sequential
):
    """So they name no false winner, and at the margin no false equivalent. 0.4 nearly ties two."""
    random = np.random.default_rng(0)
    found = np.array(
        [tuned_study(random, curvature, offset, effect, sequential) for _ in range(2000)]
    )
    allowing, trusting = ((effect < found[..., 0]) | (found[..., 1] < effect)).mean(0)
    print(f"{curvature, offset, effect, sequential}: {allowing:.1%} missed, against {trusting:.1%}")
    assert allowing <= 0.05
    if (offset, sequential) == (0.4, False):
        assert trusting > 0.06


def test_tuning_still_finds_a_real_gain_and_compares_the_best_rates():
    control = np.array([[3.2], [3.0], [3.1]]) + np.random.default_rng(0).normal(0, 0.005, (3, 6))
    arm = np.array([[2.9], [3.05]]) + np.random.default_rng(1).normal(0, 0.005, (2, 6))
    judged = judge(arm[:, None] - control[None], MARGIN, num_intervals=1)
    assert judged.verdict == "better"
    assert judged.delta == pytest.approx(arm[0].mean() - control[1].mean())
    assert judged.ci[0] < -0.1 < judged.ci[1]
