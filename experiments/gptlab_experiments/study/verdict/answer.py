"""What a study or a comparison answers. A field's name is its JSON key."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

UNITS = {"val_loss": "nats per token", "val_bpb": "bits per byte"}


@dataclass(kw_only=True)
class Comparison:
    """One arm against its control."""

    arm: str
    control: str
    metric: str = "val_loss"
    seeds: int
    delta: float | None = None
    ci: tuple[float, float] | None = None
    verdict: str | None = None
    deltas: list[float] = field(default_factory=list)
    margin: float
    seeds_needed: int | None = None
    differences: dict[str, list[Any]] = field(default_factory=dict)
    sentence: str = ""
    table: int
    vary: dict[str, Any] | None
    caveats: list[str]


@dataclass(frozen=True)
class ArmSummary:
    """One arm's costs, and its means over the runs that did not diverge."""

    name: str
    runs: list[str]
    params: int | None
    active_params: int | None
    flops_per_token: int | None
    kv_bytes_per_token: int | None
    val_loss: float | None
    val_bpb: float | None
    tokens: float | None
    epochs: float | None
    train_seconds: float | None
    tokens_per_second: float | None
    peak_memory_mb: float | None
    runs_at_other_rates: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    title: str
    arms: list[ArmSummary]


@dataclass(frozen=True)
class Answer:
    comparisons: list[Comparison]
    tables: list[Table]
    margin: float


@dataclass(frozen=True)
class Tuning:
    """One arm's rate search. Its `points` are each a rate and a loss."""

    arm: str
    lr: float
    points: Sequence[Sequence[float | None]]
    shared_lr: float | None = None
    """The untuned rate. The next two are the arm against its control with both at it."""
    shared_delta: float | None = None
    shared_ci: tuple[float, float] | None = None


@dataclass(frozen=True)
class StudyAnswer(Answer):
    """study.json."""

    folder: str
    command: str
    tuning: list[Tuning]
    failed_runs: int
    report: str
    protocol: str | None = None
    protocol_changes: list[str] = field(default_factory=list)
    """Where the control departs from the protocol, as key=value."""
    sequential: bool = False
    """Whether each row stopped as soon as it was decided."""
