"""What a slot's builder is told, and what its module may return."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Spec:
    vocab_size: int
    layers: int
    heads: int
    width: int
    context: int
    dropout: float
    bias: bool
    qkv_bias: bool
    qk_norm: str | None
    layer: int
    """The block's index. It equals `layers` for the parts outside the blocks."""
    tie_embeddings: bool = True
    _builder: Callable[[str, str | None, "Spec"], nn.Module] = dataclasses.field(repr=False)
    _shared: dict[Hashable, Any] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def build(self, slot: str, name: str | None = None, **changes: Any) -> nn.Module:
        """A new module for `slot`: the run's choice, or `name`. `changes` alter its spec."""
        return self._builder(slot, name, dataclasses.replace(self, **changes))

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """One for the whole model: whoever first asks for `key` builds it."""
        if key not in self._shared:
            self._shared[key] = build()
        value: T = self._shared[key]
        return value


class Output(NamedTuple, Generic[T]):
    """A value, with what would break under torch.compile if it were stored on the module.

    Stored values would also count twice under activation checkpointing.
    """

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
