"""Plots of each arm's difference from its control (Δ), with confidence intervals.

A function returns None if the study has nothing for its plot to show.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gptlab.config import format_value
from gptlab.support import format_count
from gptlab_experiments.study.arms import format_label
from gptlab_experiments.study.metrics import DEFAULT_METRIC, Metric
from gptlab_experiments.study.report.style import (
    MARGIN_COLOUR,
    Colours,
    add_legend,
    annotate_row,
    label_rows,
    lr_suffix,
    lr_suffixes,
    make_panels,
    shorten,
    use_si_prefixes,
    with_style,
)
from gptlab_experiments.study.results import (
    COSTS,
    Comparison,
    EvalResults,
    Interaction,
    Ratio,
    Results,
)
from gptlab_experiments.study.verdict.curves import DeltaCurve
from gptlab_experiments.study.verdict.multiplier import format_ratio

_ARM_COSTS: dict[str, Callable[[Any], float]] = {
    "training FLOPs": lambda arm: arm.flops_per_token * arm.tokens,
    "training time": lambda arm: arm.train_seconds,
    "parameters": lambda arm: arm.params,
}


class _Point(NamedTuple):
    """A Δ and its confidence interval, at a position on the x axis."""

    x: float
    delta: float | None
    ci: tuple[float, float] | None


@with_style
def plot_over_training(curves: Sequence[DeltaCurve], colours: Colours) -> Figure | None:
    """Plot each comparison's Δ against tokens, with its confidence band and its final Δ."""
    if not curves:
        return None
    columns = next((count for count in (3, 4, 2) if len(curves) % count == 0), 3)
    figure, grid = make_panels(len(curves), columns, max(3.5, 7 / len(curves)), 2.7)
    for axes, curve in zip(grid, curves, strict=True):
        comparison, band = curve.comparison, curve.band
        colour = colours[comparison.arm]
        _draw_zero_line(axes, comparison.margin)
        axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.25, linewidth=0)
        axes.plot(band.x, band.mean, color=colour)
        final = _Point(1.05 * curve.control_tokens, comparison.delta, comparison.ci)
        _draw_points(axes, [final], colour, "D")
        title = f"{shorten(comparison.label, 38)}: {comparison.verdict or 'no verdict'}"
        axes.set_title(title + lr_suffix(comparison, separator="\n"))
        split = "validation" if curve.key == curve.metric.val_key else "training"
        axes.set_ylabel(f"Δ of {split} {curve.metric.label}")
        is_equal = curve.control_tokens == curve.arm_tokens
        axes.set_xlabel("tokens" if is_equal else "the control's tokens; the arm's in proportion")
        use_si_prefixes(axes)
    figure.supxlabel(
        f"{_delta_label(curve.metric for curve in curves)}. Band: 95% confidence at each point.\n"
        "Diamond: the verdict's Δ, on validation data. Pale strip: the margin."
    )
    return figure


@with_style
def plot_intervals(
    differences: Sequence[Comparison | Interaction], results: Results, colours: Colours
) -> Figure | None:
    """Plot each difference as a horizontal confidence interval, with a panel for each metric."""
    if not differences:
        return None
    names = list(dict.fromkeys(difference.metric for difference in differences))
    figure, grid = make_panels(len(names), 1, 8, 0.8 + 0.42 * len(differences) / len(names))
    for axes, name in zip(grid, names, strict=True):
        in_panel = [difference for difference in differences if difference.metric == name]
        labels = []
        for y, each in enumerate(in_panel):
            arm = each.arm if isinstance(each, Comparison) else " + ".join(each.arms)
            labels.append(shorten(format_label(arm, each.vary)) + _lrs_in(each, results))
            colour = colours[arm]
            axes.barh(y, 2 * each.margin, 1, -each.margin, color=MARGIN_COLOUR, zorder=0)
            axes.plot(each.deltas, [y + 0.22] * len(each.deltas), ".", color=colour, alpha=0.5)
            axes.plot(each.ci or [np.nan] * 2, [y, y], color=colour, linewidth=2.5)
            axes.plot(np.array(each.delta, float), y, "D", color=colour)
            annotate_row(axes, y, each.verdict or "no verdict")
        label_rows(axes, labels)
        last, metric = in_panel[-1], results.metrics[name]
        what = f"Δ from {shorten(last.control)}" if isinstance(last, Comparison) else "Interaction"
        dots = "folds" if getattr(last, "folds", None) else "seeds"
        axes.set_xlabel(
            f"{what} in {metric.unit}; {metric.direction} is better\n"
            f"Bars: simultaneous 95% confidence intervals. Dots: {dots}. Pale strip: the margin."
        )
    return figure


