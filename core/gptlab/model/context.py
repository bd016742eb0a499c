"""What a module is told beside its input: the tokens, their positions and their past."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gptlab.model.cache import Cache
from gptlab.model.slots import Output, Spec


class Position(nn.Module):
    """One for each model. Every method does nothing until a scheme overrides it."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def embed(self, x: Tensor, positions: Tensor) -> Tensor | Output[Tensor]:
        """Add to the token embeddings, (batch, time, width)."""
        return x

    def transform(
        self, q: Tensor, k: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor] | Output[tuple[Tensor, Tensor]]:
        """Change queries and keys, (batch, head, time, size), before keys are cached."""
        return q, k

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor | Output[Tensor] | None:
        """A term to add to the scores, (head, query, key), given the positions of both."""
        return None


class LearnedPosition(Position):
    """One learned vector for each position, added to the token's. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.table = nn.Embedding(spec.context, spec.width)

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        vectors: Tensor = self.table(positions)
        return x + vectors


@dataclass(frozen=True)
class Context:
    positions: Tensor
    """(time,): where each input token stands, counting those in the cache."""
    position: Position
    _cache: Cache | None = None
    ids: Tensor = field(default=None)  # type: ignore[assignment]
    """(batch, time): the input tokens."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """Tensors that a block leaves for later ones. It starts empty in every pass."""
    head: nn.Module = field(default=None, kw_only=True)  # type: ignore[assignment]
    _modifiers: tuple[tuple[Any, Tensor], ...] = ()
    """Those of the attention that is running, each with that attention's input."""
    _reach: int | None = None
    """Their masks hide all but so many keys, so the others need no cache and no product."""

    def remember(
        self, owner: nn.Module, *tensors: Tensor, last: int | None = None
    ) -> tuple[Tensor, ...]:
        """`tensors` (..., time, size), each preceded by all or the `last` of its earlier tokens."""
        if self._cache is None:
            return tensors
        if last is None:
            return self._cache.extend(owner, *tensors)
        return self._cache.slide(owner, *tensors, last=last)

    def state(self, owner: nn.Module) -> dict[Any, Any]:
        """What `owner` left in it while decoding earlier tokens. Empty at a text's start."""
        return {} if self._cache is None else self._cache.state(owner)

    def call(self, module: nn.Module, x: Tensor) -> Any:
        """For a feed-forward, which gets the context only if its `forward` asks for one."""
        return module(x, self) if getattr(module, "_wants_context", False) else module(x)
