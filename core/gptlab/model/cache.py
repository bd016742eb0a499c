"""What decoding keeps from one call of the model to the next."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Turn = tuple[int, int] | None
"""A layer, and how often it has run in this pass. None outside the blocks."""
Key = tuple[Turn, nn.Module]


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._turn: Turn = None
        self._runs: Counter[int] = Counter()
        self._pasts: dict[Key, list[Tensor]] = {}
        self._limits: dict[Key, int] = {}
        self._states: dict[Key, dict[Any, Any]] = {}

    @contextmanager
    def turn_of(self, layer: int) -> Iterator[None]:
        """A module that layers share, or a layer that runs twice, has a past for each turn."""
        self._runs[layer] += 1
        self._turn = layer, self._runs[layer]
        yield
        self._turn = None

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self._runs.clear()

    def extend(self, owner: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Append `tensors`, whose second-to-last axis is time, and return them with their past."""
        key = self._turn, owner
        if key not in self._pasts:
            self._pasts[key] = [
                new.new_empty(*new.shape[:-2], self.capacity, new.shape[-1]) for new in tensors
            ]
        end = self.length + tensors[0].shape[-2]
        for buffer, new in zip(self._pasts[key], tensors, strict=True):
            buffer[..., self.length : end, :] = new
        return tuple(buffer[..., :end, :] for buffer in self._pasts[key])

    def slide(self, owner: nn.Module, *tensors: Tensor, last: int) -> tuple[Tensor, ...]:
        """Like `extend`, but no more than the `last` tokens are kept for the next call."""
        key = self._turn, owner
        if key in self._pasts:
            tensors = tuple(torch.cat(p, -2) for p in zip(self._pasts[key], tensors, strict=True))
        self._pasts[key] = [x[..., max(0, x.shape[-2] - last) :, :].clone() for x in tensors]
        self._limits[key] = last
        return tensors

    def state(self, owner: nn.Module) -> dict[Any, Any]:
        return self._states.setdefault((self._turn, owner), {})

    def bytes_at(self, length: int) -> Counter[int | None]:
        """What each layer will hold after `length` tokens, judging by those so far."""
        held: Counter[int | None] = Counter()
        for (turn, owner), pasts in self._pasts.items():
            tokens = min(length, self._limits.get((turn, owner), length))
            held[turn[0] if turn else None] += tokens * sum(x[..., :1, :].nbytes for x in pasts)
        for (turn, _), state in self._states.items():
            tensors = [x for x in tree_leaves(state) if isinstance(x, Tensor)]
            held[turn[0] if turn else None] += sum(x.nbytes for x in tensors)
        return held
