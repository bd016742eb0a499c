"""The plot of the champion's progress, among all the attempts."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gptlab_experiments.board.records import Board
from gptlab_experiments.study.metrics import DEFAULT_METRIC
from gptlab_experiments.study.report.style import add_legend, make_panels, shorten, with_style

_MARKERS = {
    "discard": {"marker": "o", "color": "#8c959f", "markersize": 4},
    "unsure": {"marker": "o", "color": "#bf8700", "markersize": 6},
    "keep": {"marker": "o", "color": "#1a7f37", "markersize": 7},
}
_MAX_LABELS = 12
_MIN_HEADROOM = 0.1
"""How far above the champions the axis reaches at least. Worse ideas are drawn at its top."""


@with_style
def plot_progress(board: Board) -> Figure:
    """Plot each attempt's loss, and the champion's as a line, relative to the first champion."""
    figure, (axes,) = make_panels(1, 1, 9, 3.6)
    levels = {champion.number: champion.delta for champion in board.champions}
    losses = {
        entry.number: levels.get(entry.champion, 0) + entry.delta
        for entry in board.entries
        if entry.delta is not None
        and entry.comparison
        and entry.comparison.metric == DEFAULT_METRIC.name
    }
    top = max(_MIN_HEADROOM, -min(losses.values(), default=0) / 2)
    lines = {}
    for decision, style in _MARKERS.items():
        numbers = [e.number for e in board.entries if e.decision == decision and e.number in losses]
        if shown := [number for number in numbers if losses[number] <= top]:
            (lines[decision],) = axes.plot(shown, [losses[n] for n in shown], ls="", **style)
    others = {
        "off the scale": ("^", "#8c959f", [number for number in losses if losses[number] > top]),
        "invalid or unfinished": (
            "x",
            "#c62828",
            [e.number for e in board.entries if e.number not in losses],
        ),
    }
    for name, (marker, colour, numbers) in others.items():
        if numbers:
            (lines[name],) = axes.plot(numbers, [top] * len(numbers), marker, color=colour, ms=5)

    # A promotion shows after the last idea that met the champion whom it replaced.
    met = [(entry.number - 0.5, levels.get(entry.champion, 0)) for entry in board.entries]
    end, latest = met[-1][0] + 1, board.champions[-1].delta if board.champions else 0
    steps = zip(*met, (end, latest), (end + 0.5 + len(met) / 50, latest), strict=True)
    (lines["champion"],) = axes.step(*steps, where="post", color="black", lw=1.5, zorder=1)
    kept = [entry for entry in board.entries if entry.decision == "keep" and entry.number in losses]
    for entry in kept[-_MAX_LABELS:]:
        place = entry.number, losses[entry.number]
        offset = {"xytext": (0, -13), "textcoords": "offset points"}
        axes.annotate(shorten(entry.arm, 24), place, ha="center", fontsize=8, **offset)
    axes.margins(x=0.04, y=0.12)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("Ideas, in the order that they were tried")
    axes.set_ylabel(f"Δ from the first champion, in {DEFAULT_METRIC.unit}")
    add_legend(figure, lines)
    return figure
