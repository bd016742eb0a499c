"""The results of `study`, `compare` and `eval`. A field's name is its JSON key.

In those keys, `table` means a group of arms, and `rung` one width of a ladder.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gptlab.support import ABSENT_IF_NONE
from gptlab_experiments.study.arms import format_label
from gptlab_experiments.study.metrics import DEFAULT_METRIC, Metric
from gptlab_experiments.study.plan import MIN_AUTO_SEEDS

COSTS = {"tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}
"""The costs that a multiplier is given in: each one's JSON key, and its word in a sentence."""
_PRECISE_FACTOR = 1.1
"""Once a ratio's confidence interval is within this factor, more seeds are not worth their time."""


@dataclass(frozen=True)
class Ratio:
    """An estimated ratio of costs. A number outside the budgets that were run is None."""

    value: float | None
    ci: tuple[float | None, float | None] | None
    bound: float | None = None
    """If `value` is None, the end of the measured range beyond which the estimate lies."""
    side: Literal["over", "under"] | None = None

    @property
    def is_precise(self) -> bool:
        """Whether the confidence interval is within 10% of the estimate, if there is one."""
        estimate = self.value or self.bound
        if not estimate:
            return True
        distances = [abs(math.log(end / estimate)) for end in self.ci or () if end]
        return max(distances, default=math.inf) <= math.log(_PRECISE_FACTOR)


@dataclass
class Multiplier:
    """How many times as much of each cost the control needs to reach an arm's score."""

    tokens: Ratio
    flops: Ratio
    seconds: Ratio
    sentence: str

    def ratios(self) -> dict[str, Ratio]:
        """Return the ratios of tokens, FLOPs and seconds, by their JSON keys."""
        return {key: getattr(self, key) for key in COSTS}


@dataclass(frozen=True)
class Forecast:
    """The Δ to expect at 100M parameters and more. It has no numbers if it is `not-covered`."""

    delta: float | None
    ci: tuple[float, float] | None
    """The 80% prediction interval."""
    call: Literal["helps", "hurts", "too-small", "not-covered"]
    sentence: str
    record: str = ""
    """A sentence on how often such intervals held for published changes."""


@dataclass(frozen=True)
class Limit:
    """One end of a confidence interval: `mean` ± `t` · `sd` · √(`Interval.variance_factor`)."""

    mean: float
    sd: float
    t: float
    """The critical value, after every correction for comparisons, stopping and tuning."""
    num_lrs: int
    """The number of candidates that were chosen among, which multiplies Bonferroni's count."""
    lr: float | None
    """For a comparison, the arm's learning rate in `mean` and `sd`."""
    control_lr: float | None
    tuned_values: dict[str, Any] | None = field(default=None, metadata=ABSENT_IF_NONE)
    """For a comparison, the arm's values of --tune in `mean` and `sd`."""
    control_tuned_values: dict[str, Any] | None = field(default=None, metadata=ABSENT_IF_NONE)


@dataclass(frozen=True)
class Interval:
    """Everything that a confidence interval is computed from."""

    level: float
    n: int
    """The number of seeds, or under --folds of folds. The degrees of freedom are one fewer."""
    num_intervals: int
    """How many intervals hold together at `level`, by Bonferroni's correction."""
    sequential: bool
    folds: int | None
    variance_factor: float
    """The variance of the mean over that of one difference: 1 / n, and more under --folds."""
    low: Limit
    high: Limit

    @property
    def allows_for_tuning(self) -> bool:
        """Whether it allows for a choice among candidates, so that each limit is apart."""
        return max(self.low.num_lrs, self.high.num_lrs) > 1


@dataclass(kw_only=True)
class Estimate(ABC):
    """A quantity that is estimated over paired seeds, with its confidence interval."""

    vary: dict[str, Any] | None
    metric: str
    seeds: int
    ci: tuple[float, float] | None = None
    interval: Interval | None = None
    sentence: str = ""
    caveats: list[str]

    @property
    @abstractmethod
    def label(self) -> str:
        """The name of the arm or arms that are measured, with their group's settings."""

    @property
    @abstractmethod
    def value(self) -> float | None:
        """The point estimate, or None if the runs give none."""

    @property
    @abstractmethod
    def conclusion(self) -> str | None:
        """The one word that sums the estimate up, such as "better", or None if it is withheld."""

    @property
    def is_undecided(self) -> bool:
        """Whether more seeds are needed to reach a conclusion."""
        return self.ci is not None and self.conclusion in ("inconclusive", "unresolved")


