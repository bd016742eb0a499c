"""--ladder: whether an arm's Δ grows or shrinks with the model."""

from collections.abc import Sequence

import numpy as np

from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.verdict.answer import UNITS, Comparison, Rung, Trend
from gptlab_experiments.study.verdict.compare import with_interval
from gptlab_experiments.study.verdict.contrast import Rules, contrast, final, shared_seeds
from gptlab_experiments.study.verdict.statistics import judge

_WORDS = {
    "growing": "its effect grows with the model",
    "shrinking": "its effect shrinks as the model grows",
    "steady": "its effect is steady",
    "unresolved": "its trend is unresolved",
}


def trend(pairs: Sequence[tuple[Arm, Arm]], rows: Sequence[Comparison], rules: Rules) -> Trend:
    """From an arm's control and itself at each rung, narrowest first, and their rows."""
    pairs = [(control.only(arm.runs), arm) for control, arm in pairs]
    rungs = [
        Rung(arm.rung or 0, control.flops, row.delta, row.ci)
        for (control, arm), row in zip(pairs, rows, strict=True)
    ]
    found = Trend(
        arm=rows[0].arm,
        control=rows[0].control,
        vary=pairs[0][1].vary_along_ladder,
        metric=rows[0].metric,
        seeds=len(shared_seeds(side for pair in pairs for side in pair)),
        rungs=rungs,
        caveats=[*dict.fromkeys(caveat for row in rows for caveat in row.caveats)],
    )
    flip = _flip(rungs, rows)
    name, found.flips = found.label + flip, bool(flip)
    lacking = [rung.width for rung, row in zip(rungs, rows, strict=True) if not row.deltas]
    if lacking or not found.seeds:
        why = f"it has no Δ at width {lacking[0]}" if lacking else "its rungs share no seed"
        found.sentence = f"{name}: there is no trend, since {why}."
        return found

    # A least-squares slope is a weighted sum of the points, and so a contrast like any other.
    doublings = np.log2([rung.flops or 0 for rung in rungs])
    centred, span = doublings - doublings.mean(), float(np.ptp(doublings))
    weights = {
        side: sign * weight
        for pair, weight in zip(pairs, centred / np.square(centred).sum(), strict=True)
        for side, sign in zip(pair, (-1, 1), strict=True)
    }
    # Steady is a line that moves by less than the margin from the first rung to the last.
    slopes = contrast(weights, final(found.metric), rules.folds)
    judged = judge(slopes, rows[0].margin / span, rules.trends, rules.sequential, rules.folds)
    found.slope, found.ci = judged.delta, judged.ci
    # An effect is a distance from zero. One that flips has first shrunk to nothing.
    effect = (rungs[0].delta or 0) if flip else sum(rung.delta or 0 for rung in rungs)
    if judged.verdict in ("better", "worse"):
        found.trend = "growing" if judged.delta * effect > 0 else "shrinking"
    elif judged.verdict == "equivalent":
        found.trend = "steady"
    found.sentence = (
        f"{name}{_doubt(found)}: {_WORDS[found.trend]}. Δ moves by "
        f"{with_interval(judged.delta, judged.ci)} {UNITS[found.metric]} for each doubling of "
        f"compute, over the {2**span:.3g}× from width {rungs[0].width} to {rungs[-1].width}."
    )
    line = np.mean([rung.delta or 0 for rung in rungs]) + judged.delta * centred
    if any(r.ci and not r.ci[0] <= y <= r.ci[1] for r, y in zip(rungs, line, strict=True)):
        found.sentence += " A straight line misses some of the rungs, so read them one by one."
    return found


def _flip(rungs: Sequence[Rung], rows: Sequence[Comparison]) -> str:
    sides: dict[str, int] = {}
    for rung, row in zip(rungs, rows, strict=True):
        if row.verdict in ("better", "worse"):
            sides.setdefault(row.verdict, rung.width)
    where = " and ".join(f"{side} at width {width}" for side, width in sides.items())
    return f" flips its sign, being {where}" if len(sides) > 1 else ""


def _doubt(found: Trend) -> str:
    first, last = found.rungs[0].delta or 0, found.rungs[-1].delta or 0
    if found.flips or first * last >= 0 or found.trend not in ("growing", "shrinking"):
        return ""
    return f" may flip its sign, from {first:+.3f} to {last:+.3f}"
