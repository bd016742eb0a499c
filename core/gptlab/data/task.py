"""The `--task` slot: a synthetic task, whose sequences are generated in place of reading text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

MEAN_LOSS = "mean_loss"
Sequences = tuple[Tensor, Tensor, Tensor]
"""Inputs, targets, and a mask that is true for the targets that count. Each is (sequence, time)."""


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """What a task's builder receives."""

    context: int
    vocab_size: int


class Task:
    """The base of all tasks. A subclass defines `batch`, and may override the rest."""

    settings: ClassVar[Mapping[str, Any]] = {}
    """Defaults at which a model learns the task. A protocol, an experiment and flags beat them."""
    metric: str = MEAN_LOSS
    """The score that a study compares. By default, the loss averaged over the run's validations."""
    higher_is_better: bool = False
    margin: float = 0.02
    """The largest difference in `metric` that counts as equivalent."""

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec

    def batch(self, count: int, generator: torch.Generator) -> Sequences:
        """Return `count` new sequences of `spec.context` tokens, drawing only from `generator`."""
        raise NotImplementedError

    def tests(self, count: int, generator: torch.Generator) -> Mapping[str, Sequences]:
        """Return sets of `count` sequences, of any length, that are scored but never trained on.

        A set's name is appended to the names of its scores.
        """
        return {}

    def metrics(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Mapping[str, Tensor]:
        """Return each sequence's scores besides the loss, by name, each as (sequence)."""
        is_right = (logits.argmax(-1) == targets) & mask
        return {"accuracy": is_right.sum(-1) / mask.sum(-1)}
