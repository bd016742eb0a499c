"""The error budget holds over a whole board, and leaves the power to keep a real gain."""

import pytest

from benchmarks.error_budget import false_keeps, noisier, placebo_noise, power, skewed_noise
from gptlab_experiments.board import rules


def test_the_shares_of_all_confirmations_add_up_to_the_whole_budget():
    shares = [rules.NUM_ANALYSES / rules.num_intervals(k) for k in range(1, 100_000)]
    assert 0.98 < sum(shares) <= 1


@pytest.mark.parametrize("noise", [placebo_noise, noisier])
def test_a_hundred_null_ideas_seldom_give_a_keep(noise):
    assert false_keeps(200, noise) <= 0.05


@pytest.mark.long
@pytest.mark.parametrize("noise", [placebo_noise, skewed_noise])
def test_the_budget_alone_holds_them_to_five_percent(noise):
    assert false_keeps(400, noise, margin=0, screens=False) <= 0.05


@pytest.mark.long
def test_but_not_without_the_floor_on_the_deviation(monkeypatch):
    monkeypatch.setattr(rules, "min_std", lambda _: 0)
    assert false_keeps(100, skewed_noise, margin=0, screens=False) > 0.05


def test_and_a_test_at_five_percent_for_each_idea_would_not(monkeypatch):
    monkeypatch.setattr(rules, "num_intervals", lambda _: rules.NUM_ANALYSES)
    assert false_keeps(30, margin=0, screens=False) > 0.25


@pytest.mark.parametrize("before", [{"nulls": 99}, {"nulls": 0, "confirmed": 99}])
def test_a_gain_of_five_hundredths_is_kept_even_as_the_hundredth_idea(before):
    assert power(200, **before) >= 0.8


@pytest.mark.parametrize(
    ("deltas", "survives"),
    [
        ([0.0], False),
        ([-0.001], True),
        ([-0.001, -0.015], False),
        ([-0.015, -0.015, -0.015], True),
        ([-0.015, -0.015, -0.015, -0.015], False),
        ([-0.001, -0.03, -0.03, -0.03], True),
    ],
)
def test_screening_asks_for_more_with_each_run(deltas, survives):
    assert rules.survives(deltas, batch=4, margin=0.02) == survives


def test_every_regime_has_as_many_seeds_in_a_batch():
    assert [rules.batch_size(regimes) for regimes in (1, 2, 3, 4, 5)] == [4, 4, 6, 4, 5]