@dataclass(kw_only=True)
class Difference(Estimate):
    """An estimate of a difference in score within one group, which gets a verdict."""

    table: int
    """The index of its group."""
    margin: float
    delta: float | None = None
    deltas: list[float] = field(default_factory=list)
    """The difference at each seed. Under --folds, each fold's mean over its seeds."""
    verdict: str | None = None

    @property
    def value(self) -> float | None:
        return self.delta

    @property
    def conclusion(self) -> str | None:
        return self.verdict


@dataclass(kw_only=True)
class Comparison(Difference):
    """One arm against its control. Its Δ is the arm's score minus the control's."""

    arm: str
    control: str
    lr: float | None = None
    """The arm's peak learning rate, which under --tune-lr is its best."""
    control_lr: float | None = None
    tuned_values: dict[str, Any] | None = field(default=None, metadata=ABSENT_IF_NONE)
    """The arm's best value of each key of --tune that it has."""
    control_tuned_values: dict[str, Any] | None = field(default=None, metadata=ABSENT_IF_NONE)
    seeds_needed: int | None = None
    differences: dict[str, list[Any]] = field(default_factory=dict)
    """Each setting or input that differs, as [the control's value, the arm's]."""
    multiplier: Multiplier | None = field(default=None, metadata=ABSENT_IF_NONE)
    folds: int | None = field(default=None, metadata=ABSENT_IF_NONE)
    items: int | None = field(default=None, metadata=ABSENT_IF_NONE)
    """The number of a downstream task's items that each run was scored on."""
    regimes: dict[str, float] | None = field(default=None, metadata=ABSENT_IF_NONE)
    """The mean Δ in each of the protocol's regimes, by name."""
    forecast: Forecast | None = field(default=None, metadata=ABSENT_IF_NONE)

    @property
    def label(self) -> str:
        return format_label(self.arm, self.vary)

    @property
    def is_undecided(self) -> bool:
        """Whether more seeds are needed for a verdict, or for a precise multiplier."""
        # With more seeds than this, a missing verdict is withheld for good.
        if self.verdict is None and self.seeds < MIN_AUTO_SEEDS:
            return True
        if self.multiplier and not self.multiplier.tokens.is_precise:
            return True
        return super().is_undecided


@dataclass(kw_only=True)
class Interaction(Difference):
    """The Δ of two changes together, minus the sum of their separate Δs."""

    arms: list[str]

    @property
    def label(self) -> str:
        return format_label(" × ".join(self.arms), self.vary)


@dataclass(frozen=True)
class LadderPoint:
    """One arm's Δ at one width of --ladder."""

    width: int
    flops: float | None
    """The FLOPs of training the control."""
    delta: float | None
    ci: tuple[float, float] | None


@dataclass(kw_only=True)
class Trend(Estimate):
    """How one arm's Δ changes over the widths of --ladder."""

    arm: str
    control: str
    slope: float | None = None
    """The change in Δ for each doubling of compute."""
    trend: str = "unresolved"
    flips: bool = False
    """Whether the arm is better at one width and worse at another."""
    rungs: list[LadderPoint]

    @property
    def label(self) -> str:
        return format_label(self.arm, self.vary)

    @property
    def value(self) -> float | None:
        return self.slope

    @property
    def conclusion(self) -> str:
        return self.trend


@dataclass(frozen=True)
class CandidateScore:
    """An arm's mean score at one learning rate and one value of each key of --tune."""

    lr: float
    tuned_values: dict[str, Any]
    score: float | None
    """None if a run diverged."""


