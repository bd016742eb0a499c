"""A study's results on W&B: one summary run in its group, with the report's tables and charts."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gptlab.config import CORE_OPTIONS, OutputConfig
from gptlab.listeners import choose_mode, log_once
from gptlab.support import fingerprint
from gptlab_experiments.study.arms import Group, format_settings, redact_name
from gptlab_experiments.study.report.notes import estimate_sentence
from gptlab_experiments.study.report.rows import build_rows, forecast_values, interval_values
from gptlab_experiments.study.results import Results, StudyResults
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.verdict.curves import delta_curves
from gptlab_experiments.study.verdict.multiplier import format_ratio


class Chart(NamedTuple):
    """A W&B custom chart: its Vega preset, the columns that it draws, and its fixed labels."""

    spec: str
    fields: dict[str, str]
    strings: dict[str, str]


def _line_chart(x: str, title: str) -> Chart:
    """Return a chart with a line of Δ against the column `x` for each arm."""
    fields = {"step": x, "lineKey": "arm", "lineVal": "delta"}
    return Chart("wandb/lineseries/v0", fields, {"title": title, "xname": x})


CHARTS = {
    "delta": _line_chart("tokens", "Δ from the control over training"),
    "ladder": _line_chart("flops", "Δ against compute"),
    "multiplier": Chart(
        "wandb/bar/v0", {"label": "arm", "value": "value"}, {"title": "What the control needs"}
    ),
}
TABLES = "forecasts", "verdicts", "trends", "interactions"
"""The keys that are logged as plain tables, rather than as charts."""
BOARD = "board"
"""The key of the table of the ideas that `run-exp try` has judged."""
_Table = tuple[list[str], list[list[Any]]]
"""Column names, and rows."""
_NO_CI = None, None
_PROSE_COLUMNS = "caveats", "notes"
_MAX_ROWS = 10_000
"""W&B drops the rows of a run's table after this many."""


def publish(
    results: StudyResults, groups: Sequence[Group], store: StudyStore, output: OutputConfig
) -> None:
    """Log the study's results to W&B, unless it is disabled or already has these verdicts."""
    verdicts = fingerprint(results.comparisons, output.wandb, output.wandb_project)
    if verdicts == store.state.published or choose_mode(output.wandb) == "disabled":
        return
    name = store.state.name
    config: dict[str, Any] = {
        "study": name,
        "study_phase": "summary",
        "margin": results.margin,
        "protocol": results.protocol,
        "curve": f"verdicts ({name[-6:]})",
    }
    tables = _shareable(_build_tables(results, groups), groups, output)
    if log_tables(tables, store.folder, output, "verdicts", config, members="runs/*"):
        store.state.published = verdicts


def publish_on_tasks(
    results: Results, groups: Sequence[Group], study: Path, logs: Path, output: OutputConfig
) -> None:
    """Log the verdicts of `eval --tasks` on the study in `study`, with the logs in `logs`."""
    if choose_mode(output.wandb) != "disabled":
        config = {"study": StudyStore(study).state.name, "study_phase": "summary"}
        tables = _shareable({"task_verdicts": _verdicts_table(results)}, groups, output)
        log_tables(tables, logs, output, "verdicts on tasks", config, members=None)


def _shareable(
    tables: Mapping[str, _Table], groups: Sequence[Group], output: OutputConfig
) -> dict[str, _Table]:
    """Return the tables that have rows, without private values unless --wandb-text allows them."""
    return {
        key: table if output.wandb_text else _redact(table, groups)
        for key, table in tables.items()
        if table[1]
    }


def log_tables(
    tables: Mapping[str, _Table],
    folder: Path,
    output: OutputConfig,
    name: str,
    config: Mapping[str, Any],
    members: str | None,
) -> bool:
    """Log `tables` to the summary run `name`, whose logs are in `folder`. Return False on an error.

    `members` is a glob of the run folders that the upload command should include.
    """
    return log_once(
        lambda: {key: _to_wandb(table, CHARTS.get(key)) for key, table in tables.items()},
        folder,
        members,
        output=output,
        name=name,
        group=config["study"],
        job_type="summary",
        config=config,
    )


def _redact(table: _Table, groups: Sequence[Group]) -> _Table:
    """Return the table with a hash in place of each path and other private value."""
    columns, rows = table
    redact_prose = _prose_redactor(groups)
    redactors = [redact_prose if name in _PROSE_COLUMNS else redact_name for name in columns]
    return columns, [
        [redact(c) if isinstance(c, str) else c for redact, c in zip(redactors, row, strict=True)]
        for row in rows
    ]


