"""The plots of --tune-lr and --tune: the scores that chose each arm's settings."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gptlab.config import format_value
from gptlab_experiments.study.arms import ArmResults, Group
from gptlab_experiments.study.report.style import (
    Colours,
    add_legend,
    make_panels,
    shorten,
    with_style,
)
from gptlab_experiments.study.results import Tuning

_Scores = Mapping[Any, float | None]
"""An arm's score by learning rate or value. It is None or infinite where a run diverged."""


@with_style
def plot(searches: Sequence[Tuning], groups: Sequence[Group], colours: Colours) -> Figure | None:
    """Plot each arm's mean score by learning rate, and beside it the search that came before.

    A star marks the chosen learning rate, on the scores that chose it. Those are the search's only
    if the study's seeds ran at no other learning rate.
    """
    if not searches:
        return None
    by_label = {search.arm: search for search in searches}
    columns = 2 if any(len(_mean_scores(arm)) > 1 for arm in itertools.chain(*groups)) else 1
    figure, grid = make_panels(columns * len(groups), columns, 8 / columns, 3.4)
    lines = {}
    for panels, group in zip(grid.reshape(-1, columns), groups, strict=True):
        for arm in group:
            colour, is_chosen_by_seeds = colours[arm.name], len(_mean_scores(arm)) > 1
            if is_chosen_by_seeds:
                lines[arm.name] = _draw(panels[0], _mean_scores(arm), arm.lr, colour)
            if search := by_label.get(arm.design.label):
                scores = {point[0]: point[1] for point in search.points}
                chosen = None if is_chosen_by_seeds else search.lr
                lines[arm.name] = _draw(panels[-1], scores, chosen, colour)
        titles = ["Mean over the study's seeds", "The first search, on a seed of its own"]
        for axes, title in zip(panels, titles[-columns:], strict=True):
            lrs = sorted({lr for line in axes.lines for lr in line.get_xdata()})
            axes.set_xscale("log", base=2)
            axes.set_xticks(lrs, [f"{lr:.3g}" for lr in lrs], rotation=45 * (len(lrs) > 6))
            axes.set(xlabel="peak learning rate", ylabel=f"validation {group[0].metric.label}")
            axes.set_title(f"{shorten(group[0].design.title)}\n{title}".strip())
    figure.supxlabel("Star: the chosen learning rate. Cross at the top: a run diverged.")
    add_legend(figure, lines)
    return figure


@with_style
def plot_values(groups: Sequence[Group], colours: Colours) -> Figure | None:
    """Plot each arm's mean score at each value of --tune. Any other arm is a level line."""
    panels = [
        (group, key)
        for group in groups
        for key in dict.fromkeys(key for arm in group for key in arm.tuned_values or ())
    ]
    if not panels:
        return None
    figure, grid = make_panels(len(panels), 2, 8 / min(2, len(panels)), 3.4)
    lines = {}
    for axes, (group, key) in zip(grid, panels, strict=True):
        by_arm = {arm: _mean_scores(arm, key) for arm in group if key in (arm.tuned_values or ())}
        tried = [each.values[key] for arm in by_arm for each in arm.runs_by_candidate]
        values = [*dict.fromkeys(tried)]
        values = values if None in values else sorted(values)
        for arm in group:
            colour, level = colours[arm.name], arm.score_unless_diverged
            if arm in by_arm:
                scores = {values.index(value): score for value, score in by_arm[arm].items()}
                lines[arm.name] = _draw(axes, scores, values.index(arm.best.values[key]), colour)
            elif level is not None:
                lines[arm.name] = axes.axhline(level, color=colour, linestyle="--")
        axes.set_xticks(range(len(values)), [shorten(format_value(v), 16) for v in values])
        axes.set(xlabel=key, ylabel=f"validation {group[0].metric.label}")
        axes.set_title(f"{shorten(group[0].design.title)}\nMean over the study's seeds".strip())
    figure.supxlabel("Star: the chosen value. Cross at the top: a run diverged.")
    add_legend(figure, lines)
    return figure


def _mean_scores(arm: ArmResults, key: str | None = None) -> _Scores:
    """Return the arm's best mean score at each value of a tuned `key`, or at each learning rate."""
    worst_first = (each for each in reversed(arm.split_by_candidate()) if each.runs)
    return {
        each.best.values[key] if key else each.lr: each.score_unless_diverged
        for each in worst_first
    }


def _draw(axes: Axes, scores: _Scores, chosen: float | None, colour: Any) -> Any:
    """Draw scores against numbers, with a star at the `chosen` one, and return the line."""
    xs = np.array(sorted(scores), float)
    ys = np.array([scores[x] for x in xs], float)
    has_diverged = ~np.isfinite(ys)
    ys[has_diverged] = np.nan
    (line,) = axes.plot(xs, ys, ".-", color=colour)
    if chosen is not None:
        axes.plot(xs[xs == chosen], ys[xs == chosen], "*", color=colour, markersize=12)
    for x in xs[has_diverged]:
        axes.plot(x, 0.97, "x", color=colour, transform=axes.get_xaxis_transform())
    return line
