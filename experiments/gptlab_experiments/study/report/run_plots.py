"""Plots of what the runs logged: learning curves, probes and expert load.

A function returns None if the study has nothing for its plot to show.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gptlab_experiments.study.arms import ArmResults, Group, split_by_regime
from gptlab_experiments.study.metrics import logged_rows
from gptlab_experiments.study.report.style import (
    Colours,
    add_legend,
    assign_colours,
    lr_suffixes,
    make_panels,
    shorten,
    use_si_prefixes,
    with_style,
)
from gptlab_experiments.study.results import COSTS
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.curves import choose_curve_key, curves_by_seed
from gptlab_experiments.study.verdict.statistics import Array

_X_LABELS = COSTS | {"seconds": "training seconds"}
_MAX_PANELS = 36
_SHOWN_ELSEWHERE = (
    r"(train|val)/(loss|eval_loss|source_loss|perplexity|bpb|lr)|perf/(tokens_per_second|peak_memory_mb)"
    r"|.*/load/layer_\d+/\d+|step|tokens|flops|seconds|epoch"
)
_NAME_AND_PART = r"(probe/\w+|.*?(?=/layer_\d|/\d+$)|.*)/?(.*)"
"""Splits a logged key into a metric's name and the layer or part that it was measured on."""


class _MetricPanel(NamedTuple):
    """One panel of `plot_other_metrics`."""

    group: Group
    name: str
    parts: Mapping[str, str]
    """For each key that the metric is logged under, the layer or part that it was measured on."""
    is_by_part: bool
    """Whether the x axis is the parts, rather than tokens."""


def arm_colours(groups: Sequence[Group]) -> Colours:
    """Return each arm's colour, which is the same in every plot of the study."""
    return assign_colours(arm.name for arm in itertools.chain(*groups))


@with_style
def plot_curves(groups: Sequence[Group]) -> Figure:
    """Plot each arm's score against tokens, FLOPs and seconds, with its range over seeds."""
    groups = split_by_regime(groups)
    figure, grid = make_panels(3 * len(groups), 3, 3.7, 3)
    colours, lines = arm_colours(groups), {}
    for group, panels in zip(groups, grid.reshape(-1, 3), strict=True):
        control = group[0]
        trained = [arm for arm in group if arm.runs and not arm.first_run.has_diverged]
        metric = control.metric
        if not all(fairness.same_tokenizer(trained[0].first_run, a.first_run) for a in trained):
            metric = metric.across_tokenizers
        y_key = choose_curve_key(metric, trained)
        for axes, (x_key, x_label) in zip(panels, _X_LABELS.items(), strict=True):
            for arm in group:
                if curves := curves_by_seed(arm, x_key, y_key):
                    xs, ys = curves
                    colour = colours[arm.name]
                    (lines[arm.name],) = axes.plot(xs, ys.mean(0), ".-", color=colour, lw=1, ms=2)
                    axes.fill_between(xs, ys.min(0), ys.max(0), color=colour, alpha=0.12, lw=0)
            axes.set_xlabel(x_label)
            if x_key != "seconds":
                use_si_prefixes(axes)
        split = "validation" if y_key == metric.val_key else "training"
        panels[0].set_ylabel(
            ", ".join([f"{split} {control.metric.label}", *{metric.unit} - {metric.label}])
        )
        panels[0].set_title(shorten(control.design.title))
    add_legend(figure, lines, lr_suffixes(groups))
    return figure


@with_style
def plot_other_metrics(groups: Sequence[Group]) -> Figure | None:
    """Plot the probes and plugins' metrics over training, and by layer if they have several."""
    panels = []
    for group in split_by_regime(groups):
        for name, parts in _other_metrics(group).items():
            panels.append(_MetricPanel(group, name, parts, is_by_part=False))
            if len(parts) > 1:
                panels.append(_MetricPanel(group, name, parts, is_by_part=True))
    panels = panels[:_MAX_PANELS]
    if not panels:
        return None
    figure, grid = make_panels(len(panels), 3, max(3.7, 7 / len(panels)), 2.7)
    colours = arm_colours(groups)
    lines: dict[str, Any] = {}
    for axes, panel in zip(grid, panels, strict=True):
        lines |= _draw_metric(axes, panel, colours)
    add_legend(figure, lines, lr_suffixes(groups))
    return figure


