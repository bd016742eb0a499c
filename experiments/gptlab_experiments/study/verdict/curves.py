"""What runs logged on the way: each arm's curves, and its paired Δ over training."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gptlab import Run
from gptlab_experiments.study.arms import Arm, ArmTables, paired
from gptlab_experiments.study.verdict.answer import Answer, Comparison
from gptlab_experiments.study.verdict.contrast import Band, band, contrast
from gptlab_experiments.study.verdict.statistics import Array

_FEWEST_VALIDATIONS = 3


class DeltaCurve(NamedTuple):
    row: Comparison
    metric: str
    band: Band
    """Against the control's tokens."""
    ends: tuple[int, int]
    """All of those, and all of the arm's."""


def delta_curves(answer: Answer, tables: ArmTables) -> list[DeltaCurve]:
    pairs = paired(tables)
    found = (_delta_curve(*pair, row) for pair, row in zip(pairs, answer.comparisons, strict=True))
    return [*filter(None, found)]


def _delta_curve(control: Arm, arm: Arm, row: Comparison) -> DeltaCurve | None:
    """Arms with unequal budgets are compared at equal shares of them."""
    if not row.deltas:
        return None
    control = control.only(arm.runs)
    metric = f"{split_for([control, arm])}/{row.metric.removeprefix('val_')}"
    tokens, end = _logged(control.example, metric)[0], control.example.outcome.tokens

    def curve(run: Run) -> Array:
        seen, values = _logged(run, metric)
        return np.asarray(np.interp(tokens / end, seen / run.outcome.tokens, values, left=np.nan))

    if not all(_logged(side.example, metric).size for side in (control, arm)):
        return None
    deltas = contrast({arm: 1, control: -1}, curve, row.folds)
    known = np.isfinite(deltas).all(0)
    return DeltaCurve(
        row,
        metric,
        band(tokens[known], deltas[:, known], row.folds),
        (end, arm.example.outcome.tokens),
    )


def split_for(arms: list[Arm]) -> str:
    """A run that validates only at its end has no validation curve."""
    counts = (sum("val/loss" in row for row in metrics_of(arm.example)) for arm in arms)
    return "val" if min(counts, default=0) >= _FEWEST_VALIDATIONS else "train"


def _logged(run: Run, metric: str) -> Array:
    """(tokens or value, row)."""
    rows = [row for row in metrics_of(run) if row.get(metric) is not None]
    # A training loss is the mean since the row before, so a short last one is mostly noise.
    if (
        metric.startswith("train/")
        and len(rows) > 2
        and rows[-1]["step"] % run.settings["log_every"]
    ):
        rows.pop()
    return np.array([[row[key] for row in rows] for key in ("tokens", metric)], float)


@functools.lru_cache(maxsize=64)  # a deep model's probes ask for hundreds of keys
def metrics_of(run: Run) -> list[dict[str, Any]]:
    return run.metrics


def by_seed(arm: Arm, x: str, y: str) -> tuple[Array, Array] | None:
    """The mean of x, and y for each seed, at the steps that every seed logged."""
    runs = [
        {row["step"]: (row[x], row[y]) for row in metrics_of(run) if row.get(y) is not None}
        for seed, run in arm.runs.items()
        if seed not in arm.diverged
    ]
    steps = sorted(set.intersection(*map(set, runs))) if runs else []
    if not steps:
        return None
    points = np.array([[run[step] for step in steps] for run in runs])
    return points[..., 0].mean(0), points[..., 1]
