"""What a study or a comparison answers. A field's name is its JSON key."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gptlab.support import ABSENT_IF_NONE
from gptlab_experiments.study.arms import labelled

COSTS = {"tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}
UNITS = {"val_loss": "nats per token", "val_bpb": "bits per byte"}


@dataclass(frozen=True)
class Ratio:
    """Nothing in it lies outside the budgets that were run: such a number is None."""

    value: float | None
    ci: tuple[float | None, float | None] | None
    bound: float | None = None
    """In the place of `value`, the end of that range past which the estimate lies."""
    side: Literal["over", "under"] | None = None


@dataclass
class Multiplier:
    """How many times as much the control needs to reach an arm's loss."""

    tokens: Ratio
    flops: Ratio
    seconds: Ratio
    sentence: str

    def ratios(self) -> dict[str, Ratio]:
        return {key: getattr(self, key) for key in COSTS}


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
    multiplier: Multiplier | None = field(default=None, metadata=ABSENT_IF_NONE)
    folds: int | None = field(default=None, metadata=ABSENT_IF_NONE)
    """With them, each of the `deltas` is a fold's mean over its seeds."""

    @property
    def label(self) -> str:
        return labelled(self.arm, self.vary)


@dataclass(frozen=True)
class Rung:
    width: int
    flops: float | None
    """Of the control's training."""
    delta: float | None
    ci: tuple[float, float] | None


@dataclass(kw_only=True)
class Trend:
    """How one arm's Δ moves along --ladder."""

    arm: str
    control: str
    vary: dict[str, Any] | None
    metric: str
    seeds: int
    slope: float | None = None
    """For each doubling of compute."""
    ci: tuple[float, float] | None = None
    trend: str = "unresolved"
    flips: bool = False
    """Whether it is better at one rung and worse at another."""
    rungs: list[Rung]
    sentence: str = ""
    caveats: list[str]

    @property
    def label(self) -> str:
        return labelled(self.arm, self.vary)


@dataclass(kw_only=True)
class Interaction:
    """The Δ of two changes together, less the sum of their own."""

    arms: list[str]
    table: int
    vary: dict[str, Any] | None
    metric: str
    margin: float
    seeds: int
    delta: float | None = None
    ci: tuple[float, float] | None = None
    verdict: str | None = None
    deltas: list[float] = field(default_factory=list)
    sentence: str = ""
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
    parts: list[str] = field(default_factory=list)
    """The arms whose changes it combines."""


@dataclass(frozen=True)
class Table:
    title: str
    arms: list[ArmSummary]
    rung: int | None = None
    budgets: list[ArmSummary] = field(default_factory=list)
    """The control with fewer tokens, and with more."""
    matched: bool = False


@dataclass(frozen=True)
class Answer:
    comparisons: list[Comparison]
    tables: list[Table]
    margin: float
    trends: list[Trend] = field(default_factory=list, kw_only=True)
    interactions: list[Interaction] = field(default_factory=list, kw_only=True)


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
    varied: list[str] = field(default_factory=list)
    """The keys of --vary."""
    folds: int | None = field(default=None, metadata=ABSENT_IF_NONE)


@dataclass
class ByPosition:
    """An arm's loss at each place in the window, and its Δ with a 95% band."""

    arm: str
    table: int
    loss: list[float]
    delta: list[float] | None = None
    low: list[float] | None = None
    high: list[float] | None = None


@dataclass(frozen=True)
class Rescored(Answer):
    """What `eval` says of a study."""

    folder: str
    positions: list[ByPosition]
    plot: str
