"""One row for each arm, from which every table is made: terminal, HTML, paper, CSV and W&B."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gptlab.support import format_bytes, format_count
from gptlab_experiments.study.arms import ArmResults, Group, format_settings, format_values
from gptlab_experiments.study.report.notes import comparison_notes, format_sd, format_t, study_notes
from gptlab_experiments.study.results import (
    COSTS,
    ArmSummary,
    Comparison,
    Estimate,
    Forecast,
    GroupSummary,
    Interval,
    Limit,
    Results,
)
from gptlab_experiments.study.verdict.curves import delta_curves
from gptlab_experiments.study.verdict.multiplier import format_ratio

Record = dict[str, Any]
"""One row of a data frame, by column name."""
CI_COLUMN = "95% confidence interval"
_SIZE_KEYS = "params", "active_params", "flops_per_token", "tokens", "train_seconds"
_STARTS = {"at step 0": "initial_val_loss", "source": "source_val_loss"}


@dataclass(frozen=True)
class ArmRow:
    """One arm's row in a table of results. Each method returns it by column name."""

    group: GroupSummary
    arm: ArmSummary
    comparison: Comparison | None
    """None for the control."""
    score_stds: Mapping[str, float | None]
    """By metric name, the standard deviation of the arm's scores over seeds, if that is known."""
    notes: Sequence[str]
    """Its comparison's notes. The study's first control has those on the whole study."""
    has_forecasts: bool
    """Whether any row of the study has a forecast, so that every row needs its columns."""

    @property
    def seeds(self) -> int:
        """The seeds that the arm shares with its control, or all of the control's own."""
        return self.comparison.seeds if self.comparison else len(self.arm.runs)

    @property
    def lr(self) -> float | None:
        """The peak learning rate of the runs that the row's numbers come from."""
        return self.comparison.lr if self.comparison else self.arm.lr

    @property
    def tuned_values(self) -> str:
        """The values of --tune that the row's numbers come from, as text."""
        return format_values((self.comparison or self.arm).tuned_values)

    @property
    def verdict(self) -> str | None:
        """The arm's verdict, or "control" for the control, or None if it is withheld."""
        return self.comparison.verdict if self.comparison else "control"

    def values(self) -> Record:
        """Return the row's unrounded values, with nothing nested, for CSV and pandas."""
        comparison = self.comparison
        values: Record = {"at": self.group.title, "arm": self.arm.name, "seeds": self.seeds}
        for metric in self.group.judged_by.reported:
            values[metric.name] = self.arm.mean_score(metric)
            values[f"{metric.name}_sd"] = self.score_stds.get(metric.name)
        values |= {name: (self.arm.scores or {}).get(name) for name in self._task_scores()}
        values["metric"] = comparison.metric if comparison else None
        values["delta"] = comparison.delta if comparison else None
        values["delta_sd"] = _std(comparison.deltas) if comparison else None
        values |= _limits("ci", comparison.ci if comparison else None)
        values["verdict"] = self.verdict
        if self.group.budgets:
            values |= self._multiplier_values()
        values |= {key: getattr(self.arm, key) for key in _SIZE_KEYS}
        values["caveats"] = "; ".join(comparison.caveats) if comparison else ""
        values |= {"lr": self.lr, "tuned": self.group.tuned}
        if self._has_tuned_values():
            values["tuned_values"] = self.tuned_values
        values |= interval_values(comparison.interval if comparison else None)
        if self.has_forecasts:
            values |= forecast_values(comparison.forecast if comparison else None)
        return values | {"notes": " ".join(self.notes)}

    def verdict_cells(self) -> dict[str, str]:
        """Return the arm's name, scores and verdict as text, for the terminal, HTML and W&B."""
        values = self.values()
        cells = {"arm": self.arm.name}
        for metric in self.group.judged_by.reported:
            cells[metric.label] = _cell(values[metric.name], "{:.4f}".format)
        for name in self._task_scores():
            is_lacking = values[name] is None and self.arm.val_loss is not None
            label = self.group.judged_by.label if name == self.group.judged_by.name else name
            cells[label] = "cannot" if is_lacking else _cell(values[name], "{:.4f}".format)
        for name, key in _STARTS.items():
            if any(getattr(arm, key) is not None for arm in self.group.arms):
                cells[name] = _cell(getattr(self.arm, key), "{:.4f}".format)
        if self._shows_lr():
            cells["tuned lr" if self.group.tuned else "lr"] = _cell(self.lr, "{:g}".format)
        if self._has_tuned_values():
            cells["best value"] = self.tuned_values
        return cells | {
            "Δ": _cell(values["delta"], "{:+.4f}".format) + self._delta_unit(),
            CI_COLUMN: self._ci_cell("{:+.4f}".format),
            "verdict": self.verdict or "none",
            "seeds": str(self.seeds),
        }

    def cost_cells(self) -> dict[str, str]:
        """Return the arm's size, speed and memory as text, for the terminal, HTML and W&B."""
        arm = self.arm
        return {
            "params": _cell(arm.params, format_count),
            "active": _cell(arm.active_params, format_count),
            "FLOPs/token": _cell(arm.flops_per_token, format_count),
            "tokens/s": _cell(arm.tokens_per_second, format_count),
            "memory": _cell(arm.peak_memory_mb, lambda mb: format_bytes(mb * 1e6)),
            "KV/token": _cell(arm.kv_bytes_per_token, format_bytes),
        }

    def paper_cells(self) -> dict[str, str]:
        """Return the row as text with standard deviations, for Markdown and LaTeX."""
        values, metric = self.values(), self.group.judged_by

        def with_std(
            key: str, format_mean: Callable[[float], str], format_std: Callable[[float], str]
        ) -> str:
            """Return the value of `key` as "MEAN ± SD", leaving out whatever is unknown."""
            std = _cell(values[f"{key}_sd"], lambda std: f" ± {format_std(std)}")
            return _cell(values[key], lambda mean: format_mean(mean) + std)

        score = with_std(metric.name, "{:.4f}".format, "{:.4f}".format)
        interval = self.comparison.interval if self.comparison else None
        lr = _cell(self.lr, "{:g}".format) if self._shows_lr() else ""
        multiplier = self.comparison.multiplier if self.comparison else None
        return {
            "At": self.group.title,
            "Arm": self.arm.name,
            "Verdict": self.verdict or "none",
            f"{metric.label.capitalize()} ± sd": score,
            "Δ ± sd": with_std("delta", _format_signed, format_sd) + self._delta_unit(),
            CI_COLUMN: self._ci_cell(_format_signed),
            "Seeds": str(self.seeds),
            "Folds": str(interval.n) if interval and interval.folds else "",
            # A tuned interval has one for each limit, in its note.
            "t": format_t(interval.low.t) if interval and not interval.allows_for_tuning else "",
            "Tuned lr" if self.group.tuned else "lr": lr,
            "Best value": self.tuned_values,
            "Params": _cell(self.arm.params, format_count),
            "Token multiplier": format_ratio(multiplier.tokens) if multiplier else "",
        }

    def _task_scores(self) -> list[str]:
        """Return the names of all the scores of the group's task, if it has one."""
        return [*dict.fromkeys(name for arm in self.group.arms for name in arm.scores or ())]

    def _shows_lr(self) -> bool:
        """Return whether the learning rates of the row's group were tuned, or differ."""
        return self.group.tuned or len({arm.lr for arm in self.group.arms if arm.lr}) > 1

    def _has_tuned_values(self) -> bool:
        """Return whether --tune chose a value for any arm of the row's group."""
        return any(arm.tuned_values for arm in self.group.arms)

    def _multiplier_values(self) -> Record:
        """Return the columns of --multiplier, which are all None if the arm has no multiplier."""
        multiplier = self.comparison.multiplier if self.comparison else None
        values: Record = {}
        for key in COSTS:
            name = f"multiplier_{key}"
            ratio = multiplier.ratios()[key] if multiplier else None
            values[name] = ratio.value if ratio else None
            values |= _limits(name, ratio.ci if ratio else None)
            values[f"{name}_bound"] = format_ratio(ratio) if ratio and ratio.side else None
        return values

    def _ci_cell(self, format_number: Callable[[float], str]) -> str:
        """Return the confidence interval on Δ as "[LOW, HIGH]", or "" if there is none."""
        if not (self.comparison and self.comparison.ci):
            return ""
        low, high = self.comparison.ci
        return f"[{format_number(low)}, {format_number(high)}]"

    def _delta_unit(self) -> str:
        """Return a suffix that names Δ's metric, or "" if that is the group's own metric."""
        metric, comparison = self.group.judged_by, self.comparison
        if comparison and comparison.delta is not None and comparison.metric != metric.name:
            return f" {metric.across_tokenizers.label}"
        return ""


