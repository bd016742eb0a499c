"""The KV cache, and any other state that decoding keeps from one forward pass to the next."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Visit = tuple[int, int] | None
"""A layer, and how often it has run in this pass. None outside the blocks."""
Key = tuple[Visit, nn.Module]


class Cache:
    """Holds earlier tokens' tensors for each module, for up to `capacity` tokens."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.ids = torch.empty(0, dtype=torch.long)
        """(batch, length): every token so far."""
        self._offset = 0
        self._visit: Visit = None
        self._visits: Counter[int] = Counter()
        self._tensors: dict[Key, list[Tensor]] = {}
        self._limits: dict[Key, int] = {}
        self._states: dict[Key, dict[Any, Any]] = {}

    def begin_pass(self, ids: Tensor) -> int:
        """Start a forward pass over the new tokens `ids`, and return the first one's position."""
        self.ids = torch.cat([self.ids.to(ids.device), ids], dim=1)
        self._offset, self.length = self.length, self.ids.shape[1]
        self._visits.clear()
        return self._offset

    @contextmanager
    def in_layer(self, layer: int) -> Iterator[None]:
        """File whatever is cached inside this block under `layer`.

        A module that several layers share, or a layer that runs twice, gets an entry each time.
        """
        self._visits[layer] += 1
        self._visit = layer, self._visits[layer]
        yield
        self._visit = None

    def extend(self, owner: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Append `tensors`, (..., time, size), to `owner`'s entry, and return the whole entry."""
        key = self._visit, owner
        if key not in self._tensors:
            self._tensors[key] = [
                new.new_empty(*new.shape[:-2], self.capacity, new.shape[-1]) for new in tensors
            ]
        end = self._offset + tensors[0].shape[-2]
        for buffer, new in zip(self._tensors[key], tensors, strict=True):
            buffer[..., self._offset : end, :] = new
        return tuple(buffer[..., :end, :] for buffer in self._tensors[key])

    def slide(self, owner: nn.Module, *tensors: Tensor, last: int) -> tuple[Tensor, ...]:
        """Return `tensors` after `owner`'s cached ones, and keep only the `last` tokens cached."""
        key = self._visit, owner
        if key in self._tensors:
            pairs = zip(self._tensors[key], tensors, strict=True)
            tensors = tuple(torch.cat(pair, -2) for pair in pairs)
        self._tensors[key] = [x[..., max(0, x.shape[-2] - last) :, :].clone() for x in tensors]
        self._limits[key] = last
        return tensors

    def state(self, owner: nn.Module) -> dict[Any, Any]:
        """Return the dict that `owner` keeps between passes in the layer that is running."""
        return self._states.setdefault((self._visit, owner), {})

    def bytes_at(self, length: int) -> Counter[int | None]:
        """Estimate, by layer, the bytes that the cache will hold after `length` tokens."""
        held: Counter[int | None] = Counter()
        for (visit, owner), cached in self._tensors.items():
            tokens = min(length, self._limits.get((visit, owner), length))
            held[visit[0] if visit else None] += tokens * sum(x[..., :1, :].nbytes for x in cached)
        for (visit, _), state in self._states.items():
            tensors = [x for x in tree_leaves(state) if isinstance(x, Tensor)]
            held[visit[0] if visit else None] += sum(x.nbytes for x in tensors)
        return held
