"""The pictures of a study or a comparison."""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from gptlab.config import show
from gptlab.support import printable, replacing
from gptlab_experiments.study.arms import Arm, labelled
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.answer import UNITS, Comparison, Tuning

_VERDICT_COLOURS = {"better": "#1a7f37", "worse": "#c62828", "equivalent": "#1565c0"}
_WIDE_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "Microsoft YaHei")
_INSTALLED = {font.name for font in font_manager.fontManager.ttflist}

_STYLE: Any = {
    "text.parse_math": False,  # names are the user's, dollar signs and all
    "font.family": ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in _INSTALLED)],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


def _grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _short(name: str) -> str:
    return printable(name if len(name) <= 48 else f"{name[:30]}…{name[-17:]}")


def _legend(axes: Axes, lines: Mapping[str, Any]) -> None:
    if lines:  # given in full, or a name that starts with an underscore would be hidden
        axes.legend(list(lines.values()), [_short(name) for name in lines])


@matplotlib.rc_context(_STYLE)
def save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(partial, format="png", dpi=130)


@matplotlib.rc_context(_STYLE)
def intervals(comparisons: Sequence[Comparison]) -> Figure:
    metrics = list(dict.fromkeys(row.metric for row in comparisons))
    figure, grid = _grid(len(metrics), 1, 8, 1.2 + 0.42 * len(comparisons) / len(metrics))
    for axes, metric in zip(grid[:, 0], metrics, strict=True):
        rows = [row for row in comparisons if row.metric == metric]
        for y, row in enumerate(rows):
            colour = _VERDICT_COLOURS.get(row.verdict or "", "#666666")
            axes.barh(y, 2 * row.margin, 1, -row.margin, color="#e8eef7", zorder=0)
            axes.plot(row.deltas, [y + 0.22] * len(row.deltas), ".", color=colour, alpha=0.5)
            if row.ci:
                axes.plot(row.ci, [y, y], color=colour, linewidth=2.5)
            if row.delta is not None:
                axes.plot(row.delta, y, "D", color=colour)
            where = axes.get_yaxis_transform()
            axes.text(
                1.02, y, row.verdict or "no verdict", color=colour, va="center", transform=where
            )
        axes.use_sticky_edges = False
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [_short(labelled(row.arm, row.vary)) for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_xlabel(
            f"Δ from {_short(rows[0].control)} in {UNITS[metric]}; left is better\n"
            "Bars: 95% intervals over all rows. Dots: seeds. Band: the margin."
        )
    return figure


def _curves(arm: Arm, x: str, y: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean of x, and y for each seed, at the steps that every seed logged."""
    runs = [
        {row["step"]: (row[x], row[y]) for row in run.metrics if row.get(y) is not None}
        for seed, run in arm.runs.items()
        if seed not in arm.diverged
    ]
    steps = sorted(set.intersection(*map(set, runs))) if runs else []
    if not steps:
        return None
    points = np.array([[run[step] for step in steps] for run in runs])
    return points[..., 0].mean(0), points[..., 1]


@matplotlib.rc_context(_STYLE)
def loss_curves(tables: Sequence[Sequence[Arm]]) -> Figure:
    figure, grid = _grid(len(tables), 3, 4.2, 3.6)
    for table, row in zip(tables, grid, strict=True):
        examples = [arm.example for arm in table if arm.runs and not arm.example.has_diverged]
        one_tokenizer = all(fairness.same_tokenizer(examples[0], other) for other in examples)
        # A run that validates only at its end has no validation curve.
        validations = (sum("val/loss" in row for row in run.metrics) for run in examples)
        split = "val" if min(validations, default=0) > 1 else "train"
        y = f"{split}/loss" if one_tokenizer else f"{split}/bpb"
        for axes, x in zip(row, ("tokens", "flops", "seconds"), strict=True):
            lines = {}
            for index, arm in enumerate(table):
                if found := _curves(arm, x, y):
                    xs, ys = found
                    colour = f"C{index - 1}" if index else "black"
                    (lines[arm.name],) = axes.plot(xs, ys.mean(0), ".-", color=colour, lw=1.2)
                    axes.fill_between(xs, ys.min(0), ys.max(0), color=colour, alpha=0.12, lw=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set_xlabel({"flops": "FLOPs", "seconds": "training seconds"}.get(x, x))
        _legend(row[-1], lines)
        unit = UNITS["val_loss" if one_tokenizer else "val_bpb"]
        row[0].set_ylabel(f"{'validation' if split == 'val' else 'training'} loss, {unit}")
        row[0].set_title(_short(table[0].title), loc="left")
    return figure


@matplotlib.rc_context(_STYLE)
def tuning_curves(searches: Sequence[Tuning]) -> Figure:
    figure, ((axes,),) = _grid(1, 1, 7, 4)
    lines, rates = {}, set()
    for search in searches:
        xs, ys = np.array(search.points, float).T
        rates |= set(xs)
        (lines[search.arm],) = axes.plot(xs, np.where(np.isfinite(ys), ys, np.nan), ".-")
        if np.isfinite(ys.min()):
            axes.plot(search.lr, ys.min(), "*", color=lines[search.arm].get_color(), markersize=12)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(rates), [f"{rate:.3g}" for rate in sorted(rates)])
    axes.set(xlabel="peak learning rate; a star is the one chosen", ylabel="validation loss")
    _legend(axes, lines)
    return figure


@matplotlib.rc_context(_STYLE)
def delta_by_value(comparisons: Sequence[Comparison], key: str) -> Figure:
    metrics = list(dict.fromkeys(row.metric for row in comparisons))
    figure, grid = _grid(1, len(metrics), 7, 4)

    def value(row: Comparison) -> str:
        return show(*row.vary.values()) if row.vary else row.arm.partition("=")[2]

    values = list(dict.fromkeys(map(value, comparisons)))
    for axes, metric in zip(grid[0], metrics, strict=True):
        series: dict[str, list[Comparison]] = {}
        for row in comparisons:
            if row.metric == metric and row.delta is not None:
                name = row.arm if row.vary else f"against {row.control}"
                series.setdefault(name, []).append(row)
        lines = {}
        for index, (name, rows) in enumerate(series.items()):
            xs = [values.index(value(row)) + 0.04 * (index - (len(series) - 1) / 2) for row in rows]
            reach = [(row.ci[1] - row.ci[0]) / 2 if row.ci else 0 for row in rows]
            lines[name] = axes.errorbar(xs, [row.delta for row in rows], reach, fmt="o-", capsize=3)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xticks(range(len(values)), [_short(value) for value in values])
        axes.set(xlabel=key, ylabel=f"Δ in {UNITS[metric]}; lower is better")
        _legend(axes, lines)
    return figure


@matplotlib.rc_context(_STYLE)
def expert_load(tables: Sequence[Sequence[Arm]]) -> Figure | None:
    """From any variant that logs a vector `.../load` in each layer, at one seed's last step."""
    loads: dict[str, dict[tuple[int, int], float]] = {}
    for arm in itertools.chain(*tables):
        for last in arm.example.metrics[-1:] if arm.runs else ():
            for name, share in last.items():
                if match := re.fullmatch(r".*/load/layer_(\d+)/(\d+)", name):
                    cell = int(match[1]), int(match[2])
                    loads.setdefault(f"{arm.name} {arm.title}", {})[cell] = share
    if not loads:
        return None
    figure, grid = _grid(len(loads), 1, 7, 2.6)
    for axes, (name, shares) in zip(grid[:, 0], loads.items(), strict=True):
        table = np.full(np.max(list(shares), axis=0) + 1, np.nan)
        for cell, share in shares.items():
            table[cell] = share
        image = axes.imshow(table * table.shape[1], cmap="RdBu_r", vmin=0, vmax=2, aspect="auto")
        figure.colorbar(image, label="load; 1 is an even share")
        axes.set(title=_short(name), xlabel="expert", ylabel="layer")
        axes.grid(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