def _prose_redactor(groups: Sequence[Group]) -> Callable[[str], str]:
    """Return a function that redacts the arms' names and their runs' paths within sentences."""
    # `redact_name` cannot tell where a name in a sentence ends, so each is looked for whole.
    hidden: dict[str, str] = {}
    for arm in itertools.chain(*groups):
        for name in (arm.name, arm.design.title, format_settings(arm.design.vary_without_ladder)):
            hidden[name] = redact_name(name)
        for key, value in (arm.first_run.settings if arm.runs else {}).items():
            if value and key in CORE_OPTIONS and CORE_OPTIONS[key].is_path:
                paths = [value] if isinstance(value, str) else value
                hidden |= {path: fingerprint(path)[:6] for path in paths}
    pattern = "|".join(map(re.escape, sorted(filter(None, hidden), key=len, reverse=True)))
    return lambda text: re.sub(pattern, lambda match: hidden[match[0]], text)


def _to_wandb(table: _Table, chart: Chart | None) -> Any:
    """Return the table as a W&B table, or as a chart of it."""
    import wandb

    columns, rows = table
    logged = wandb.Table(columns=[*columns], data=rows)
    return wandb.plot_table(chart.spec, logged, chart.fields, chart.strings) if chart else logged


def _build_tables(results: StudyResults, groups: Sequence[Group]) -> dict[str, _Table]:
    """Return every table that a study can log, by its key. Those that do not apply have no rows."""
    # An arm's name always ends its cell, so that `redact_name` can tell where a path in it ends.
    notes = functools.partial(estimate_sentence, results=results)
    deltas = delta_curves(results, groups)
    curves = [
        [curve.comparison.label, curve.key, *point]
        for curve in deltas
        for point in _thin(curve.band.points(), _MAX_ROWS // len(deltas))
    ]
    ladder = [
        [trend.label, point.width, point.flops, point.delta, *(point.ci or _NO_CI)]
        for trend in results.trends
        for point in trend.rungs
    ]
    trends = [
        [each.label, each.slope, *(each.ci or _NO_CI), each.trend, each.flips, notes(each)]
        for each in results.trends
    ]
    multipliers = [
        [
            f"{key} {format_ratio(ratio)}: {comparison.label}",
            ratio.value or ratio.bound,
            *(ratio.ci or _NO_CI),
        ]
        for comparison in results.comparisons
        if comparison.multiplier
        for key, ratio in comparison.multiplier.ratios().items()
    ]
    interactions = [
        [
            results.tables[each.table].title,
            *each.arms,
            each.delta,
            *(each.ci or _NO_CI),
            notes(each),
        ]
        for each in results.interactions
    ]
    forecasts = [
        [
            each.label,
            *forecast_values(each.forecast).values(),
            f"{each.forecast.sentence} {each.forecast.record}".strip(),
        ]
        for each in results.comparisons
        if each.forecast
    ]
    return {
        "forecasts": (["arm", "call", "delta", "low", "high", "notes"], forecasts),
        "verdicts": _verdicts_table(results),
        "delta": (["arm", "metric", "tokens", "delta", "low", "high"], curves),
        "ladder": (["arm", "width", "flops", "delta", "low", "high"], ladder),
        "trends": (["arm", "slope", "low", "high", "trend", "flips", "notes"], trends),
        "multiplier": (["arm", "value", "low", "high"], multipliers),
        "interactions": (["at", "one", "other", "delta", "low", "high", "notes"], interactions),
    }


def _verdicts_table(results: Results) -> _Table:
    """Return the terminal's table, with the CSV's columns for the interval, caveats and notes."""
    records = []
    for row in itertools.chain(*build_rows(results)):
        values = row.values()
        shared = [*_PROSE_COLUMNS, *interval_values(None)]
        cells = {"at": row.group.title} | row.verdict_cells() | row.cost_cells()
        records.append(cells | {name: values[name] for name in shared})
    columns = list(dict.fromkeys(itertools.chain(*records)))
    return columns, [[record.get(name) for name in columns] for record in records]


def _thin(points: Sequence[Any], count: int) -> list[Any]:
    """Return at most `count` evenly spaced points, among them the first and the last."""
    indices = np.linspace(0, len(points) - 1, min(count, len(points)))
    return [points[round(index)] for index in indices]
