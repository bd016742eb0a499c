"""What the training loop tells its listeners. A listener is any callable that takes an event.

Later releases may add events and fields, so a listener should ignore those it does not know.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

__all__ = [
    "Backpropagated",
    "Ended",
    "Event",
    "Listener",
    "Logged",
    "Noted",
    "Sampled",
    "Started",
    "Stepped",
]


@dataclass(frozen=True)
class Started:
    """Training begins, or resumes after `step` updates. `record` is the run's config.json."""

    folder: Path
    record: Mapping[str, Any]
    model: nn.Module
    step: int
    steps: int


@dataclass(frozen=True)
class Backpropagated:
    """At a step that will be logged, the model holds its gradients, which are not yet clipped.

    A listener hears it only if it has a method `before_clipping`, which is called with it.
    """

    step: int
    ids: Tensor
    """(batch, time): the inputs of the update's first batch."""
    metrics: dict[str, float]
    """Numbers that a listener adds here join the step's row."""


@dataclass(frozen=True)
class Stepped:
    """An update has been queued. It carries no loss, because reading one would stall a GPU."""

    step: int


@dataclass(frozen=True)
class Logged:
    """One row of metrics.jsonl. Numbers that a listener adds to it are written too."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class Sampled:
    step: int
    text: str


@dataclass(frozen=True)
class Noted:
    """Something that the user should know."""

    text: str


@dataclass(frozen=True)
class Ended:
    """Training finished, diverged, was interrupted or failed. `summary` is summary.json."""

    summary: Mapping[str, Any]


Event = Started | Backpropagated | Stepped | Logged | Sampled | Noted | Ended
Listener = Callable[[Event], None]
