"""A model's scores on one downstream task, from the records that the harness keeps of its items."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import numpy as np

LOG_LIKELIHOOD = "log_likelihood"
_ACCURACIES = "acc", "acc_norm"
_Z = 1.96

Sample = Mapping[str, Any]
"""The harness's record of one item: its document, the model's responses, and its metrics."""


@dataclass(frozen=True)
class TaskResult:
    """One model's scores on one task, or on all the items of a group of tasks."""

    metrics: dict[str, float]
    stderrs: dict[str, float | None]
    by_item: dict[str, list[float]]
    """Each item's value, for the metrics that are means of those. The default metric is first."""
    items: int
    chance: float | None
    """The accuracy of guessing, if the task has an accuracy."""

    @property
    def at_chance(self) -> bool | None:
        """Whether no accuracy is above `chance` by more than guessing could give, at 95%."""
        accuracies = [self.metrics[name] for name in _ACCURACIES if name in self.metrics]
        if self.chance is None or not accuracies:
            return None
        noise = _Z * math.sqrt(self.chance * (1 - self.chance) / self.items)
        return max(accuracies) <= self.chance + noise

    def to_json(self) -> dict[str, Any]:
        """Return the result as `eval --tasks --json` gives it."""
        values: dict[str, Any] = {}
        for name, value in self.metrics.items():
            values |= {name: value, f"{name}_stderr": self.stderrs[name]}
        return values | {"items": self.items, "chance": self.chance, "at_chance": self.at_chance}


def task_result(reported: Mapping[str, Any], samples: Sequence[tuple[Any, Sample]]) -> TaskResult:
    """Return the harness's `reported` metrics, with the log-likelihood of the right answer.

    `samples` has each item, once for each of its filters, with the task that it belongs to.
    """
    items = [*{(id(task), each["doc_id"]): (task, each) for task, each in samples}.values()]
    metrics, stderrs, by_item = {}, {}, {}
    answers = [_right_answer(*item) for item in items]
    if known := [answer for answer in answers if answer]:
        by_item[LOG_LIKELIHOOD] = values = [value for value, _ in known]
        metrics[LOG_LIKELIHOOD], stderrs[LOG_LIKELIHOOD] = statistics.fmean(values), _stderr(values)
    for key, value in reported.items():
        metric, _, filter = key.partition(",")
        if not filter or metric.endswith("_stderr") or not isinstance(value, Real):
            continue
        name, stderr = key.removesuffix(",none"), reported.get(f"{metric}_stderr,{filter}")
        metrics[name], stderrs[name] = (
            float(value),
            float(stderr) if isinstance(stderr, Real) else None,
        )
        own = [each.get(metric) for _, each in samples if each["filter"] == filter]
        if all(isinstance(each, Real | np.bool_) for each in own):
            values = [float(cast(float, each)) for each in own]
            if math.isclose(statistics.fmean(values), value, abs_tol=1e-9):
                by_item[name] = values
    has_accuracy = known and metrics.keys() & _ACCURACIES
    chance = statistics.fmean(chance for _, chance in known) if has_accuracy else None
    return TaskResult(metrics, stderrs, by_item, len(items), chance)


def _stderr(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean of `values`, or None if there is only one."""
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None


def _right_answer(task: Any, sample: Sample) -> tuple[float, float] | None:
    """Return the log-likelihood of an item's right answer, and the chance of guessing it.

    Return None if the task generates its answers, or the item has no right one.
    """
    responses = [response for response, *_ in sample["resps"]]
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        return responses[0], 0
    if task.OUTPUT_TYPE == "loglikelihood":
        return responses[0][0], 0
    if task.OUTPUT_TYPE != "multiple_choice":
        return None
    choices = task.doc_to_choice(sample["doc"])
    # Where the choices are prompts for one answer, as in Winogrande, the text is the label.
    label = task.doc_to_text(sample["doc"]) if task.multiple_input else sample["target"]
    labels = label if isinstance(label, list) else [label]
    right = [i for i, choice in enumerate(choices) if i in labels or choice in labels]
    if not right:
        return None
    return float(np.logaddexp.reduce([responses[i][0] for i in right])), len(right) / len(choices)
