"""What arms are judged by: the loss or a task's metric, and reading those from runs."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gptlab import Run
from gptlab.data import MEAN_LOSS, TaskMetric

Direction = Literal["lower", "higher"]
SIGNS: dict[Direction, int] = {"lower": 1, "higher": -1}
"""For each direction, the factor that turns a score into a loss, for which lower is better."""


@dataclass(frozen=True)
class Metric:
    """A number that each run ends with, and by which arms are compared.

    It is plain data, so a study stores it and can be reported without the code that defined it.
    """

    name: str
    """Its name in JSON. It is a key of a run's summary.json, or of its `task_scores`."""
    direction: Direction
    """Whether a lower or a higher score is better."""
    margin: float
    """The default for the largest difference that counts as equivalent, in `unit`."""
    unit: str
    """Such as "nats per token". A metric without a unit has its `label` here."""
    label: str
    """Its short name in tables and plots."""
    val_key: str
    """The key of metrics.jsonl that holds its value on the validation split."""
    train_key: str | None = None
    """The key that holds its value on the training batches, if that is logged."""

    @property
    def sign(self) -> int:
        """+1 if lower is better, and −1 if higher is, so that `sign * score` is a loss."""
        return SIGNS[self.direction]

    @property
    def in_unit(self) -> str:
        """What follows a number in a sentence: the unit, or "in accuracy" if there is none."""
        return f"in {self.label}" if self.unit == self.label else self.unit

    @property
    def across_tokenizers(self) -> "Metric":
        """The metric that replaces this one between arms whose tokenizers differ."""
        return VAL_BPB if self == VAL_LOSS else self

    @property
    def of_weights(self) -> "Metric":
        """The metric that replaces this one when weights are scored with no record of training."""
        return (
            metric_for(TaskMetric("loss", False, self.margin)) if self.name == MEAN_LOSS else self
        )

    @property
    def reported(self) -> list["Metric"]:
        """The metrics that a table shows: this one, and its replacement across tokenizers."""
        return list(dict.fromkeys([self, self.across_tokenizers]))


VAL_LOSS = Metric("val_loss", "lower", 0.02, "nats per token", "loss", "val/loss", "train/loss")
# Its margin is about that of VAL_LOSS, at four bytes to a token.
VAL_BPB = Metric("val_bpb", "lower", 0.007, "bits per byte", "bits/byte", "val/bpb", "train/bpb")
DEFAULT_METRIC = VAL_LOSS


def metric_for(task: TaskMetric | None) -> Metric:
    """Return what runs are judged by: the metric of their --task, or else the validation loss."""
    if task is None:
        return DEFAULT_METRIC
    name, unit = task.name, "nats per answer" if "loss" in task.name.split("_") else task.name
    direction: Direction = "higher" if task.higher_is_better else "lower"
    return Metric(name, direction, task.margin, unit, name, f"val/{name}")


@dataclass(frozen=True)
class ScoredText:
    """The text on which a run's scores were measured."""

    identity: tuple[object, ...]
    """Equal for two runs if they were scored on the same text."""
    tokens: int
    bytes: int | None
    overlap: float | None = None
    """The fraction of it that is a copy of training text, if that is known."""
    init_overlap: float | None = None
    """The fraction of it that --init-from's model or a teacher was trained on, if known."""


class Scorer:
    """Reads the validation scores that runs stored. A subclass supplies scores from elsewhere."""

    def score(self, run: Run, metric: Metric) -> float | None:
        """Return the metric's value for the weights that the run kept, or None if it has none."""
        return (self.other_scores(run) or vars(run.outcome)).get(metric.name)

    def task_scores(self, run: Run) -> Mapping[str, float | str]:
        """Return the scores of the run's --task, if it has one. Some may be "cannot"."""
        return run.outcome.task_scores or {}

    def other_scores(self, run: Run) -> dict[str, float | None]:
        """Return the scores to show beside the one that is judged: those of the run's task."""
        scores = self.task_scores(run)
        return {name: None if isinstance(each, str) else each for name, each in scores.items()}

    def by_item(self, run: Run) -> Sequence[float] | None:
        """Return the run's score on each item, if its score is a mean over a task's items."""
        return None

    def text(self, run: Run) -> ScoredText:
        """Describe the text on which the run's scores were measured."""
        data, limit = run.record.data, run.settings["eval_tokens"]
        identity: tuple[object, ...] = (data.val.fingerprint,)
        if limit and limit < data.val.tokens:
            # The first tokens are the same text only under the same tokenizer.
            identity += (limit, data.tokenizer_fingerprint)
        overlaps = run.record.overlap, run.record.init_overlap
        return ScoredText(identity, data.val.tokens, data.val.bytes, *overlaps)


def validations_decide_score(settings: Mapping[str, Any]) -> bool:
    """Return whether a run's score depends on when it validates: its best, or a mean over them."""
    return settings["keep"] == "best" or bool(settings["task"])


def convert_margin(margin: float, source: Metric, target: Metric, text: ScoredText) -> float:
    """Convert a margin from the unit of the metric `source` to that of `target`, on `text`."""
    if source == target:
        return margin
    assert (source, target) == (VAL_LOSS, VAL_BPB)
    return margin * text.tokens / (math.log(2) * (text.bytes or 0))


@functools.lru_cache(maxsize=64)  # plotting a deep model's probes reads hundreds of keys
def logged_rows(run: Run) -> list[dict[str, Any]]:
    """Return the rows of the run's metrics.jsonl, from a cache."""
    return run.metrics
