"""What a slot's builder is told, what its module may return, and what a layer may declare."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn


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
    _builder: Callable[[str, str | None, "Spec"], nn.Module] = dataclasses.field(repr=False)

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def build(self, slot: str, name: str | None = None, **changes: Any) -> nn.Module:
        """A new module for `slot`: the run's choice, or `name`. `changes` alter its spec."""
        return self._builder(slot, name, dataclasses.replace(self, **changes))


T = TypeVar("T")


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


M = TypeVar("M", bound=nn.Module)

WEIGHTED = (nn.Linear, nn.Conv1d)
"""Layers whose weight multiplies every token once."""


@dataclass(frozen=True)
class Role:
    writes_residual: bool = False
    keep_init: bool = False
    usage: float = 1.0
    slot: str | None = None
    """With `layer`, set on each module that a slot's builder returned."""
    layer: int | None = None


def declare(
    layer: M,
    *,
    writes_residual: bool | None = None,
    keep_init: bool | None = None,
    usage: float | None = None,
) -> M:
    """State what cannot be told from a layer's type, and return the layer.

    writes_residual: its output joins the residual stream, so it starts smaller.
    keep_init: the values that it has now are its initial ones.
    usage: how often a token passes through it, such as 2/8 for one of 8 experts with 2 chosen.
    """
    given = {"writes_residual": writes_residual, "keep_init": keep_init, "usage": usage}
    return assign(layer, **{name: value for name, value in given.items() if value is not None})


def assign(layer: M, /, **fields: Any) -> M:
    vars(layer)["_gptlab_role"] = dataclasses.replace(role_of(layer), **fields)
    return layer


def role_of(layer: nn.Module) -> Role:
    role: Role = vars(layer).get("_gptlab_role", Role())
    return role


def walk(
    module: nn.Module, path: str = "", outer: Role = Role()
) -> Iterator[tuple[str, nn.Module, Role]]:
    """Every module with the role that it has or inherits, and its path within its slot.

    Paths restart at each slot, so wrapping an attention does not rename the layers inside it.
    """
    own = role_of(module)
    home = own if own.slot else outer
    role = Role(
        own.writes_residual or outer.writes_residual,
        own.keep_init or outer.keep_init,
        own.usage * outer.usage,
        home.slot,
        home.layer,
    )
    path = f"{own.slot}.{own.layer}" if own.slot else path
    yield path, module, role
    for name, child in module.named_children():
        yield from walk(child, f"{path}.{name}", role)