@dataclass(frozen=True)
class ArmSummary:
    """One arm's costs, and the means of its runs' summaries, without runs that diverged."""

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
    lr: float | None = None
    """Its peak learning rate, which under --tune-lr is its best."""
    trainable_params: int | None = None
    initial_val_loss: float | None = field(default=None, metadata=ABSENT_IF_NONE)
    source_val_loss: float | None = field(default=None, metadata=ABSENT_IF_NONE)
    runs_at_other_rates: list[str] = field(default_factory=list)
    """The runs at its other learning rates, and at its other values of --tune."""
    tuned_values: dict[str, Any] | None = field(default=None, metadata=ABSENT_IF_NONE)
    candidates: list[CandidateScore] | None = field(default=None, metadata=ABSENT_IF_NONE)
    """Under --tune, everything that it was run at, with the best first."""
    parts: list[str] = field(default_factory=list)
    """The names of the arms whose changes it combines."""
    scores: dict[str, float | None] | None = field(default=None, metadata=ABSENT_IF_NONE)
    """By name, the mean of each of a task's scores."""

    def mean_score(self, metric: Metric) -> float | None:
        """Return the arm's mean value of `metric`, or None if it has none."""
        return (self.scores or vars(self)).get(metric.name)


@dataclass(frozen=True)
class GroupSummary:
    """The summaries of a control and of the arms that are compared with it."""

    title: str
    arms: list[ArmSummary]
    rung: int | None = None
    budgets: list[ArmSummary] = field(default_factory=list)
    """Under --multiplier, the control with fewer tokens and with more."""
    matched: bool = False
    tuned: bool = False
    """Whether --tune-lr chose its arms' learning rates."""
    metric: Metric | None = field(default=None, metadata=ABSENT_IF_NONE)
    """What the group is judged by, unless that is the default metric."""

    @property
    def judged_by(self) -> Metric:
        """The metric that the group's arms are compared on."""
        return self.metric or DEFAULT_METRIC


@dataclass(frozen=True)
class Results:
    """All the comparisons, trends and interactions of some groups of arms."""

    comparisons: list[Comparison]
    tables: list[GroupSummary]
    margin: float
    trends: list[Trend] = field(default_factory=list, kw_only=True)
    interactions: list[Interaction] = field(default_factory=list, kw_only=True)

    @property
    def metrics(self) -> dict[str, Metric]:
        """Every metric that an estimate in these results can name, by that name."""
        return {metric.name: metric for group in self.tables for metric in group.judged_by.reported}


@dataclass(frozen=True)
class Tuning:
    """The outcome of one arm's learning-rate search."""

    arm: str
    lr: float
    points: Sequence[Sequence[float | None]]
    """Each learning rate that was searched, with its score on the search's own seed."""
    shared_lr: float | None = None
    """The untuned learning rate. The next two fields compare the arm and its control at it."""
    shared_delta: float | None = None
    shared_ci: tuple[float, float] | None = None


@dataclass(frozen=True)
class StudyResults(Results):
    """What `run-exp study --json` prints, and study.json holds."""

    folder: str
    command: str
    tuning: list[Tuning]
    failed_runs: int
    report: str
    protocol: str | None = None
    protocol_changes: list[str] = field(default_factory=list)
    """The control's settings that differ from the protocol's, as key=value."""
    sequential: bool = False
    """Whether each comparison stopped as soon as it was decided."""
    varied: list[str] = field(default_factory=list)
    """The keys of --vary."""
    folds: int | None = field(default=None, metadata=ABSENT_IF_NONE)


@dataclass(frozen=True)
class PositionLosses:
    """An arm's loss at each position of the sequence, and its Δ with a 95% confidence band."""

    arm: str
    table: int
    loss: list[float]
    delta: list[float] | None = None
    low: list[float] | None = None
    high: list[float] | None = None


@dataclass(frozen=True)
class EvalResults(Results):
    """What `run-exp eval STUDY --json` prints."""

    folder: str
    positions: list[PositionLosses]
    plot: str | None
    tasks: dict[str, dict[str, Any]] | None = field(default=None, metadata=ABSENT_IF_NONE)
    """Under --tasks, each run's scores, by task and then by the run's folder."""
