"""The table for a paper or a spreadsheet. In each format, a name stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gptlab.support import format_count, strip_control_characters
from gptlab_experiments.study.arms import ArmTables
from gptlab_experiments.study.report.rows import Row, arm_rows
from gptlab_experiments.study.report.tables import headlines, protocol_line
from gptlab_experiments.study.verdict.answer import Answer, Comparison
from gptlab_experiments.study.verdict.multiplier import in_words

_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    # After a line's end, [ and * would be read as its arguments. The rest form ligatures.
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {"Δ": r"$\Delta$", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "…": r"\ldots{}"}
)


class _Paper(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    names: int
    """How many columns of words come before the numbers."""
    notes: list[str]


def as_csv(answer: Answer, tables: ArmTables) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = _one_line(value)
        return f"'{text}" if text.startswith(tuple("=+-@＝＋－＠")) else text

    rows, out = [*arm_rows(answer, tables)], io.StringIO()
    # Text is always quoted, or a spreadsheet that splits at semicolons would find a formula in it.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([rows[0], *(map(cell, row.values()) for row in rows)])
    return out.getvalue()


def as_markdown(answer: Answer, tables: ArmTables) -> str:
    def text(cell: str) -> str:
        # An interval's bracket is left bare, since some renderers take \[ for mathematics.
        return re.sub(r"[\\`*_<>|&~$#]|\[(?![-+−…\d])|(?<=\])[(:]", r"\\\g<0>", _one_line(cell))

    paper = _paper(answer, tables)
    rule = ["---" if index < paper.names else "---:" for index in range(len(paper.header))]
    lines = [f"| {' | '.join(map(text, row))} |" for row in (paper.header, rule, *paper.rows)]
    return "\n".join([*lines, "", *(f"- {text(note)}" for note in paper.notes), ""])


def as_latex(answer: Answer, tables: ArmTables) -> str:
    """It needs no package."""

    def text(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", _one_line(cell).translate(_LATEX))

    paper = _paper(answer, tables)
    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (paper.header, *paper.rows))
    columns = ("l" * paper.names).ljust(len(paper.header), "r")
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    notes = [rf"\par\noindent{{\footnotesize {text(note)}\par}}" for note in paper.notes]
    return "\n".join([*table, r"\end{tabular}", *notes, ""])


FORMATS: dict[str, Callable[[Answer, ArmTables], str]] = {
    "md": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
}


def _one_line(text: str) -> str:
    return strip_control_characters(" ".join(text.split()))


def _paper(answer: Answer, tables: ArmTables) -> _Paper:
    comparisons = iter(answer.comparisons)
    rows = [
        _cells(row, None if row["verdict"] == "control" else next(comparisons))
        for row in arm_rows(answer, tables)
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    cells = [[row[name] for name in header] for row in rows]
    return _Paper(header, cells, header.index("Verdict") + 1, [*_notes(answer)])


def _cells(row: Row, judged: Comparison | None) -> dict[str, str]:
    def signed(value: float) -> str:
        return f"{value:+.4f}".replace("-", "−")

    def with_deviation(key: str, write: Callable[[float], str]) -> str:
        spread = "" if row[f"{key}_sd"] is None else f" ± {row[f'{key}_sd']:.4f}"
        return "" if row[key] is None else write(row[key]) + spread

    unit = " bpb" if row["metric"] == "val_bpb" and row["delta"] is not None else ""
    worth = judged and judged.multiplier
    return {
        "At": row["at"],
        "Arm": row["arm"],
        "Verdict": row["verdict"] or "none",
        "Loss ± sd": with_deviation("val_loss", "{:.4f}".format),
        "Δ ± sd": with_deviation("delta", signed) + unit,
        "95% interval": f"[{', '.join(map(signed, judged.ci))}]" if judged and judged.ci else "",
        "Seeds": str(row["seeds"]),
        "Params": format_count(row["params"]) if row["params"] else "",
        "Token multiplier": in_words(worth.tokens) if worth else "",
    }


def _notes(answer: Answer) -> Iterator[str]:
    yield from headlines(answer)
    for pair in answer.interactions:
        at = answer.tables[pair.table].title
        yield f"At {at}, {pair.sentence}" if at else pair.sentence
    yield (
        "Loss is in nats per token, and sd is the standard deviation over seeds. The intervals "
        f"hold together. Within {answer.margin} of zero counts as equivalent."
    )
    yield from filter(None, [protocol_line(answer)])
    arms: dict[str, Sequence[str]] = {}
    for row in answer.comparisons:
        if row.verdict in (None, "diverged"):
            yield row.sentence
        for caveat in row.caveats:
            arms[caveat] = [*arms.get(caveat, ()), row.label]
    for caveat, names in arms.items():
        which = "every arm" if len(names) == len(answer.comparisons) else "; ".join(names)
        yield f"For {which}: {caveat}."