@with_style
def plot_against_cost(results: Results, colours: Colours) -> Figure | None:
    """Plot each Δ against the arm's FLOPs, time and parameters, relative to the control's."""
    comparisons = [each for each in results.comparisons if each.delta is not None]
    if not comparisons:
        return None
    figure, grid = make_panels(len(_ARM_COSTS), 3, 3.5, 2.9, sharey=True)
    lines = {}
    for axes, (name, cost) in zip(grid, _ARM_COSTS.items(), strict=True):
        ratios = [1.0]
        for comparison in comparisons:
            arms = {arm.name: arm for arm in results.tables[comparison.table].arms}
            ratios.append(cost(arms[comparison.arm]) / cost(arms[comparison.control]))
            point = _Point(ratios[-1], comparison.delta, comparison.ci)
            lines[comparison.arm] = _draw_points(axes, [point], colours[comparison.arm], "o")
        _draw_zero_line(axes)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel(f"{name}, relative to the control")
        axes.set_xlim(min(ratios) - 0.1, max(ratios) * 1.1)
    grid[0].set_ylabel(_delta_label(results.metrics[each.metric] for each in comparisons))
    suffixes = {arm: lr_suffix(*(c for c in comparisons if c.arm == arm)) for arm in lines}
    add_legend(figure, lines, suffixes)
    return figure


@with_style
def plot_trends(results: Results, colours: Colours) -> Figure | None:
    """Plot each arm's Δ against the control's FLOPs along the ladder, with the fitted line."""
    trends = [trend for trend in results.trends if any(p.ci or p.delta for p in trend.rungs)]
    if not trends:
        return None
    figure, grid = make_panels(len(trends), 3, max(3.5, 7 / len(trends)), 3)
    for axes, trend in zip(grid, trends, strict=True):
        colour = colours[trend.arm]
        ladder = [point for point in trend.rungs if point.flops]
        xs = np.log2([point.flops or 0 for point in ladder])
        points = [_Point(x, point.delta, point.ci) for x, point in zip(xs, ladder, strict=True)]
        _draw_zero_line(axes)
        _draw_points(axes, points, colour, "o")
        if trend.slope is not None:  # the line is not extrapolated past the ladder
            centre = np.mean([point.delta or 0 for point in ladder])
            axes.plot(xs, centre + trend.slope * (xs - xs.mean()), color=colour)
        labels = [f"{format_count(p.flops or 0)}\nwidth {p.width}" for p in ladder]
        for index, point in enumerate(ladder):
            vary = (trend.vary or {}) | {"width": point.width}
            here = [c for c in results.comparisons if (c.arm, c.vary) == (trend.arm, vary)]
            labels[index] += lr_suffix(*here, separator="\n").replace(" against", "\nagainst")
        axes.set_xticks(xs, labels)
        conclusion = f"flips, {trend.trend}" if trend.flips else trend.trend
        axes.set_title(f"{shorten(trend.label, 34)}: {conclusion}")
        axes.set_xlabel("the control's FLOPs, on a log scale")
        axes.set_ylabel(f"Δ in {results.metrics[trend.metric].unit}")
        axes.margins(x=0.12)
    return figure


@with_style
def plot_multipliers(comparisons: Sequence[Comparison], colours: Colours) -> Figure | None:
    """Plot how many times the tokens, FLOPs and seconds the control needs to match each arm."""
    rows = [(each, each.multiplier) for each in comparisons if each.multiplier]
    if not rows:
        return None
    figure, grid = make_panels(3, 3, 3.8, 0.6 + 0.42 * len(rows), sharex=True, sharey=True)
    for axes, (key, unit) in zip(grid, COSTS.items(), strict=True):
        for y, (comparison, multiplier) in enumerate(rows):
            ratio = multiplier.ratios()[key]
            _draw_ratio(axes, y, ratio, colours[comparison.arm])
            annotate_row(axes, y, format_ratio(ratio))
        label_rows(axes, [shorten(c.label) + lr_suffix(c, separator="\n") for c, _ in rows])
        axes.xaxis.set_major_formatter(lambda x, _: f"{2**x:.2g}×")
        axes.locator_params("x", nbins=4)
        axes.set_xlabel(f"{unit} that the control needs")
    return figure


