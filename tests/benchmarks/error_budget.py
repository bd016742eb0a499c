"""The simulated boards in docs/board.md: false keeps among null ideas, and power.

    python tests/benchmarks/error_budget.py

It applies `try`'s own rules and intervals to differences that are drawn from real placebo runs.
"""

import json
from pathlib import Path

import numpy as np

from gptlab_experiments.board import rules
from gptlab_experiments.study.verdict.statistics import judge

BATCH, SEEDS = rules.MIN_BATCH, rules.MIN_BATCH * (1 + rules.NUM_ANALYSES)
FILE = Path(__file__).parents[1] / "experiments" / "proxy-placebo-deltas.json"
PLACEBOS = np.array(json.loads(FILE.read_text(encoding="utf-8"))["deltas"])


def placebo_noise(random):
    """The placebo and its control could swap places, so either sign is as likely."""
    return random.permutation(PLACEBOS)[:SEEDS] * random.choice([-1, 1], SEEDS)


def noisier(random):
    return 5 * placebo_noise(random)


def skewed_noise(random):
    """As noisy as that, and rare bad runs balance many that look good. Its skewness is 1."""
    return 5 * PLACEBOS.std() * (random.gamma(4, size=SEEDS) - 4) / 2


def decision(deltas, confirmation, margin, screens):
    """Return one idea's decision, and whether it took a share of the budget."""
    first, fresh = deltas[:BATCH].tolist(), deltas[BATCH:]
    if screens and not all(rules.survives(first[: n + 1], BATCH, margin) for n in range(BATCH)):
        return "discard", False
    num_intervals, min_std = rules.num_intervals(confirmation), rules.min_std(first)
    for analysis in range(1, rules.NUM_ANALYSES + 1):
        found = judge(fresh[: analysis * BATCH], margin, num_intervals, min_std=min_std)
        if decided := rules.decide(found.delta, found.verdict, margin, analysis):
            break
    return decided, True


def board(effects, noise, random, margin=0.02, screens=True, confirmed=0):
    """Return which of the ideas with these true effects are kept, if tried in turn."""
    kept = []
    for effect in effects:
        decided, spends = decision(effect + noise(random), confirmed + 1, margin, screens)
        kept.append(decided == "keep")
        confirmed += spends
    return kept


def false_keeps(boards, noise=placebo_noise, seed=0, **options):
    """Return the fraction of boards of 100 null ideas on which any is kept."""
    random = np.random.default_rng(seed)
    return np.mean([any(board([0] * 100, noise, random, **options)) for _ in range(boards)])


def power(boards, effect=-0.05, nulls=99, seed=0, **options):
    """Return how often an idea is kept after `nulls` others. `effect` may differ by regime."""
    random, effects = np.random.default_rng(seed), [0] * nulls + [np.resize(effect, SEEDS)]
    return np.mean([board(effects, placebo_noise, random, **options)[-1] for _ in range(boards)])


if __name__ == "__main__":
    worst = {"margin": 0, "screens": False}
    for name, options in {
        "placebo noise": {},
        "five times that": {"noise": noisier},
        "placebo noise, no screening, no margin": worst,
        "skewed noise, no screening, no margin": worst | {"noise": skewed_noise},
    }.items():
        print(f"Any false keep in 100 ideas, {name}: {false_keeps(2000, seed=1, **options):.2%}")
    for name, options in {
        "0.05, 100th idea": {},
        "0.05, 100th confirmation": {"nulls": 0, "confirmed": 99},
        "0.05, 1000th confirmation": {"nulls": 0, "confirmed": 999},
        "0.03, 100th idea": {"effect": -0.03},
        "0.05 as 0.03, 0.05, 0.11, 0.01, 100th idea": {"effect": [-0.03, -0.05, -0.11, -0.01]},
    }.items():
        print(f"Kept with a gain of {name}: {power(2000, seed=1, **options):.1%}")