def _draw_metric(axes: Axes, panel: _MetricPanel, colours: Colours) -> dict[str, Any]:
    """Draw one logged metric for each arm of a group, and return the lines by the arms' names."""
    parts, control = panel.parts, panel.group[0]
    curves_by_arm = {arm: _mean_curves(arm, parts) for arm in panel.group}
    curves_by_arm = {arm: curves for arm, curves in curves_by_arm.items() if curves}
    # Means over different parts would not be comparable.
    common_keys = set(parts).intersection(*curves_by_arm.values()) or parts
    lines = {}
    for arm, curves in curves_by_arm.items():
        style = {"color": colours[arm.name], "lw": 2 if arm is control else 1.1}
        if panel.is_by_part:
            means = [curves[key][1].mean() if key in curves else np.nan for key in parts]
            (lines[arm.name],) = axes.plot(means, "o-", ms=4, **style)
        else:
            tokens = max((xs for xs, _ in curves.values()), key=len)
            resampled = [np.interp(tokens, *curves[key]) for key in curves if key in common_keys]
            (lines[arm.name],) = axes.plot(tokens, np.mean(resampled, 0), ".-", ms=2, **style)
    axes.set_title(shorten(f"{panel.name} {control.design.title}", 44))
    if panel.is_by_part:
        labels = [shorten(part.removeprefix("layer_"), 20) for part in parts.values()]
        rotation = 45 if max(map(len, labels)) > 3 else 0
        axes.set_xticks(range(len(labels)), labels, rotation=rotation)
        axes.set_xlabel("layer or part; the mean over training")
    else:
        axes.set_xlabel("tokens" if len(parts) == 1 else "tokens; the mean over layers or parts")
        use_si_prefixes(axes)
    return lines


def _mean_curves(arm: ArmResults, keys: Iterable[str]) -> dict[str, tuple[Array, Array]]:
    """Return (tokens, mean over seeds) for each of `keys` that the arm logged."""
    means = {}
    for key in keys:
        if curves := curves_by_seed(arm, "tokens", key):
            tokens, by_seed = curves
            means[key] = tokens, by_seed.mean(0)
    return means


def _other_metrics(group: Group) -> dict[str, dict[str, str]]:
    """Return the metrics that no other plot shows, as {name: {logged key: layer or part}}."""
    rows = [row for arm in group if arm.runs for row in logged_rows(arm.first_run)]
    metrics: dict[str, dict[str, str]] = {}
    for key in dict.fromkeys(itertools.chain(*rows)):
        match = re.match(_NAME_AND_PART, key)
        is_shown = re.fullmatch(_SHOWN_ELSEWHERE, key) and key != "val/loss"
        if match and not is_shown and key != group[0].metric.val_key:
            metrics.setdefault(match[1], {})[key] = match[2]
    return metrics


@with_style
def plot_expert_load(groups: Sequence[Group]) -> Figure | None:
    """Plot a heat map of the experts' load by layer, for each arm that logged one."""
    loads = {arm.design.label: _expert_load(arm) for arm in itertools.chain(*groups) if arm.runs}
    loads = {label: load for label, load in loads.items() if load}
    if not loads:
        return None
    figure, grid = make_panels(len(loads), 2, 5, 2.2)
    for axes, (label, load) in zip(grid, loads.items(), strict=True):
        layers, experts = np.max(list(load), axis=0) + 1
        fractions = np.full((layers, experts), np.nan)
        for layer_and_expert, fraction in load.items():
            fractions[layer_and_expert] = fraction
        image = axes.imshow(fractions * experts, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto")
        figure.colorbar(image, label="load; 1 is balanced")
        axes.set(title=shorten(label), xlabel="expert", ylabel="layer")
        axes.grid(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _expert_load(arm: ArmResults) -> dict[tuple[int, int], float]:
    """Return the fraction of tokens by (layer, expert) at the last step of the arm's first run.

    Any variant that logs a vector named `.../load` in its layers has one.
    """
    rows = logged_rows(arm.first_run)
    load = {}
    for key, fraction in (rows[-1] if rows else {}).items():
        if match := re.fullmatch(r".*/load/layer_(\d+)/(\d+)", key):
            load[int(match[1]), int(match[2])] = fraction
    return load
