"""What attention and blocks are told about one call."""

from dataclasses import dataclass

from torch import Tensor, nn

from gptlab.model.cache import Cache
from gptlab.model.position import Position


@dataclass(frozen=True)
class Context:
    positions: Tensor
    """(time,): where each input token stands, counting those in the cache."""
    position: Position
    _cache: Cache | None = None

    def remember(self, owner: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` (..., time, size), each preceded by what `owner` gave in earlier calls."""
        return tensors if self._cache is None else self._cache.extend(owner, *tensors)
