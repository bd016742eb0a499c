"""Trends, interactions, multipliers and bands, on simulated runs whose truth is known."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats

from gptlab_experiments.study.arms import Arm, ArmResults, Candidate
from gptlab_experiments.study.metrics import VAL_LOSS
from gptlab_experiments.study.results import Comparison
from gptlab_experiments.study.verdict.contrast import VerdictConfig, confidence_band, contrast
from gptlab_experiments.study.verdict.interactions import estimate_interaction
from gptlab_experiments.study.verdict.multiplier import estimate_multiplier, format_ratio
from gptlab_experiments.study.verdict.statistics import judge
from gptlab_experiments.study.verdict.trends import estimate_trend

STUDIES, SEEDS, NOISE = 1000, 5, 0.01
CONFIG = VerdictConfig(0.02, num_comparisons=1)
WIDTHS, TOKENS = (48, 64, 96), (225, 400, 900)
DOUBLINGS = 2 * np.log2(TOKENS)


def arm(name, losses, tokens=400, price=1, budgets=(), **design):
    def run(loss):
        costs = {"flops_per_token": price, "train_seconds": tokens * price, "epochs": 0.1}
        outcome = SimpleNamespace(val_loss=loss, task_scores=None, tokens=tokens, **costs)
        record = SimpleNamespace(cost=outcome)
        return SimpleNamespace(outcome=outcome, record=record, has_diverged=False)

    return ArmResults(
        Arm(name, **design), {Candidate(0.01): dict(enumerate(map(run, losses)))}, budgets=budgets
    )


def comparison(control, other):
    deltas = contrast({other: 1, control: -1}, other.score_function(VAL_LOSS)).tolist()
    delta, ci, verdict, _ = judge(deltas, CONFIG.margin, num_intervals=1)
    known = {"delta": delta, "ci": ci, "verdict": verdict, "deltas": deltas, "seeds": len(deltas)}
    plain = {"metric": "val_loss", "margin": CONFIG.margin, "table": 0, "vary": None, "caveats": []}
    return Comparison(arm=other.name, control=control.name, **known, **plain)


class World:
    """A seed's luck is shared by every arm, and is larger than each run's own."""

    def __init__(self, seed, noise=NOISE, seeds=SEEDS):
        self.random, self.noise = np.random.default_rng(seed), noise
        self.luck = self.random.normal(0, 3 * noise, seeds)

    def losses(self, mean):
        return mean + self.luck + self.random.normal(0, self.noise, len(self.luck))

    def ladder(self, deltas):
        return [
            tuple(
                arm(name, self.losses(3 + shift), tokens, tokens, ladder_width=width)
                for name, shift in (("control", 0), ("idea", delta))
            )
            for width, tokens, delta in zip(WIDTHS, TOKENS, deltas, strict=True)
        ]

    def trend(self, deltas, config=CONFIG):
        pairs = self.ladder(deltas)
        return estimate_trend(pairs, [comparison(*pair) for pair in pairs], config)

    def interaction(self, extra):
        means = {"control": 0, "a": -0.1, "b": -0.03, "a + b": -0.13 + extra}
        control, *arms = (arm(name, self.losses(3 + mean)) for name, mean in means.items())
        return estimate_interaction(
            control, arms, [comparison(control, each) for each in arms], CONFIG
        )

    def multiplier(self, worth, law=lambda fraction: 2.4 + 0.85 * fraction**-0.4, **own):
        budgets = [arm("", self.losses(law(s)), 400 * s) for s in (0.25, 0.5, 2, 4)]
        control = arm("control", self.losses(law(1)), budgets=budgets)
        idea = arm("idea", self.losses(law(worth)), **own)
        return estimate_multiplier(control, idea, comparison(control, idea), CONFIG)


def coverage(name, holds):
    fraction = np.mean([holds(World(seed)) for seed in range(STUDIES)])
    print(f"\n{name}: {fraction:.1%} of {STUDIES} intervals held the truth")
    return fraction


def inside(ci, truth):
    return (-math.inf if ci[0] is None else ci[0]) <= truth <= (ci[1] or math.inf)


def test_a_trend_is_the_t_interval_of_each_seeds_regression():
    pairs = World(0).ladder([-0.1, -0.09, -0.05])
    comparisons = [comparison(*pair) for pair in pairs]
    by_seed = np.transpose([each.deltas for each in comparisons])
    slopes = [scipy.stats.linregress(DOUBLINGS, deltas).slope for deltas in by_seed]
    found = estimate_trend(pairs, comparisons, VerdictConfig(0.02, 9, num_trends=3))
    assert found.slope == pytest.approx(np.mean(slopes))
    expected = scipy.stats.ttest_1samp(slopes, 0).confidence_interval(1 - 0.05 / 3)
    assert found.ci == pytest.approx(tuple(expected))


def test_a_trends_interval_covers():
    deltas = -0.3 + 0.01 * DOUBLINGS
    assert 0.93 < coverage("trend", lambda world: inside(world.trend(deltas).ci, 0.01)) < 0.97


@pytest.mark.parametrize(
    ("deltas", "noise", "word", "opening"),
    [
        ([-0.05, -0.07, -0.10], 0.002, "growing", "idea: its effect grows"),
        ([0.05, 0.07, 0.10], 0.002, "growing", "idea: its effect grows"),
        ([-0.10, -0.08, -0.05], 0.002, "shrinking", "idea: its effect shrinks"),
        ([-0.10, -0.10, -0.105], 0.002, "steady", "idea: its effect is steady"),
        ([-0.30, -0.30, -0.30], 0.05, "unresolved", "idea: its trend is unresolved"),
        ([-0.03, 0.02, 0.09], 0.002, "shrinking", "idea flips its sign, being better at width 48"),
        ([-0.2, -0.12, 0.012], 0.015, "shrinking", "idea may flip its sign"),
    ],
)
def test_a_trend_is_of_the_effects_size_and_a_flip_is_said_first(deltas, noise, word, opening):
    found = World(3, noise).trend(deltas)
    assert (found.trend, found.flips) == (word, "flips" in opening)
    assert found.sentence.startswith(opening)


def test_a_flip_needs_two_verdicts_and_outlives_a_diverged_width():
    assert not World(0, 1e-4).trend([-0.003, 0, 0.003]).flips
    pairs = World(0, 0.002).ladder([-0.05, 0.05, 0])
    comparisons = [comparison(*pair) for pair in pairs]
    comparisons[-1].deltas, comparisons[-1].verdict = [], "diverged"
    found = estimate_trend(pairs, comparisons, CONFIG)
    assert (found.slope, found.sentence.startswith("idea flips")) == (None, True)


def test_a_hump_is_not_passed_off_as_a_line():
    assert "misses some" in World(0, 0.002).trend([-0.01, -0.2, -0.1]).sentence
    assert "misses some" not in World(0, 0.002).trend(-0.3 + 0.01 * DOUBLINGS).sentence


def test_an_interactions_interval_covers():
    assert 0.93 < coverage("interaction", lambda w: inside(w.interaction(0.03).ci, 0.03)) < 0.97
    verdicts = [World(0, 0.002).interaction(extra).verdict for extra in (-0.05, 0, 0.05)]
    assert verdicts == ["better", "equivalent", "worse"]


@pytest.mark.parametrize("worth", [0.6, 1.5, 3.7])
@pytest.mark.long
def test_a_multipliers_interval_covers(worth):
    fraction = coverage(
        f"multiplier {worth}", lambda w: inside(w.multiplier(worth).tokens.ci, worth)
    )
    assert 0.93 < fraction < (0.97 if worth < 3 else 0.99)  # near the edge it is often one-sided


@pytest.mark.parametrize(
    ("worth", "ci", "words"), [(9, (4, None), "over 4.00×"), (0.1, (None, 0.25), "under 0.25×")]
)
def test_outside_the_budgets_that_were_run_a_multiplier_is_a_bound(worth, ci, words):
    tokens = World(0).multiplier(worth).tokens
    assert (tokens.value, tokens.ci, format_ratio(tokens)) == (None, pytest.approx(ci), words)
    assert tokens.bound == pytest.approx(ci[0] or ci[1])
    assert tokens.is_precise


def test_a_bound_keeps_its_side_however_dear_the_arm():
    flops = World(0, seeds=1).multiplier(9, price=5).flops
    assert format_ratio(flops) == "perhaps over 0.80×"


def test_a_dearer_token_counts_against_an_arm_once():
    def values(**own):
        found = World(0, 1e-6).multiplier(1.5, price=1.25, **own)
        return [ratio.value for ratio in found.ratios().values()]

    assert values() == pytest.approx([1.5, 1.2, 1.2], rel=0.01)
    # It reached the same loss on 320 tokens, for the control's FLOPs.
    assert values(tokens=320, is_matched=True) == pytest.approx([1.875, 1.5, 1.5], rel=0.01)


def test_a_control_that_overfits_gives_no_false_multiplier():
    def turning(fraction):
        return 3 + 0.1 * math.log2(fraction / 2) ** 2 if fraction != 9 else 2.9

    # The same loss comes again at 2.7×, on the way up.
    assert 1 < World(0, 1e-4).multiplier(1.5, turning).tokens.value < 2
    assert format_ratio(World(0, 1e-4).multiplier(9, turning).tokens) == "over 4.00×"
    rising = World(0).multiplier(1.5, lambda fraction: 3 + fraction)
    assert (rising.tokens.value, "has no multiplier" in rising.sentence) == (None, True)


def test_a_band_covers_at_each_point():
    truth = np.linspace(0, -0.1, 4000)
    noise = np.random.default_rng(0).normal(0, NOISE, (SEEDS, len(truth)))
    found = confidence_band(range(len(truth)), truth + noise)
    fraction = np.mean((found.low <= truth) & (truth <= found.high))
    print(f"\nband: {fraction:.1%} of {len(truth)} points")
    assert 0.94 < fraction < 0.96
    assert confidence_band([1], np.array([[0.5]])).points() == [[1, 0.5, None, None]]


def test_a_trend_that_is_analysed_after_every_seed_is_seldom_false():
    def is_ever_wrong(seed):
        pairs = World(seed, seeds=12).ladder([-0.1] * 3)
        comparisons, config = (
            [comparison(*pair) for pair in pairs],
            VerdictConfig(0.02, 3, sequential=True),
        )
        analyses = ([(c, a.at_seeds(range(seeds))) for c, a in pairs] for seeds in range(4, 13))
        return not all(inside(estimate_trend(seen, comparisons, config).ci, 0) for seen in analyses)

    assert np.mean([*map(is_ever_wrong, range(300))]) < 0.05
