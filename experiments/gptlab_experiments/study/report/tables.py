"""The answer as rows of text, the same for the terminal, the report and W&B."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gptlab.config import format_value
from gptlab.support import format_bytes, format_count
from gptlab_experiments.study.verdict.answer import Answer, ArmSummary, Comparison, StudyAnswer

HEADER = ("arm", "loss", "bits/byte", "Δ", "95% interval", "verdict", "seeds")
COST_HEADER = ("params", "active", "FLOPs/token", "tokens/s", "memory", "KV/token")


@dataclass(frozen=True)
class TextTable:
    title: str
    rows: list[list[str]]
    """Under HEADER, then COST_HEADER."""
    remarks: list[list[str]]
    """For each arm but the control: its sentence, then what differs, and its caveats.

    Then each interaction's sentence.
    """


def text_tables(answer: Answer) -> Iterator[TextTable]:
    for index, table in enumerate(answer.tables):
        own = [row for row in answer.comparisons if row.table == index]
        rows = [_row(arm, row) for arm, row in zip(table.arms, [None, *own], strict=True)]
        remarks = [[*_remarks(row)] for row in own]
        remarks += [[pair.sentence] for pair in answer.interactions if pair.table == index]
        yield TextTable(table.title, rows, remarks)


def headlines(answer: Answer) -> list[str]:
    """What the rungs say together, with any sign that flips first."""
    return [trend.sentence for trend in sorted(answer.trends, key=lambda trend: not trend.flips)]


def protocol_line(answer: Answer) -> str | None:
    if not (isinstance(answer, StudyAnswer) and answer.protocol):
        return None
    changes = ", ".join(answer.protocol_changes)
    return f"Protocol: {answer.protocol}{f', but with {changes}' if changes else ''}."


def _remarks(row: Comparison) -> Iterator[str]:
    yield row.sentence
    if row.multiplier:
        yield row.multiplier.sentence
    if row.differences:
        shown = (
            f"{key.replace('_', '-')} "
            f"{'' if before is None else format_value(before) + ' → '}{format_value(after)}"
            for key, (before, after) in row.differences.items()
        )
        yield f"Differs in: {', '.join(shown)}."
    if row.caveats:
        yield f"Bear in mind: {'; '.join(row.caveats)}."


def _row(arm: ArmSummary, row: Comparison | None) -> list[str]:
    def cell(value: float | None, write: Callable[[float], str]) -> str:
        return "" if value is None else write(value)

    judged = ["", "", "control", str(len(arm.runs))]
    if row:
        unit = " bpb" if row.metric == "val_bpb" else ""
        judged = [
            cell(row.delta, lambda delta: f"{delta:+.4f}{unit}"),
            "[{:+.4f}, {:+.4f}]".format(*row.ci) if row.ci else "",
            row.verdict or "none",
            str(row.seeds),
        ]
    counts = arm.params, arm.active_params, arm.flops_per_token, arm.tokens_per_second
    return [
        arm.name,
        *(cell(loss, "{:.4f}".format) for loss in (arm.val_loss, arm.val_bpb)),
        *judged,
        *(cell(value, format_count) for value in counts),
        cell(arm.peak_memory_mb, lambda mb: format_bytes(mb * 1e6)),
        cell(arm.kv_bytes_per_token, format_bytes),
    ]
