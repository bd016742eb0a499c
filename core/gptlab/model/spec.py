"""What a slot's builder is told about the model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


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