@with_style
def plot_against_setting(results: Results, key: str, colours: Colours) -> Figure:
    """Plot Δ against the values of one key of --vary, with a panel for each value of the others."""

    def value_of(comparison: Comparison) -> str:
        """Return the comparison's value of `key`, from its group or else from its arm's name."""
        if comparison.vary and key in comparison.vary:
            return format_value(comparison.vary[key])
        return comparison.arm.partition("=")[2]

    values = list(dict.fromkeys(map(value_of, results.comparisons)))
    panels: dict[tuple[str, str], dict[str, list[Comparison]]] = {}
    for comparison in results.comparisons:
        vary = comparison.vary or {}
        title = format_label("", {k: v for k, v in vary.items() if k != key}).strip()
        name = comparison.arm if key in vary else f"against {comparison.control}"
        panels.setdefault((title, comparison.metric), {}).setdefault(name, []).append(comparison)
    figure, grid = make_panels(len(panels), 3, max(3.5, 7 / len(panels)), 3.4, sharey=True)
    lines = {}
    for axes, ((title, metric), series) in zip(grid, panels.items(), strict=True):
        for index, (name, comparisons) in enumerate(series.items()):
            offset = 0.04 * (index - (len(series) - 1) / 2)
            points = [
                _Point(values.index(value_of(c)) + offset, c.delta, c.ci) for c in comparisons
            ]
            lines[name] = _draw_points(axes, points, colours.get(name, "#666666"))
            for point, comparison in zip(points, comparisons, strict=True):
                _draw_points(axes, [point], colours[comparison.arm])
                if point.delta is not None and (lrs := lr_suffix(comparison)):
                    where = point.x, point.delta
                    axes.annotate(lrs, where, (2, 6), textcoords="offset points", fontsize=7)
        _draw_zero_line(axes)
        axes.set_xticks(range(len(values)), [shorten(value, 24) for value in values])
        axes.set(title=shorten(title), xlabel=key, ylabel=_delta_label([results.metrics[metric]]))
    add_legend(figure, lines)
    return figure


@with_style
def plot_by_position(results: EvalResults, colours: Colours) -> Figure:
    """Plot each arm's loss at each position of the sequence, and beside it the paired Δ."""
    figure, grid = make_panels(2 * len(results.tables), 2, 5, 3)
    panel_pairs = grid.reshape(-1, 2)
    lines = {}
    for losses in results.positions:
        loss_axes, delta_axes = panel_pairs[losses.table]
        xs, colour = range(1, len(losses.loss) + 1), colours[losses.arm]
        (lines[losses.arm],) = loss_axes.plot(xs, losses.loss, color=colour)
        if losses.delta:
            delta_axes.plot(xs, losses.delta, color=colour)
            delta_axes.fill_between(xs, losses.low, losses.high, color=colour, alpha=0.2, lw=0)
    for group, (loss_axes, delta_axes) in zip(results.tables, panel_pairs, strict=True):
        loss_axes.set(title=shorten(group.title), ylabel=f"loss in {DEFAULT_METRIC.unit}")
        delta_axes.set_ylabel("Δ, with 95% confidence at each point")
        for axes in (loss_axes, delta_axes):
            axes.set_xlabel("position in the sequence")
            axes.locator_params("x", integer=True)
        if delta_axes.lines:
            _draw_zero_line(delta_axes)
        else:
            delta_axes.text(0.5, 0.5, "No arm could be paired with the control.", ha="center")
            delta_axes.set_axis_off()
    add_legend(figure, lines, lr_suffixes([group.arms for group in results.tables]))
    return figure


def _lrs_in(difference: Comparison | Interaction, results: Results) -> str:
    """Return a second line for a difference's label, if its arms differ in learning rate."""
    if isinstance(difference, Comparison):
        return lr_suffix(difference, separator="\n")
    arms = results.tables[difference.table].arms
    return "\n(learning rates differ)" if lr_suffixes([arms]) else ""


def _draw_points(axes: Axes, points: Sequence[_Point], colour: Any, style: str = "o-") -> Any:
    """Draw the points that have a Δ, with error bars, and return their line for a legend."""
    points = [point for point in points if point.delta is not None]
    for x, _, ci in points:
        axes.plot([x, x], ci or [np.nan] * 2, "_-", color=colour, linewidth=1.4)
    deltas = np.array([point.delta for point in points])
    return axes.plot([point.x for point in points], deltas, style, color=colour, ms=5)[0]


def _draw_ratio(axes: Axes, y: int, ratio: Ratio, colour: Any) -> None:
    """Draw a ratio and its confidence interval on a log2 axis. An unknown limit is dotted."""
    centre = ratio.value or ratio.bound
    if not centre:
        return
    for limit, side in zip(ratio.ci or (), (-1, 1), strict=False):
        xs = np.log2([centre, limit or centre * 1.5**side])
        axes.plot(xs, [y, y], "-" if limit else ":", color=colour, linewidth=2.5)
    marker = {None: "D", "over": ">", "under": "<"}[ratio.side]
    axes.plot(np.log2(centre), y, marker, color=colour)


def _draw_zero_line(axes: Axes, margin: float | None = None) -> None:
    """Draw a horizontal line at zero, and shade `margin` on each side of it."""
    axes.axhline(0, color="black", linewidth=0.8)
    if margin:
        axes.axhspan(-margin, margin, color=MARGIN_COLOUR, zorder=0)


def _delta_label(metrics: Iterable[Metric]) -> str:
    """Return an axis label such as "Δ in nats per token; lower is better"."""
    distinct = list(dict.fromkeys(metrics))
    units = " or ".join(metric.unit for metric in distinct)
    return f"Δ in {units}; {distinct[0].direction} is better"