def build_rows(results: Results, groups: Sequence[Group] = ()) -> list[list[ArmRow]]:
    """Return the rows of each group, with the control's first.

    Without `groups`, which hold the runs, the scores have no standard deviations.
    """
    rows, has_forecasts = [], any(each.forecast for each in results.comparisons)
    for index, summary in enumerate(results.tables):
        comparisons = [None, *(each for each in results.comparisons if each.table == index)]
        stds = [_score_stds(arm) for arm in groups[index]] if groups else [{}] * len(comparisons)
        notes = [[*comparison_notes(each)] if each else [] for each in comparisons]
        notes[0] = [] if index else [*study_notes(results)]
        columns = zip(summary.arms, comparisons, stds, notes, strict=True)
        rows.append([ArmRow(summary, *column, has_forecasts) for column in columns])
    return rows


def study_records(results: Results, groups: Sequence[Group]) -> dict[str, list[Record]]:
    """Return what `load_study` returns: lists of records, each of which makes a data frame."""
    rows = itertools.chain(*build_rows(results, groups))
    return {
        "comparisons": [
            row.values() | _to_record(row.comparison) for row in rows if row.comparison
        ],
        "curves": [
            {"arm": arm.name, "at": arm.design.title, "seed": seed} | logged
            for arm in itertools.chain(*groups)
            for seed, run in arm.runs.items()
            for logged in run.metrics
        ],
        "delta_curves": [
            {
                "arm": curve.comparison.arm,
                "at": format_settings(curve.comparison.vary),
                "metric": curve.key,
                "tokens": tokens,
                "delta": delta,
                "low": low,
                "high": high,
            }
            for curve in delta_curves(results, groups)
            for tokens, delta, low, high in curve.band.points()
        ],
        "trends": [_to_record(trend) for trend in results.trends],
        "interactions": [_to_record(interaction) for interaction in results.interactions],
    }


