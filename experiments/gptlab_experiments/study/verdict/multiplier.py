"""--multiplier: how much more the control needs, to end where an arm does.

Only finished runs count. The middle of a long run has not been annealed, so it is far worse than
a short run's end, and would flatter every arm.
"""

import math
from collections.abc import Callable

import numpy as np

from gptlab import Run
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.verdict.answer import COSTS, Comparison, Multiplier, Ratio
from gptlab_experiments.study.verdict.contrast import Rules, contrast, final, shared_seeds
from gptlab_experiments.study.verdict.fairness import FLOPS_TOLERANCE, MANY_EPOCHS
from gptlab_experiments.study.verdict.statistics import Array, judge

_PRECISE = 1.1
"""Once an interval reaches no farther than this factor, more seeds are not worth their time."""
_PRICES: dict[str, Callable[[Run], float]] = {
    "tokens": lambda run: 1,
    "flops": lambda run: run.outcome.flops_per_token,
    "seconds": lambda run: run.outcome.train_seconds / run.outcome.tokens,
}
"""Of one token."""


def multiplier(control: Arm, arm: Arm, row: Comparison, rules: Rules) -> Multiplier | None:
    if not (control.budgets and row.deltas):
        return None
    budgets = [each.only(arm.runs) for each in (control, *control.budgets)]
    control = budgets[0]
    budgets = [each for each in budgets if each.runs and not each.diverged]
    budgets.sort(key=lambda each: each.example.outcome.tokens)
    seeds = shared_seeds([arm, *budgets])
    tokens = np.log([each.example.outcome.tokens for each in budgets])
    losses = np.array([[final(row.metric)(each.runs[seed]) for each in budgets] for seed in seeds])
    if not seeds or (losses[:, 1:] >= losses[:, :1]).all(1).any():
        unknown = Ratio(None, None)
        why = f"{arm.name} has no multiplier, which needs {control.name} to gain from more tokens."
        return Multiplier(unknown, unknown, unknown, why)
    arm = arm.only(seeds)
    targets = contrast({arm: 1}, final(row.metric))
    needed = np.array([log_tokens_for(*each, tokens) for each in zip(targets, losses, strict=True)])

    # An arm is worth its gain less what it adds to a token's price. Under --match it has paid
    # for that already, in tokens, and under another tokenizer only its whole cost compares.
    given = (arm if arm.is_matched or row.metric != "val_loss" else control).example.outcome.tokens
    ratios = {}
    for name, price in _PRICES.items():
        shift = np.log(
            contrast({control.only(seeds): 1}, price) / contrast({arm: 1}, price) / given
        )
        ratios[name] = _ratio(needed + shift, tokens[[0, -1]] + shift.mean(), rules)
    worth = [f"{in_words(ratio)} the {COSTS[name]}" for name, ratio in ratios.items()]
    sentence = f"To match {arm.name}, {control.name} needs {worth[0]}, {worth[1]} and {worth[2]}."
    if abs((more := arm.example.outcome.tokens / given) - 1) > FLOPS_TOLERANCE:
        sentence += f" The arm itself had {more:.2f}× the tokens."
    if len(budgets) <= len(control.budgets) or len(seeds) < row.seeds:
        sentence += (
            f" Some of its runs diverged or failed, which leaves {len(budgets)} budgets at "
            f"{len(seeds)} seeds."
        )
    if (epochs := budgets[-1].example.outcome.epochs) > MANY_EPOCHS:
        sentence += f" The longest budget is {epochs:.0f} epochs, and repeated text is worth less."
    return Multiplier(**ratios, sentence=sentence)


def log_tokens_for(target: float, losses: Array, log_tokens: Array) -> float:
    """Where one seed's losses reach `target`, on a monotone cubic through them."""
    from scipy.interpolate import PchipInterpolator

    gains = losses < np.minimum.accumulate([math.inf, *losses[:-1]])
    losses, reached = losses[gains], log_tokens[gains]
    if losses[-1] <= target <= losses[0]:
        return float(PchipInterpolator(losses[::-1], reached[::-1])(target))
    # Clipping would hide the seeds' spread. A straight line keeps it, and is never reported.
    end = 0 if target > losses[0] else -1
    slope = (reached[-1] - reached[0]) / (losses[-1] - losses[0])
    return float(log_tokens[end] + slope * (target - losses[end]))


def _ratio(logs: Array, measured: Array, rules: Rules) -> Ratio:
    judged = judge(logs, 0, rules.rows, rules.sequential)
    (least, most), value = np.exp(measured).tolist(), math.exp(np.clip(judged.delta, -99, 99))
    ci = None
    if judged.ci:
        low, high = np.exp(np.clip(judged.ci, -99, 99)).tolist()
        ci = min(low, most) if low >= least else None, max(high, least) if high <= most else None
    if least <= value <= most:
        return Ratio(value, ci)
    return Ratio(None, ci, most, "over") if value > most else Ratio(None, ci, least, "under")


def is_precise(ratio: Ratio) -> bool:
    """Or there is none to refine. A bound is precise once the interval nearly reaches it."""
    if not (estimate := ratio.value or ratio.bound):
        return True
    reaches = [abs(math.log(end / estimate)) for end in ratio.ci or () if end]
    return max(reaches, default=math.inf) <= math.log(_PRECISE)


def in_words(ratio: Ratio) -> str:
    def end(value: float | None) -> str:
        return "…" if value is None else f"{value:.2f}"

    match ratio:
        case Ratio(float(value), (None, None)):
            return f"perhaps {value:.2f}×"
        case Ratio(float(value), ci):
            return f"{value:.2f}×" + (f" [{end(ci[0])}, {end(ci[1])}]" if ci else "")
        case Ratio(None, (float(low), None)):
            return f"over {low:.2f}×"
        case Ratio(None, (None, float(high))):
            return f"under {high:.2f}×"
        case Ratio(None, _, float(bound), side):
            return f"perhaps {side} {bound:.2f}×"
    return ""
