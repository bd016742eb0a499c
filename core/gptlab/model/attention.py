"""Causal self-attention, and what it is told: the tokens' positions, and their cached past."""

import math
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from gptlab.model import fast
from gptlab.model.layers import FusedLinear
from gptlab.model.slots import Extras, Output, Spec, declare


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


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._buffers: dict[nn.Module, list[Tensor]] = {}

    def extend(self, owner: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Append `tensors`, whose second-to-last axis is time, and return them with their past."""
        if owner not in self._buffers:
            self._buffers[owner] = [
                new.new_empty(*new.shape[:-2], self.capacity, new.shape[-1]) for new in tensors
            ]
        end = self.length + tensors[0].shape[-2]
        for buffer, new in zip(self._buffers[owner], tensors, strict=True):
            buffer[..., self.length : end, :] = new
        return tuple(buffer[..., :end, :] for buffer in self._buffers[owner])

    @property
    def bytes_per_position(self) -> int:
        held = sum(buffer.nbytes for buffers in self._buffers.values() for buffer in buffers)
        return held // self.capacity


@dataclass(frozen=True)
class Context:
    positions: Tensor
    """(time,): where each input token stands, counting those in the cache."""
    position: Position
    _cache: Cache | None = None

    def remember(self, owner: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` (..., time, size), each preceded by what `owner` gave in earlier calls."""
        return tensors if self._cache is None else self._cache.extend(owner, *tensors)


class Attention(nn.Module):
    """softmax(q kᵀ / √size + mask) v in each head. Vaswani et al., arXiv 1706.03762."""

    def __init__(self, spec: Spec, kv_heads: int | None = None) -> None:
        super().__init__()
        self.spec = spec
        kv_width = (kv_heads or spec.heads) * spec.head_size
        parts = {"q": spec.width, "k": kv_width, "v": kv_width}
        self.qkv = FusedLinear(spec.width, parts, bias=spec.qkv_bias)
        self.out = declare(nn.Linear(spec.width, spec.width, bias=spec.bias), writes_residual=True)
        if spec.qk_norm:
            self.q_norm = spec.build("norm", spec.qk_norm, width=spec.head_size)
            self.k_norm = spec.build("norm", spec.qk_norm, width=spec.head_size)

    def forward(self, x: Tensor, context: Context) -> Output[Tensor]:
        extras = Extras()
        q, k, v = extras.take(self.project(x))
        if self.spec.qk_norm:
            q, k = extras.take(self.q_norm(q)), extras.take(self.k_norm(k))
        q, k = extras.take(context.position.transform(q, k, context.positions))
        k, v = context.remember(self, k, v)
        y = extras.take(self.attend(q, k, v, context))
        return extras.attach(self.merge(y))

    def split_heads(self, x: Tensor) -> Tensor:
        size = self.spec.head_size
        return rearrange(x, "batch time (head size) -> batch head time size", size=size)

    def project(self, x: Tensor) -> tuple[Tensor, ...] | Output[tuple[Tensor, ...]]:
        """Queries, keys and values, each (batch, head, time, size)."""
        return tuple(self.split_heads(part) for part in self.qkv.split(self.qkv(x)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor | Output[Tensor]:
        """Mix the values. `k` and `v` include the past, and may have fewer heads than `q`."""
        extras = Extras()
        keys = torch.arange(k.shape[-2], device=k.device)
        term = context.position.bias(context.positions, keys)
        bias = None if term is None else extras.take(term)
        # is_causal aligns its mask to the first key: wrong for several tokens after a past.
        if bias is None and 1 < q.shape[-2] < k.shape[-2]:
            bias = q.new_zeros(())
        if bias is not None:
            bias = torch.where(keys <= context.positions[:, None], bias.to(q.dtype), -math.inf)
        dropout = self.spec.dropout if self.training else 0.0
        return extras.attach(fast.attention(q, k, v, bias, dropout))

    def merge(self, y: Tensor) -> Tensor | Output[Tensor]:
        """From the heads back to the residual stream."""
        merged: Tensor = self.out(rearrange(y, "batch head time size -> batch time (head size)"))
        return merged

    def own_flops(self, context: int) -> float:
        """Forward FLOPs for one token, beyond those of child layers: scores, then mixing."""
        return 4 * context * self.spec.width
