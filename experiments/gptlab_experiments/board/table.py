"""A board as rows: for JSON, the terminal, a paper, a spreadsheet and W&B."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gptlab.config import OutputConfig
from gptlab.listeners import choose_mode
from gptlab.support import fingerprint, format_duration
from gptlab_experiments.board.records import Board, Entry
from gptlab_experiments.board.sources import Idea
from gptlab_experiments.study.arms import redact_name
from gptlab_experiments.study.metrics import DEFAULT_METRIC
from gptlab_experiments.study.report.formats import PAPER_FORMATS, Format, PaperTable, format_csv
from gptlab_experiments.study.report.notes import caveats_sentence
from gptlab_experiments.study.report.rows import forecast_values
from gptlab_experiments.study.report.wandb import BOARD, log_tables
from gptlab_experiments.study.results import Forecast, Interval
from gptlab_experiments.study.verdict.compare import format_interval

_RANK_OF_DECISION = {"keep": 0, "unsure": 1, "discard": 2, "invalid": 3}
NOTE = (
    f"Δ is an idea's loss minus its champion's, in {DEFAULT_METRIC.unit}. Only a confirmation "
    "gives a confidence interval, and all those on a board hold together at 95%. A forecast is the "
    "80% interval for 100M parameters and more."
)


@dataclass(frozen=True)
class Row:
    """One idea's attempt, as `try` and `board` print it. A field's name is its JSON key."""

    number: int | None
    arm: str
    decision: str
    reason: str
    date: str | None = None
    champion: str | None = None
    promoted: bool = False
    metric: str | None = None
    delta: float | None = None
    ci: tuple[float, float] | None = None
    forecast: Forecast | None = None
    caveats: list[str] = field(default_factory=list)
    deltas: list[float] = field(default_factory=list)
    interval: Interval | None = None
    lr: float | None = None
    control_lr: float | None = None
    flops_ratio: float | None = None
    equal_flops_delta: float | None = None
    only_from_flops: bool = False
    runs: list[str] = field(default_factory=list)
    seconds: float = 0
    source: list[str] = field(default_factory=list)

    def cells(self) -> dict[str, str]:
        """Return the row as text, by column name."""
        forecast = self.forecast
        delta = "" if self.delta is None else f"{self.delta:+.3f}"
        if delta and self.metric != DEFAULT_METRIC.name:
            delta += f" {DEFAULT_METRIC.across_tokenizers.label}"
        return {
            "#": str(self.number or ""),
            "idea": self.arm,
            "date": (self.date or "")[:16].replace("T", " "),
            "champion": self.champion or "",
            "decision": self.decision
            + " (by FLOPs)" * self.only_from_flops
            + ", promoted" * self.promoted,
            "Δ": delta,
            "interval": format_interval(self.ci),
            "forecast": f"{forecast.call} {format_interval(forecast.ci)}".strip()
            if forecast
            else "",
            "FLOPs": "" if self.flops_ratio is None else f"{self.flops_ratio:.2f}×",
            "runs": str(len(self.runs)),
            "time": format_duration(self.seconds),
        }

    def values(self) -> dict[str, Any]:
        """Return the row with every number in full, by column name."""
        names = "number", "arm", "date", "champion", "decision", "promoted", "metric", "delta"
        costs = "lr", "control_lr", "flops_ratio", "equal_flops_delta", "only_from_flops", "seconds"
        return {
            **{name: getattr(self, name) for name in names},
            **dict(zip(("low", "high"), self.ci or (None, None), strict=True)),
            **forecast_values(self.forecast),
            **{name: getattr(self, name) for name in costs},
            "runs": len(self.runs),
            "reason": self.reason,
            "caveats": "; ".join(self.caveats),
        }


@dataclass(frozen=True)
class ChampionRow:
    """One of a board's champions. A field's name is its JSON key."""

    number: int
    name: str
    date: str
    file: str
    entries: list[int]
    """The numbers of the entries that were promoted to make it."""
    delta: float
    """The sum of their Δs."""

    def cells(self) -> dict[str, str]:
        """Return the row as text, by column name."""
        return {
            "#": str(self.number),
            "champion": self.name,
            "date": self.date[:16].replace("T", " "),
            "promoted": ", ".join(f"#{number}" for number in self.entries),
            "Δ from the start": f"{self.delta:+.3f}" if self.entries else "",
            "file": self.file,
        }


def entry_row(entry: Entry, board: Board) -> Row:
    """Return the row of one of the board's entries."""
    met = next((each.name for each in board.champions if each.number == entry.champion), None)
    row = Row(
        entry.number,
        entry.arm,
        entry.decision,
        entry.reason,
        entry.date,
        met,
        promoted=any(entry.number in each.entries for each in board.champions),
        caveats=list(entry.checked.caveats) if entry.checked else [],
        flops_ratio=entry.flops_ratio,
        equal_flops_delta=entry.equal_flops_delta,
        only_from_flops=entry.only_from_flops,
        runs=[str(board.folder / run) for run in entry.runs],
        seconds=entry.seconds,
        source=[str(board.folder / file) for file in entry.source],
    )
    names = "metric", "delta", "ci", "forecast", "caveats", "deltas", "interval", "lr", "control_lr"
    found = {name: getattr(entry.comparison, name) for name in names if entry.comparison}
    return dataclasses.replace(row, **found)


