"""Position schemes, and the context: what a module gets besides its input in a forward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gptlab.model.cache import Cache
from gptlab.model.slots import Output, Spec


class Position(nn.Module):
    """How a model learns the order of its tokens. Each method does nothing unless overridden."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def embed(self, x: Tensor, positions: Tensor) -> Tensor | Output[Tensor]:
        """Return the token embeddings, (batch, time, width), with their positions added."""
        return x

    def transform(
        self, q: Tensor, k: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor] | Output[tuple[Tensor, Tensor]]:
        """Change the queries and keys, (batch, head, time, size), before the keys are cached."""
        return q, k

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor | Output[Tensor] | None:
        """Return a term to add to attention's scores, (head, query, key), given their positions."""
        return None


class LearnedPosition(Position):
    """One learned vector for each position, added to the token's. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.table = nn.Embedding(spec.context, spec.width)

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        vectors: Tensor = self.table(positions)
        return x + vectors


BoundModifiers = tuple[tuple[Any, Tensor], ...]
"""Modifiers, each with the input of the attention that it is stacked on."""


class AttentionModifiers(NamedTuple):
    """The modifiers of the attention that is running, by the hook that they override."""

    on_qkv: BoundModifiers = ()
    on_scores: BoundModifiers = ()
    on_heads: BoundModifiers = ()
    after_attend: BoundModifiers = ()
    """Those with `on_heads`, when the attention has a `forward` that does not call it."""
    reach: int | None = None
    """How many of the latest keys their masks leave visible, if they promise a limit."""

    @property
    def cache_limit(self) -> int | None:
        """How many earlier tokens the KV cache must keep, or None for all of them."""
        return self.reach - 1 if self.reach else None


class Clock(NamedTuple):
    """How far a model's training has come."""

    step: Tensor
    """A tensor, since torch.compile would take a number for a constant, and compile it again."""
    steps: int


END_OF_TRAINING = Clock(torch.tensor(10**6), 10**6)
"""The clock of a model that belongs to no run, such as one that is being checked."""


@dataclass(frozen=True)
class Context:
    """What all the modules of one forward pass can read: the tokens, their positions, the cache."""

    positions: Tensor
    """(time,): the position of each input token, counting the tokens in the cache."""
    position: Position
    _cache: Cache | None = None
    ids: Tensor = field(default=None)  # type: ignore[assignment]
    """(batch, time): the input tokens."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """Tensors that a block leaves for later ones. It starts empty in every pass."""
    head: nn.Module = field(default=None, kw_only=True)  # type: ignore[assignment]
    """The model's output layer."""
    _modifiers: AttentionModifiers = AttentionModifiers()  # noqa: RUF009 (a tuple)
    step: Tensor = field(default=END_OF_TRAINING.step, kw_only=True)
    """A scalar: the step that is being trained, from 1. In evaluation, that of the weights."""
    steps: int = field(default=END_OF_TRAINING.steps, kw_only=True)
    """The number of steps in the whole run."""
    layer_input: Tensor = field(default=None, kw_only=True)  # type: ignore[assignment]
    """(batch, time, width): in a recurrent attention, that attention's input."""

    @property
    def all_ids(self) -> Tensor:
        """(batch, position): the tokens in the cache, and then `ids`."""
        return self.ids if self._cache is None else self._cache.ids

    def remember(
        self, owner: nn.Module, *tensors: Tensor, last: int | None = None
    ) -> tuple[Tensor, ...]:
        """Cache `tensors`, (..., time, size), and return each with its earlier tokens in front.

        With `last`, only that many earlier tokens are kept. In training there is no cache, and
        the tensors are returned as they are.
        """
        if self._cache is None:
            return tensors
        if last is None:
            return self._cache.extend(owner, *tensors)
        return self._cache.slide(owner, *tensors, last=last)

    def state(self, owner: nn.Module) -> dict[Any, Any]:
        """Return a dict in which `owner` can keep state between decoding calls. It starts empty."""
        return {} if self._cache is None else self._cache.state(owner)

    def call(self, module: nn.Module, x: Tensor) -> Any:
        """Call a feed-forward on `x`, and pass it this context if its `forward` takes one."""
        return module(x, self) if getattr(module, "_takes_context", False) else module(x)


def make_context(
    ids: Tensor, position: Position, head: nn.Module, clock: Clock, cache: Cache | None = None
) -> Context:
    """Return the context for a forward pass over `ids`, which follow any tokens in `cache`."""
    offset = cache.begin_pass(ids) if cache else 0
    positions = torch.arange(ids.shape[1], device=ids.device) + offset
    # Copies, so that a variant that edits them in place cannot change its caller's.
    ids, step = ids.clone(), clock.step.to(ids.device, copy=True)
    return Context(positions, position, cache, ids, head=head, step=step, steps=clock.steps)
