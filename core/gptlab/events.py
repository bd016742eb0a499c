"""The events that the training loop sends. A listener is any callable that takes an event.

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
    """Training begins, or resumes after `step` steps. `record` is the run's config.json."""

    folder: Path
    record: Mapping[str, Any]
    model: nn.Module
    step: int
    steps: int


@dataclass(frozen=True)
class Backpropagated:
    """The backward pass of a logged step has finished, and the gradients are not yet clipped.

    A listener receives this event only through a `before_clipping` method, if it has one.
    """

    step: int
    ids: Tensor
    """The token ids of the step's first micro-batch, as (batch, time)."""
    metrics: dict[str, float]
    """A dict to which a listener can add numbers, which are logged with the step's metrics."""


@dataclass(frozen=True)
class Stepped:
    """An optimizer step has been queued. There is no loss here, since reading it stalls a GPU."""

    step: int


@dataclass(frozen=True)
class Logged:
    """A row of metrics is being logged. Numbers that a listener adds to it are written too."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class Sampled:
    """The trained model has generated its final sample."""

    step: int
    text: str


@dataclass(frozen=True)
class Noted:
    """The training loop has a message for the user."""

    text: str


@dataclass(frozen=True)
class Ended:
    """Training finished, diverged, was interrupted or failed. `summary` is summary.json."""

    summary: Mapping[str, Any]


Event = Started | Backpropagated | Stepped | Logged | Sampled | Noted | Ended
Listener = Callable[[Event], None]
