"""The answer as rows of text, the same for the terminal, the report and W&B."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gptlab.support.console import count, size
from gptlab_experiments.study import fairness

HEADER = ("arm", "loss", "bits/byte", "Δ", "95% interval", "verdict", "seeds")
COST_HEADER = ("params", "active", "FLOPs/token", "tokens/s", "memory", "KV/token")


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]
    """Under HEADER, then COST_HEADER."""
    remarks: list[dict[str, Any]]
    """For each arm but the control: its sentence, what differs, and its caveats."""


def tables(answer: Mapping[str, Any]) -> list[Table]:
    made = []
    for index, table in enumerate(answer["tables"]):
        own = [row for row in answer["comparisons"] if row["table"] == index]
        rows = [_row(arm, row) for arm, row in zip(table["arms"], [None, *own], strict=True)]
        remarks = [
            {
                "sentence": row["sentence"],
                "differs": fairness.describe(row["differences"]) if row["differences"] else "",
                "caveats": row["caveats"],
            }
            for row in own
        ]
        made.append(Table(table["title"], rows, remarks))
    return made


def _row(arm: Mapping[str, Any], row: Mapping[str, Any] | None) -> list[str]:
    def cell(key: str, write: Callable[[Any], str]) -> str:
        return "" if arm[key] is None else write(arm[key])

    judged = ["", "", "control", str(len(arm["runs"]))]
    if row:
        unit = " bpb" if row["metric"] == "val_bpb" else ""
        judged = [
            "" if row["delta"] is None else f"{row['delta']:+.4f}{unit}",
            "[{:+.4f}, {:+.4f}]".format(*row["ci"]) if row["ci"] else "",
            row["verdict"] or "none",
            str(row["seeds"]),
        ]
    return [
        arm["name"],
        cell("val_loss", "{:.4f}".format),
        cell("val_bpb", "{:.4f}".format),
        *judged,
        *(cell(key, count) for key in ("params", "active_params", "flops_per_token")),
        cell("tokens_per_second", count),
        cell("peak_memory_mb", lambda mb: size(mb * 1e6)),
        cell("kv_bytes_per_token", size),
    ]
