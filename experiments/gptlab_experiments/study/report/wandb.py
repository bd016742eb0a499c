"""A study's results on W&B: one summary run in its group, with the report's tables and charts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gptlab.config import OutputConfig
from gptlab.listeners import WandbRun, choose_mode
from gptlab.support import fingerprint, note
from gptlab_experiments.study.arms import Group, redact_name
from gptlab_experiments.study.report.tables import text_tables
from gptlab_experiments.study.results import StudyResults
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
TABLES = "verdicts", "trends", "interactions"
"""The keys that are logged as plain tables, rather than as charts."""
_Table = tuple[list[str], list[list[Any]]]
"""Column names, and rows."""
_NO_CI = None, None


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
    try:
        tables = {
            key: _to_wandb(table, CHARTS.get(key), redact=not output.wandb_text)
            for key, table in _build_tables(results, groups).items()
            if table[1]
        }
        summary = WandbRun(
            store.folder,
            output,
            name="verdicts",
            group=name,
            job_type="summary",
            tags=[],
            config=config,
        )
        try:
            summary.run.log(tables)
        finally:
            summary.finish(members="runs/*")
        store.state.published = verdicts
    except Exception as error:  # nothing is lost, since the report has the same tables
        note(f"The verdicts could not be logged to W&B ({type(error).__name__}: {error}).")


def _to_wandb(table: _Table, chart: Chart | None, redact: bool) -> Any:
    """Return the table as a W&B table or chart. With `redact`, paths in names become hashes."""
    import wandb

    columns, rows = table
    if redact:
        rows = [[redact_name(c) if isinstance(c, str) else c for c in row] for row in rows]
    logged = wandb.Table(columns=[*columns], data=rows)
    return wandb.plot_table(chart.spec, logged, chart.fields, chart.strings) if chart else logged


def _build_tables(results: StudyResults, groups: Sequence[Group]) -> dict[str, _Table]:
    """Return every table that a study can log, by its key. Those that do not apply have no rows."""
    # An arm's name always ends its cell, so that `redact_name` can tell where a path in it ends.
    cells = [{"at": table.title} | row for table in text_tables(results) for row in table.cells]
    curves = [
        [curve.comparison.label, curve.key, *point]
        for curve in delta_curves(results, groups)
        for point in curve.band.points()
    ]
    ladder = [
        [trend.label, point.width, point.flops, point.delta, *(point.ci or _NO_CI)]
        for trend in results.trends
        for point in trend.rungs
    ]
    trends = [
        [trend.label, trend.slope, *(trend.ci or _NO_CI), trend.trend, trend.flips]
        for trend in results.trends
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
        [results.tables[each.table].title, *each.arms, each.delta, *(each.ci or _NO_CI)]
        for each in results.interactions
    ]
    return {
        "verdicts": (list(cells[0]), [list(row.values()) for row in cells]),
        "delta": (["arm", "metric", "tokens", "delta", "low", "high"], curves),
        "ladder": (["arm", "width", "flops", "delta", "low", "high"], ladder),
        "trends": (["arm", "slope", "low", "high", "trend", "flips"], trends),
        "multiplier": (["arm", "value", "low", "high"], multipliers),
        "interactions": (["at", "one", "other", "delta", "low", "high"], interactions),
    }
