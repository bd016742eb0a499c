"""Results as tables of text with remarks, the same for the terminal, the HTML page and W&B."""

from collections.abc import Iterator
from dataclasses import dataclass

from gptlab.config import format_value
from gptlab_experiments.study.report.rows import ArmRow, build_rows
from gptlab_experiments.study.results import Comparison, Results, StudyResults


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
        remarks += [[each.sentence] for each in results.interactions if each.table == index]
        yield TextTable(results.tables[index].title, rows, remarks)


def trend_sentences(results: Results) -> list[str]:
    """Return the sentence of each trend, starting with those whose Δ changes sign."""
    return [trend.sentence for trend in sorted(results.trends, key=lambda trend: not trend.flips)]


def protocol_sentence(results: Results) -> str | None:
    """Return a sentence that names the study's protocol and any changes to it, if it has one."""
    if not (isinstance(results, StudyResults) and results.protocol):
        return None
    if not results.protocol_changes:
        return f"Protocol: {results.protocol}."
    return f"Protocol: {results.protocol}, but with {', '.join(results.protocol_changes)}."


def _remarks(comparison: Comparison) -> Iterator[str]:
    """Yield the lines under a table: the verdict, the multiplier, what differs, and the caveats."""
    yield comparison.sentence
    if comparison.multiplier:
        yield comparison.multiplier.sentence
    if comparison.differences:
        changes = [_format_change(key, *pair) for key, pair in comparison.differences.items()]
        yield f"Differs in: {', '.join(changes)}."
    if comparison.caveats:
        yield f"Caveats: {'; '.join(comparison.caveats)}."


def _format_change(key: str, before: object, after: object) -> str:
    """Return "KEY BEFORE → AFTER", or "KEY AFTER" if the control has no such setting."""
    name = key if " " in key else key.replace("_", "-")  # a flag, or words with a file's name
    if before is None:
        return f"{name} {format_value(after)}"
    return f"{name} {format_value(before)} → {format_value(after)}"
