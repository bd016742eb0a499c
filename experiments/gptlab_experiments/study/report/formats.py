"""Tables as CSV, Markdown or LaTeX. Each escapes arms' names, so that they stay text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gptlab.support import strip_control_characters
from gptlab_experiments.study.arms import Group
from gptlab_experiments.study.report.notes import comparison_notes, study_notes
from gptlab_experiments.study.report.rows import build_rows
from gptlab_experiments.study.results import Results

Format = Literal["md", "csv", "latex"]
_LATEX_ESCAPES = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    # After a line's end, [ and * would be read as its arguments. The rest form ligatures.
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {"Δ": r"$\Delta$", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "…": r"\ldots{}"}
    | {"·": r"\textperiodcentered{}", "√": r"\textsurd{}"}
)


class PaperTable(NamedTuple):
    """The unescaped text of a table for a paper."""

    header: list[str]
    rows: list[list[str]]
    num_text_columns: int
    """How many left-aligned columns come before the numbers."""
    notes: list[str]


def format_study(format: Format, results: Results, groups: Sequence[Group]) -> str:
    """Return a study's table in `format`. The CSV has every number in full."""
    if format == "csv":
        return format_csv([row.values() for row in itertools.chain(*build_rows(results, groups))])
    return PAPER_FORMATS[format](_paper_table(results, groups))


def format_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Return CSV with a row for each of `records`, and a column for each key that any has."""
    out = io.StringIO()
    # Text is always quoted, or a spreadsheet that splits at semicolons would find a formula in it.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    header = list(dict.fromkeys(itertools.chain(*records)))
    writer.writerow(header)
    writer.writerows([_escape_csv(record.get(name)) for name in header] for record in records)
    return out.getvalue()


def format_markdown(table: PaperTable) -> str:
    """Return a Markdown table, followed by a list of its notes."""
    rule = ["---" if i < table.num_text_columns else "---:" for i in range(len(table.header))]
    rows = [table.header, rule, *table.rows]
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows]
    notes = [f"- {_escape_markdown(note)}" for note in table.notes]
    return "\n".join([*lines, "", *notes, ""])


def format_latex(table: PaperTable) -> str:
    """Return a LaTeX `tabular`, followed by its notes. It needs no package."""
    header, *rows = (
        " & ".join(map(_escape_latex, row)) + r" \\" for row in (table.header, *table.rows)
    )
    # At the usual size and spacing, the last columns would fall off an article's page.
    columns = "@{~~}".join(("l" * table.num_text_columns).ljust(len(table.header), "r"))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    notes = [rf"\par\noindent{{\footnotesize {_escape_latex(note)}\par}}" for note in table.notes]
    return "\n".join([r"\noindent{\footnotesize", *lines, r"\end{tabular}}", *notes, ""])


PAPER_FORMATS = {"md": format_markdown, "latex": format_latex}


def _escape_csv(value: Any) -> Any:
    """Return a cell's value, with an apostrophe before text that a spreadsheet would evaluate."""
    if not isinstance(value, str):
        return value
    text = _to_one_line(value)
    return f"'{text}" if text.startswith(tuple("=+-@＝＋－＠")) else text


def _escape_markdown(text: str) -> str:
    """Return `text` on one line, with a backslash before each character that is markup."""
    # A confidence interval's bracket is left bare, since some renderers take \[ for mathematics.
    return re.sub(r"[\\`*_<>|&~$#]|\[(?![-+−…\d])|(?<=\])[(:]", r"\\\g<0>", _to_one_line(text))


def _escape_latex(text: str) -> str:
    """Return `text` on one line, written so that LaTeX prints every character as it is."""
    return re.sub("-(?=-)", "-{}", _to_one_line(text).translate(_LATEX_ESCAPES))


def _to_one_line(text: str) -> str:
    """Return `text` with runs of whitespace as single spaces, and no control characters."""
    return strip_control_characters(" ".join(text.split()))


def _paper_table(results: Results, groups: Sequence[Group]) -> PaperTable:
    """Return one table of all the groups' arms, without the columns that would be empty."""
    cells = [row.paper_cells() for row in itertools.chain(*build_rows(results, groups))]
    header = [name for name in cells[0] if any(row[name] for row in cells)]
    rows = [[row[name] for name in header] for row in cells]
    return PaperTable(header, rows, header.index("Verdict") + 1, list(_notes(results)))


def _notes(results: Results) -> Iterator[str]:
    """Yield the notes under a paper's table: units, the study's, each row's, and the caveats."""
    metric = results.tables[0].judged_by
    kind = "a mean" if metric.unit == metric.label else f"in {metric.unit}"
    yield (
        f"{metric.label.capitalize()} is {kind}, with its standard deviation (sd) over "
        f"seeds. A difference within {results.margin} of zero counts as equivalent."
    )
    yield from study_notes(results)
    labels_by_caveat: dict[str, list[str]] = {}
    for comparison in results.comparisons:
        yield from comparison_notes(comparison)
        for caveat in comparison.caveats:
            labels_by_caveat.setdefault(caveat, []).append(comparison.label)
    for caveat, labels in labels_by_caveat.items():
        which = "every arm" if len(labels) == len(results.comparisons) else "; ".join(labels)
        yield f"For {which}: {caveat}."
