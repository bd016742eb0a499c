"""--ladder: whether an arm's Δ grows or shrinks with the size of the model."""

from collections.abc import Sequence

import numpy as np

from gptlab_experiments.study.arms import ArmResults
from gptlab_experiments.study.results import Comparison, LadderPoint, Trend
from gptlab_experiments.study.verdict.compare import format_delta, metric_used
from gptlab_experiments.study.verdict.contrast import VerdictConfig, common_seeds, contrast

_PHRASES = {
    "growing": "its effect grows with the model",
    "shrinking": "its effect shrinks as the model grows",
    "steady": "its effect is steady",
    "unresolved": "its trend is unresolved",
}


def estimate_trend(
    pairs: Sequence[tuple[ArmResults, ArmResults]],
    comparisons: Sequence[Comparison],
    config: VerdictConfig,
) -> Trend:
    """Estimate the slope of an arm's Δ against log2 of the control's training FLOPs.

    `pairs` are (control, arm) at each width, narrowest first, and `comparisons` are theirs.
    """
    pairs = [(control.at_seeds(arm.runs), arm) for control, arm in pairs]
    points = [
        LadderPoint(arm.design.ladder_width or 0, control.flops, comparison.delta, comparison.ci)
        for (control, arm), comparison in zip(pairs, comparisons, strict=True)
    ]
    narrowest, arm = comparisons[0], pairs[0][1]
    flip = _describe_flip(points, comparisons)
    trend = Trend(
        arm=narrowest.arm,
        control=narrowest.control,
        vary=arm.design.vary_without_ladder,
        metric=narrowest.metric,
        seeds=len(common_seeds(side for pair in pairs for side in pair)),
        flips=bool(flip),
        rungs=points,
        caveats=list(dict.fromkeys(caveat for each in comparisons for caveat in each.caveats)),
    )
    subject = trend.label + flip
    missing = [point for point, each in zip(points, comparisons, strict=True) if not each.deltas]
    if missing or not trend.seeds:
        why = f"it has no Δ at width {missing[0].width}" if missing else "its widths share no seed"
        trend.sentence = f"{subject}: there is no trend, since {why}."
        return trend

    # A least-squares slope is a weighted sum of the points, and so a contrast like any other.
    doublings = np.log2([point.flops or 0 for point in points])
    centred, span = doublings - doublings.mean(), float(np.ptp(doublings))
    weights = {
        side: sign * weight
        for pair, weight in zip(pairs, centred / np.square(centred).sum(), strict=True)
        for side, sign in zip(pair, (-1, 1), strict=True)
    }
    metric = metric_used(trend, arm)
    slopes = contrast(weights, arm.score_function(metric), config.folds)
    config = config.allowing_for_items(weights, config.num_trends)
    # A steady trend moves by less than the margin from the first width to the last.
    judged = config.judge(slopes, metric, narrowest.margin / span, config.num_trends)
    trend.slope, trend.ci = judged.delta, judged.ci
    trend.interval = config.explain(slopes, metric, config.num_trends)
    # An effect's size is its distance from zero. One that flips has first shrunk to nothing.
    deltas = [point.delta or 0 for point in points]
    effect = deltas[0] if flip else sum(deltas)
    if judged.verdict in ("better", "worse"):
        trend.trend = "growing" if judged.delta * effect > 0 else "shrinking"
    elif judged.verdict == "equivalent":
        trend.trend = "steady"
    trend.sentence = (
        f"{subject}{_describe_possible_flip(trend)}: {_PHRASES[trend.trend]}. Δ moves by "
        f"{format_delta(judged.delta, judged.ci)} {metric.in_unit} for each doubling of "
        f"compute, over the {2**span:.3g}× from width {points[0].width} to {points[-1].width}."
    )
    line = np.mean(deltas) + judged.delta * centred
    if any(p.ci and not p.ci[0] <= y <= p.ci[1] for p, y in zip(points, line, strict=True)):
        trend.sentence += " A straight line misses some of the widths, so read them one by one."
    return trend


def _describe_flip(points: Sequence[LadderPoint], comparisons: Sequence[Comparison]) -> str:
    """Return a clause that says at which widths the arm is better and worse, or "" if not both."""
    first_width: dict[str, int] = {}
    for point, comparison in zip(points, comparisons, strict=True):
        if comparison.verdict in ("better", "worse"):
            first_width.setdefault(comparison.verdict, point.width)
    where = " and ".join(f"{verdict} at width {width}" for verdict, width in first_width.items())
    return f" flips its sign, being {where}" if len(first_width) > 1 else ""


def _describe_possible_flip(trend: Trend) -> str:
    """Return a clause that warns of a Δ that changes sign with no verdict to prove it, or ""."""
    first, last = trend.rungs[0].delta or 0, trend.rungs[-1].delta or 0
    if trend.flips or first * last >= 0 or trend.trend not in ("growing", "shrinking"):
        return ""
    return f" may flip its sign, from {first:+.3f} to {last:+.3f}"
