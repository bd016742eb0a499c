import numpy as np
import pytest
import scipy.stats

from gptlab_experiments.study.verdict.statistics import judge

STUDIES = 10_000


def test_the_interval_is_scipys_paired_one_with_bonferronis_correction():
    control, arm = np.random.default_rng(0).normal(size=(2, 5))
    expected = scipy.stats.ttest_rel(arm, control).confidence_interval(1 - 0.05 / 3)
    assert judge(arm - control, 0.02, num_intervals=3).ci == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("deltas", "verdict"),
    [
        ([-0.10, -0.11, -0.12], "better"),
        ([0.10, 0.11, 0.12], "worse"),
        ([-0.010, -0.011, -0.012], "equivalent"),  # though it excludes zero
        ([0.0, 0.0, 0.0], "equivalent"),
        ([-0.07, 0.01, -0.03], "inconclusive"),
        ([-0.5], None),
    ],
)
def test_verdicts(deltas, verdict):
    assert judge(deltas, 0.02, num_intervals=1).verdict == verdict


def test_the_seeds_needed_are_the_fewest_that_would_settle_it():
    def with_same_mean_and_spread(seeds):
        noise = np.arange(seeds) - (seeds - 1) / 2
        return judge(-0.027 + 0.04 * noise / noise.std(ddof=1), 0.02, num_intervals=2)

    needed = with_same_mean_and_spread(5).seeds_needed
    assert with_same_mean_and_spread(needed).verdict == "better"
    assert with_same_mean_and_spread(needed - 1).verdict == "inconclusive"


def simulate(arms, effect):
    """Five seeds, whose own luck all arms share, and one control for all the rows."""
    random = np.random.default_rng(arms)
    losses = random.normal(0, 0.05, (STUDIES, 1, 5)) + random.normal(
        0, 0.03, (STUDIES, arms + 1, 5)
    )
    for control, *others in losses:
        # With no margin, no false winner can hide behind `equivalent`.
        yield [judge(arm + effect - control, 0, num_intervals=arms) for arm in others]


@pytest.mark.parametrize("arms", [1, 5])
@pytest.mark.long
def test_few_studies_with_no_effect_name_a_winner_or_loser(arms):
    named = sum(
        any(row.verdict in ("better", "worse") for row in rows) for rows in simulate(arms, 0)
    )
    print(f"{named / STUDIES:.2%} of studies with {arms} arms")
    assert 0.03 < named / STUDIES <= 0.057


@pytest.mark.parametrize("arms", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_a_planted_effect_is_covered(arms):
    covered = sum(all(r.ci[0] <= -0.1 <= r.ci[1] for r in rows) for rows in simulate(arms, -0.1))
    print(f"{covered / STUDIES:.2%} of studies with {arms} arms")
    assert covered / STUDIES >= 0.94
