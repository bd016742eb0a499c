"""What the training loop tells its listeners. A listener is any callable that takes an event.

Later releases may add events and fields, so a listener should ignore those it does not know.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

__all__ = ["Ended", "Event", "Listener", "Logged", "Noted", "Sampled", "Started", "Stepped"]


@dataclass(frozen=True)
class Started:
    """Training begins, or resumes after `step` updates. `record` is the run's config.json."""

    folder: Path
    record: Mapping[str, Any]
    model: nn.Module
    step: int
    steps: int


@dataclass(frozen=True)
class Stepped:
    """An update has been queued. It carries no loss, because reading one would stall a GPU."""

    step: int


@dataclass(frozen=True)
class Logged:
    """One row of metrics.jsonl."""

    metrics: Mapping[str, float]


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


Event = Started | Stepped | Logged | Sampled | Noted | Ended
Listener = Callable[[Event], None]
