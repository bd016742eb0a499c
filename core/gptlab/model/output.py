"""How a module hands back auxiliary losses and metrics beside its value.

They are returned rather than stored on the module, because stored values break under
torch.compile and count twice under activation checkpointing.
"""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar, overload

import torch
from torch import Tensor

T = TypeVar("T")


class Output(NamedTuple, Generic[T]):
    value: T
    losses: Mapping[str, Tensor] = {}
    """Weighted scalars that are added to the training loss, and never to the reported one."""
    metrics: Mapping[str, Tensor] = {}
    """Scalars or vectors to log. Those from inside a block are logged layer by layer."""


class Extras:
    """Collects what the modules called in one `forward` return beside their values.

    Entries that share a name are averaged.
    """

    def __init__(self) -> None:
        self._losses: dict[str, list[Tensor]] = {}
        self._metrics: dict[str, list[Tensor]] = {}

    @overload
    def take(self, result: Output[T], suffix: str = "") -> T: ...
    @overload
    def take(self, result: T | Output[T], suffix: str = "") -> T: ...
    def take(self, result: T | Output[T], suffix: str = "") -> T:
        """The plain value of a module's result. `suffix` extends the names of its metrics."""
        if not isinstance(result, Output):
            return result
        for name, loss in result.losses.items():
            self._losses.setdefault(name, []).append(loss)
        for name, metric in result.metrics.items():
            self._metrics.setdefault(name + suffix, []).append(metric.detach())
        value: T = result.value
        return value

    def attach(self, value: T | Output[T]) -> Output[T]:
        """`value` with everything that was collected."""
        return Output(self.take(value), _means(self._losses), _means(self._metrics))


def _means(collected: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    return {
        name: values[0] if len(values) == 1 else torch.stack(values).float().mean(0)
        for name, values in collected.items()
    }