def forecast_values(forecast: Forecast | None) -> Record:
    """Return a forecast as the columns forecast_call, forecast_delta, forecast_low and so on."""
    values = {f"forecast_{key}": getattr(forecast, key, None) for key in ("call", "delta")}
    return values | _limits("forecast", forecast.ci if forecast else None)


def interval_values(interval: Interval | None) -> Record:
    """Return what a confidence interval is computed from, as columns such as ci_n and ci_low_t."""
    values: Record = {}
    for name in (field.name for field in dataclasses.fields(Interval)):
        value = getattr(interval, name, None)
        if name in ("low", "high"):
            parts = (field.name for field in dataclasses.fields(Limit))
            values |= {f"ci_{name}_{part}": getattr(value, part, None) for part in parts}
        else:
            values[f"ci_{name}"] = value
    return {k: format_values(v) if isinstance(v, dict) else v for k, v in values.items()}


def _to_record(estimate: Estimate) -> Record:
    """Return the estimate's fields, with its confidence interval also in flat columns."""
    columns = _limits("ci", estimate.ci) | interval_values(estimate.interval)
    return dataclasses.asdict(estimate) | columns


def _limits(name: str, ci: tuple[float | None, float | None] | None) -> Record:
    """Return a confidence interval as the two columns NAME_low and NAME_high."""
    low, high = ci or (None, None)
    return {f"{name}_low": low, f"{name}_high": high}


def _score_stds(arm: ArmResults) -> dict[str, float | None]:
    """Return, by metric name, the standard deviation of the arm's scores over seeds."""
    return {metric.name: _std(arm.scores(metric)) for metric in arm.metric.reported}


def _std(values: Sequence[Any]) -> float | None:
    """Return the sample standard deviation, or None for under two values or a missing one."""
    return statistics.stdev(values) if len(values) > 1 and None not in values else None


def _cell(value: float | None, format_number: Callable[[float], str]) -> str:
    """Return `value` as the text of a table's cell, which is empty for None."""
    return "" if value is None else format_number(value)


def _format_signed(value: float) -> str:
    """Return `value` with four decimals and a plus sign or a typographic minus sign."""
    return f"{value:+.4f}".replace("-", "−")