def row_for(idea: Idea, entry: Entry | None, board: Board) -> Row:
    """Return the row for an idea as it was typed. A copy of it may have made its entry."""
    if entry is None:
        reason = "Time ran out before it was checked. Run it again, if need be with more --minutes."
        return Row(None, idea.name, "unsure", reason)
    # An experiment that names itself has that name in every copy. Any other goes by its file's.
    stem = Path(entry.source[0]).stem if entry.source else None
    names_itself = idea.file and idea.name == idea.file.stem and entry.arm != stem
    return dataclasses.replace(
        entry_row(entry, board), arm=entry.arm if names_itself else idea.name
    )


def ranked(rows: Sequence[Row]) -> list[Row]:
    """Return the rows with those that were kept first, and within each decision the lowest Δ."""
    return sorted(
        rows,
        key=lambda row: (
            _RANK_OF_DECISION[row.decision],
            math.inf if row.delta is None else row.delta,
        ),
    )


def board_rows(board: Board) -> list[Row]:
    """Return a row for every entry on the board, ranked."""
    return ranked([entry_row(entry, board) for entry in board.entries])


def champion_rows(board: Board) -> list[ChampionRow]:
    """Return a row for each of the board's champions, from the first."""
    return [
        ChampionRow(c.number, c.name, c.date, str(board.folder / c.file), c.entries, c.delta)
        for c in board.champions
    ]


def format_board(format: Format, rows: Sequence[Row], champions: Sequence[ChampionRow]) -> str:
    """Return the table of ideas in one of the report's formats, with the champions as notes."""
    if format == "csv":
        return format_csv([row.values() for row in rows])
    notes = [
        NOTE,
        *(f"Champion {each.number}, from {each.date[:10]}: {each.name}." for each in champions),
    ]
    notes += [f"For {row.number}, {row.arm}: {' '.join(remarks(row))}" for row in rows if row.ci]
    cells = [row.cells() for row in rows]
    header = [name for name in cells[0] if any(each[name] for each in cells)]
    body = [[each[name] for name in header] for each in cells]
    table = PaperTable(header, body, header.index("decision") + 1, notes)
    return PAPER_FORMATS[format](table)


def remarks(row: Row) -> list[str]:
    """Return the sentences that go with a row's decision: its reason, and any caveats."""
    return [row.reason, *([caveats_sentence(row.caveats)] if row.caveats else [])]


def publish(board: Board, output: OutputConfig) -> None:
    """Log the board's table to W&B, unless that is disabled. The ideas' source is never sent."""
    if choose_mode(output.wandb) == "disabled" or not board.entries:
        return
    records = [row.values() for row in board_rows(board)]
    if not output.wandb_text:
        records = [*map(_redact, records)]
    name = f"board-{fingerprint(str(board.folder.resolve()))[:6]}"
    config = {"study": name, "study_phase": "summary", "curve": name}
    table = [*records[0]], [[*record.values()] for record in records]
    log_tables({BOARD: table}, board.folder, output, "board", config, members="try-*/runs/*")


def _redact(record: dict[str, Any]) -> dict[str, Any]:
    """Return a row's values without the paths in its names, or an error that may quote its text."""
    names = {name: redact_name(name) for name in (record["champion"], record["arm"]) if name}
    redacted = dict(record)
    for key in ("arm", "champion", "reason", "caveats"):
        for name in sorted(names, key=len, reverse=True):
            redacted[key] = (redacted[key] or "").replace(name, names[name])
    if record["decision"] == "invalid":  # a mistyped key would hide a path from `redact_name`
        key, equals, value = record["arm"].partition("=")
        redacted |= {"reason": "", "arm": key + (equals and f"={fingerprint(value)[:6]}")}
    return redacted
