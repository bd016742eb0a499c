"""Results as tables of text with remarks, the same for the terminal, the HTML page and W&B."""

from collections.abc import Iterator
from dataclasses import dataclass

from gptlab.config import format_value
from gptlab_experiments.study.report.notes import (
    caveats_sentence,
    estimate_sentence,
    interval_sentence,
    regimes_sentence,
)
from gptlab_experiments.study.report.rows import ArmRow, build_rows
from gptlab_experiments.study.results import Comparison, Results
from gptlab_experiments.study.verdict.compare import format_interval

FORECAST_TITLE = "Forecast for 100M parameters and more"


@dataclass(frozen=True)
class TextTable:
    """The table of one group of arms."""

    title: str
    rows: list[ArmRow]
    remarks: list[list[str]]
    """The lines about each comparison, with its verdict first, and then about each interaction."""

    @property
    def cells(self) -> list[dict[str, str]]:
        """Each row's verdict and costs as text, by column name."""
        return [row.verdict_cells() | row.cost_cells() for row in self.rows]


def text_tables(results: Results) -> Iterator[TextTable]:
    """Yield the table of each group of arms."""
    for index, rows in enumerate(build_rows(results)):
        remarks = [list(_remarks(row.comparison)) for row in rows if row.comparison]
        interactions = [each for each in results.interactions if each.table == index]
        remarks += [[estimate_sentence(each, results)] for each in interactions]
        yield TextTable(results.tables[index].title, rows, remarks)


def forecast_cells(results: Results) -> list[dict[str, str]]:
    """Return the table of forecasts as text by column name. It has no rows if none has numbers."""
    forecasts = [(each.label, each.forecast) for each in results.comparisons if each.forecast]
    if not any(forecast.ci for _, forecast in forecasts):
        return []
    return [
        {
            "arm": label,
            "expected Δ": "" if forecast.delta is None else f"{forecast.delta:+.3f}",
            "80% interval": format_interval(forecast.ci),
            "call": forecast.call,
        }
        for label, forecast in forecasts
    ]


def _remarks(comparison: Comparison) -> Iterator[str]:
    """Yield the lines under a table: the verdict, its interval, what differs and the caveats."""
    yield comparison.sentence
    if comparison.forecast:
        yield from filter(None, [comparison.forecast.sentence, comparison.forecast.record])
    if comparison.regimes:
        yield regimes_sentence(comparison.regimes)
    if comparison.interval:
        yield interval_sentence(comparison.interval)
    if comparison.multiplier:
        yield comparison.multiplier.sentence
    if comparison.differences:
        changes = [_format_change(key, *pair) for key, pair in comparison.differences.items()]
        yield f"Differs in: {', '.join(changes)}."
    if comparison.caveats:
        yield caveats_sentence(comparison.caveats)


def _format_change(key: str, before: object, after: object) -> str:
    """Return "KEY BEFORE → AFTER", or "KEY AFTER" if the control has no such setting."""
    name = key if " " in key else key.replace("_", "-")  # a flag, or words with a file's name
    if before is None:
        return f"{name} {format_value(after)}"
    return f"{name} {format_value(before)} → {format_value(after)}"
