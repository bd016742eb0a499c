"""What a variant's builder receives, and what its module may return."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The model's shape and settings, as a variant's builder receives them."""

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
    ffn_width: int | None = None
    """The feed-forward network's hidden width, or None to leave it to the variant."""
    norm_eps: float = 1e-5
    tie_embeddings: bool = True
    init_std: float = 0.02
    """The standard deviation that an init gives an ordinary weight."""
    end_of_text: int | None = None
    """The id of the token between documents. None for token files that have no tokenizer."""
    optimizer: str = "adamw"
    """The run's optimizer, without its modifiers. An init's learning rates may depend on it."""
    _builder: Callable[[str, str | None, "Spec"], nn.Module] = dataclasses.field(repr=False)
    _shared: dict[Hashable, Any] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def build(self, slot: str, name: str | None = None, **changes: Any) -> nn.Module:
        """Build a new module for `slot`: the run's choice, or the variant called `name`.

        `changes` replace fields of the spec that it receives.
        """
        return self._builder(slot, name, dataclasses.replace(self, **changes))

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return the one object that the whole model shares under `key`, building it if needed."""
        if key not in self._shared:
            self._shared[key] = build()
        value: T = self._shared[key]
        return value


class Output(NamedTuple, Generic[T]):
    """A module's result, with auxiliary losses and metrics.

    If those were stored on the module instead, they would break under torch.compile, and count
    twice under activation checkpointing.
    """

    value: T
    losses: Mapping[str, Tensor] = {}
    """Weighted scalars that are added to the training loss, and never to the reported one."""
    metrics: Mapping[str, Tensor] = {}
    """Scalars or vectors to log. Those from inside a block are logged layer by layer."""


class Extras:
    """Collects the auxiliary losses and metrics of the modules that one `forward` calls.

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
        """Collect any losses and metrics in a module's result, and return its plain value.

        `suffix` is appended to the names of its metrics.
        """
        if not isinstance(result, Output):
            return result
        for name, loss in result.losses.items():
            self._losses.setdefault(name, []).append(loss)
        for name, metric in result.metrics.items():
            self._metrics.setdefault(name + suffix, []).append(metric.detach())
        value: T = self.take(result.value, suffix)  # Output(super().forward(x), ...) nests two
        return value

    def attach(self, value: T | Output[T]) -> Output[T]:
        """Return `value` in an Output with all the losses and metrics collected so far."""
        return Output(self.take(value), _means(self._losses), _means(self._metrics))


def _means(collected: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    """Return the mean of the tensors that were collected under each name."""
    return {
        name: values[0] if len(values) == 1 else torch.stack(values).float().mean(0)
        for name, values in collected.items()
    }
