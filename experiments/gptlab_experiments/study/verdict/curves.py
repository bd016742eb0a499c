"""Curves from what runs logged during training: each arm's own, and its paired Δ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gptlab import Run
from gptlab_experiments.study.arms import ArmResults, Group, control_pairs
from gptlab_experiments.study.metrics import Metric, logged_rows
from gptlab_experiments.study.results import Comparison, Results
from gptlab_experiments.study.verdict.compare import metric_used
from gptlab_experiments.study.verdict.contrast import ConfidenceBand, confidence_band, contrast
from gptlab_experiments.study.verdict.statistics import Array

_MIN_VALIDATIONS = 3


class DeltaCurve(NamedTuple):
    """One comparison's Δ over training."""

    comparison: Comparison
    metric: Metric
    key: str
    """The key of metrics.jsonl that it is made from."""
    band: ConfidenceBand
    """The Δ against the tokens that the control has trained on."""
    control_tokens: int
    arm_tokens: int


def delta_curves(results: Results, groups: Sequence[Group]) -> list[DeltaCurve]:
    """Return the Δ over training of each comparison whose runs logged a curve."""
    curves = [
        _delta_curve(control, arm, comparison)
        for (control, arm), comparison in zip(
            control_pairs(groups), results.comparisons, strict=True
        )
    ]
    return [curve for curve in curves if curve]


def _delta_curve(control: ArmResults, arm: ArmResults, comparison: Comparison) -> DeltaCurve | None:
    """Return the arm's paired Δ over training, or None if it has no Δ or logged no curve.

    Arms with unequal budgets are compared at equal fractions of them.
    """
    if not comparison.deltas:
        return None
    control = control.at_seeds(arm.runs)
    metric = metric_used(comparison, arm)
    key = choose_curve_key(metric, [control, arm])
    if not all(_logged_curve(side.first_run, key).size for side in (control, arm)):
        return None
    tokens = _logged_curve(control.first_run, key)[0]
    control_tokens, arm_tokens = control.first_run.outcome.tokens, arm.first_run.outcome.tokens

    def resample(run: Run) -> Array:
        """Interpolate the run's curve at the fractions of training at which the control logged."""
        seen, values = _logged_curve(run, key)
        fractions = seen / run.outcome.tokens
        return np.asarray(np.interp(tokens / control_tokens, fractions, values, left=np.nan))

    deltas = contrast({arm: 1, control: -1}, resample, comparison.folds)
    is_known = np.isfinite(deltas).all(0)
    band = confidence_band(tokens[is_known], deltas[:, is_known], comparison.folds)
    return DeltaCurve(comparison, metric, key, band, control_tokens, arm_tokens)


def choose_curve_key(metric: Metric, arms: Sequence[ArmResults]) -> str:
    """Return the metric's validation key, or its training key if the arms validated too seldom."""
    counts = [sum(metric.val_key in row for row in logged_rows(arm.first_run)) for arm in arms]
    if metric.train_key and min(counts, default=0) < _MIN_VALIDATIONS:
        return metric.train_key
    return metric.val_key


def _logged_curve(run: Run, key: str) -> Array:
    """Return the tokens seen and the value of `key` at each step that logged it, as (2, step)."""
    rows = [row for row in logged_rows(run) if row.get(key) is not None]
    # A training score is the mean since the row before, so a short last stretch is mostly noise.
    if key.startswith("train/") and len(rows) > 2 and rows[-1]["step"] % run.settings["log_every"]:
        rows.pop()
    return np.array([[row["tokens"] for row in rows], [row[key] for row in rows]], float)


def curves_by_seed(arm: ArmResults, x_key: str, y_key: str) -> tuple[Array, Array] | None:
    """Return the mean of `x_key` as (step), and `y_key` as (seed, step), or None if not logged.

    Only the steps that every seed logged count, and runs that diverged are left out.
    """
    curves = [
        {
            row["step"]: (row[x_key], row[y_key])
            for row in logged_rows(run)
            if row.get(y_key) is not None
        }
        for run in arm.runs.values()
        if not run.has_diverged
    ]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if not steps:
        return None
    points = np.array([[curve[step] for step in steps] for curve in curves])
    return points[..., 0].mean(0), points[..., 1]
