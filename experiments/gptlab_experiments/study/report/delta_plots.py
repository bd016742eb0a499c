"""Pictures of what an answer says: differences from the control, with their intervals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gptlab.config import format_value
from gptlab.support import format_count
from gptlab_experiments.study.arms import labelled
from gptlab_experiments.study.report.style import (
    MARGIN,
    Colours,
    in_thousands,
    legend,
    panels,
    short,
    styled,
)
from gptlab_experiments.study.verdict.answer import (
    COSTS,
    UNITS,
    Answer,
    Comparison,
    Interaction,
    Rescored,
    Trend,
)
from gptlab_experiments.study.verdict.curves import DeltaCurve
from gptlab_experiments.study.verdict.multiplier import in_words

_VERDICT_COLOURS = {"better": "#1a7f37", "worse": "#c62828", "equivalent": "#1565c0"}
_PRICES: dict[str, Callable[[Any], float]] = {
    "FLOPs to train": lambda arm: arm.flops_per_token * arm.tokens,
    "time to train": lambda arm: arm.train_seconds,
    "parameters": lambda arm: arm.params,
}


class _Point(NamedTuple):
    x: float
    delta: float | None
    ci: tuple[float, float] | None


def _mark(axes: Axes, points: Sequence[_Point], colour: Any, style: str = "o-") -> Any:
    known = [point for point in points if point.delta is not None]
    for x, _, ci in known:
        axes.plot([x, x], ci or [np.nan] * 2, "_-", color=colour, linewidth=1.4)
    deltas = np.array([point.delta for point in known])
    return axes.plot([point.x for point in known], deltas, style, color=colour, ms=5)[0]


def _around_zero(axes: Axes, margin: float | None = None) -> None:
    axes.axhline(0, color="black", linewidth=0.8)
    if margin:
        axes.axhspan(-margin, margin, color=MARGIN, zorder=0)


def _delta_label(*metrics: str) -> str:
    return f"Δ in {' or '.join(UNITS[m] for m in dict.fromkeys(metrics))}; lower is better"


@styled
def over_training(curves: Sequence[DeltaCurve], colours: Colours) -> Figure | None:
    if not curves:
        return None
    across = next((n for n in (3, 4, 2) if len(curves) % n == 0), 3)
    figure, grid = panels(len(curves), across, max(3.5, 7 / len(curves)), 2.7)
    for axes, (row, metric, band, ends) in zip(grid, curves, strict=True):
        colour = colours[row.arm]
        _around_zero(axes, row.margin)
        axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.25, linewidth=0)
        axes.plot(band.x, band.mean, color=colour)
        _mark(axes, [_Point(1.05 * ends[0], row.delta, row.ci)], colour, "D")
        axes.set_title(f"{short(row.label, 38)}: {row.verdict or 'no verdict'}")
        split = "validation" if metric.startswith("val/") else "training"
        share = "" if ends[0] == ends[1] else ", and as far into the arm's"
        axes.set(xlabel=f"the control's tokens{share}", ylabel=f"Δ of {split} loss")
        in_thousands(axes)
    figure.supxlabel(
        f"{_delta_label(*(curve.row.metric for curve in curves))}. Band: 95% at each point.\n"
        "Diamond: the verdict's Δ, on validation text. Pale strip: the margin."
    )
    return figure


@styled
def intervals(rows: Sequence[Comparison | Interaction], colours: Colours) -> Figure | None:
    if not rows:
        return None
    metrics = list(dict.fromkeys(row.metric for row in rows))
    figure, grid = panels(len(metrics), 1, 8, 0.8 + 0.42 * len(rows) / len(metrics))
    for axes, metric in zip(grid, metrics, strict=True):
        own, names = [row for row in rows if row.metric == metric], []
        for y, row in enumerate(own):
            name = row.arm if isinstance(row, Comparison) else " + ".join(row.arms)
            names.append(short(labelled(name, row.vary)))
            colour = colours[name]
            axes.barh(y, 2 * row.margin, 1, -row.margin, color=MARGIN, zorder=0)
            axes.plot(row.deltas, [y + 0.22] * len(row.deltas), ".", color=colour, alpha=0.5)
            axes.plot(row.ci or [np.nan] * 2, [y, y], color=colour, linewidth=2.5)
            axes.plot(np.array(row.delta, float), y, "D", color=colour)
            _beside(axes, y, row.verdict or "no verdict")
        _as_rows(axes, names, 0)
        dots = "folds" if getattr(row, "folds", None) else "seeds"
        what = f"Δ from {short(row.control)}" if isinstance(row, Comparison) else "Both, less each,"
        axes.set_xlabel(
            f"{what} in {UNITS[metric]}; left is better\n"
            f"Bars: 95% intervals over all rows. Dots: {dots}. Pale strip: the margin."
        )
    return figure


def _beside(axes: Axes, y: int, text: str) -> None:
    colour, where = _VERDICT_COLOURS.get(text, "#444444"), axes.get_yaxis_transform()
    axes.text(1.02, y, text, color=colour, va="center", transform=where)


def _as_rows(axes: Axes, names: Sequence[str], neutral: float) -> None:
    axes.use_sticky_edges = False
    axes.axvline(neutral, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


@styled
def against_cost(answer: Answer, colours: Colours) -> Figure | None:
    if not (rows := [row for row in answer.comparisons if row.delta is not None]):
        return None
    figure, grid = panels(len(_PRICES), 3, 3.5, 2.9, sharey=True)
    lines = {}
    for axes, (name, price) in zip(grid, _PRICES.items(), strict=True):
        shares = [1.0]
        for row in rows:
            arms = {arm.name: arm for arm in answer.tables[row.table].arms}
            shares.append(price(arms[row.arm]) / price(arms[row.control]))
            point = _Point(shares[-1], row.delta, row.ci)
            lines[row.arm] = _mark(axes, [point], colours[row.arm], "o")
        _around_zero(axes)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlabel=f"{name}, over the control's", xlim=(min(shares) - 0.1, max(shares) * 1.1))
    grid[0].set_ylabel(_delta_label(*(row.metric for row in rows)))
    legend(figure, lines)
    return figure


@styled
def against_compute(trends: Sequence[Trend], colours: Colours) -> Figure | None:
    if not (
        trends := [trend for trend in trends if any(rung.ci or rung.delta for rung in trend.rungs)]
    ):
        return None
    figure, grid = panels(len(trends), 3, max(3.5, 7 / len(trends)), 3)
    for axes, trend in zip(grid, trends, strict=True):
        rungs, colour = [rung for rung in trend.rungs if rung.flops], colours[trend.arm]
        xs = np.log2([rung.flops or 0 for rung in rungs])
        _around_zero(axes)
        _mark(axes, [_Point(x, r.delta, r.ci) for x, r in zip(xs, rungs, strict=True)], colour, "o")
        if trend.slope is not None:  # the fit stops at the last rung, and so does what it says
            centre = np.mean([rung.delta or 0 for rung in rungs])
            axes.plot(xs, centre + trend.slope * (xs - xs.mean()), color=colour)
        axes.set_xticks(xs, [f"{format_count(r.flops or 0)}\nwidth {r.width}" for r in rungs])
        state = f"flips, {trend.trend}" if trend.flips else trend.trend
        axes.set_title(f"{short(trend.label, 34)}: {state}")
        axes.set(xlabel="the control's FLOPs, on a log scale", ylabel=f"Δ in {UNITS[trend.metric]}")
        axes.margins(x=0.12)
    return figure


@styled
def multipliers(comparisons: Sequence[Comparison], colours: Colours) -> Figure | None:
    if not (rows := [row for row in comparisons if row.multiplier]):
        return None
    figure, grid = panels(3, 3, 3.8, 0.6 + 0.42 * len(rows), sharex=True, sharey=True)
    for axes, (key, unit) in zip(grid, COSTS.items(), strict=True):
        for y, row in enumerate(rows):
            ratio, colour = getattr(row.multiplier, key), colours[row.arm]
            if at := ratio.value or ratio.bound:
                for end, side in zip(ratio.ci or (), (-1, 1), strict=False):
                    xs = np.log2([at, end or at * 1.5**side])  # an open end trails off
                    axes.plot(xs, [y, y], "-" if end else ":", color=colour, linewidth=2.5)
                axes.plot(
                    np.log2(at), y, {None: "D", "over": ">", "under": "<"}[ratio.side], color=colour
                )
            _beside(axes, y, in_words(ratio))
        _as_rows(axes, [short(row.label) for row in rows], 0)
        axes.xaxis.set_major_formatter(lambda x, _: f"{2**x:.2g}×")
        axes.locator_params("x", nbins=4)
        axes.set_xlabel(f"{unit} that the control needs")
    return figure


@styled
def by_value(comparisons: Sequence[Comparison], key: str, colours: Colours) -> Figure:
    """Against one key of --vary, with a panel for each setting of the others."""

    def value(row: Comparison) -> str:
        return (
            format_value(row.vary[key])
            if row.vary and key in row.vary
            else row.arm.partition("=")[2]
        )

    values = list(dict.fromkeys(map(value, comparisons)))
    series: dict[tuple[str, str], dict[str, list[Comparison]]] = {}
    for row in comparisons:
        others = {k: v for k, v in (row.vary or {}).items() if k != key}
        name = row.arm if key in (row.vary or {}) else f"against {row.control}"
        panel = labelled("", others).strip(), row.metric
        series.setdefault(panel, {}).setdefault(name, []).append(row)
    figure, grid = panels(len(series), 3, max(3.5, 7 / len(series)), 3.4, sharey=True)
    lines = {}
    for axes, ((title, metric), arms) in zip(grid, series.items(), strict=True):
        for index, (name, rows) in enumerate(arms.items()):
            aside = 0.04 * (index - (len(arms) - 1) / 2)
            points = [_Point(values.index(value(r)) + aside, r.delta, r.ci) for r in rows]
            lines[name] = _mark(axes, points, colours.get(name, "#666666"))
            for point, row in zip(points, rows, strict=True):
                _mark(axes, [point], colours[row.arm])
        _around_zero(axes)
        axes.set_xticks(range(len(values)), [short(value, 24) for value in values])
        axes.set(title=short(title), xlabel=key, ylabel=_delta_label(metric))
    legend(figure, lines)
    return figure


@styled
def by_position(answer: Rescored, colours: Colours) -> Figure:
    figure, grid = panels(2 * len(answer.tables), 2, 5, 3)
    lines = {}
    for found in answer.positions:
        own, paired = grid[2 * found.table :][:2]
        places, colour = range(1, len(found.loss) + 1), colours[found.arm]
        (lines[found.arm],) = own.plot(places, found.loss, color=colour)
        if found.delta:
            paired.plot(places, found.delta, color=colour)
            paired.fill_between(places, found.low, found.high, color=colour, alpha=0.2, lw=0)
    for table, own, paired in zip(answer.tables, grid[::2], grid[1::2], strict=True):
        own.set(title=short(table.title), ylabel="loss in nats per token")
        paired.set_ylabel("Δ, with a 95% band at each point")
        for axes in (own, paired):
            axes.set_xlabel("position in the window")
            axes.locator_params("x", integer=True)
        if not paired.lines:
            paired.text(0.5, 0.5, "No arm could be paired with the control.", ha="center")
            paired.set_axis_off()
        else:
            _around_zero(paired)
    legend(figure, lines)
    return figure
