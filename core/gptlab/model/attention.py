"""Causal self-attention."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from gptlab.model import fast
from gptlab.model.context import Context
from gptlab.model.layers import FusedLinear
from gptlab.model.roles import declare
from gptlab.model.slots import Extras, Output, Spec


class Attention(nn.Module):
    """softmax(q kᵀ / √size + mask) v in each head. Vaswani et al., arXiv 1706.03762."""

    _band: int | None = None
    """For counting FLOPs: the reach that its context will have."""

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
        for modifier, _ in context._modifiers:
            q, k, v = extras.take(modifier.on_qkv(q, k, v, x, context))
        q, k = extras.take(context.position.transform(q, k, context.positions))
        y = extras.take(self.remember_and_attend(q, k, v, context))
        return extras.attach(self.merge(y))

    def split_heads(self, x: Tensor) -> Tensor:
        size = self.spec.head_size
        return rearrange(x, "batch time (head size) -> batch head time size", size=size)

    def project(self, x: Tensor) -> tuple[Tensor, ...] | Output[tuple[Tensor, ...]]:
        """Queries, keys and values, each (batch, head, time, size)."""
        return tuple(self.split_heads(part) for part in self.qkv.split(self.qkv(x)))

    def remember_and_attend(
        self, q: Tensor, k: Tensor, v: Tensor, context: Context
    ) -> Tensor | Output[Tensor]:
        """Given the new tokens alone. A recurrent attention replaces this step."""
        k, v = context.remember(self, k, v, last=context._reach and context._reach - 1)
        return self.attend(q, k, v, context)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor | Output[Tensor]:
        """Mix the values. `k` and `v` include the past, and may have fewer heads than `q`."""
        extras = Extras()
        keys = torch.arange(k.shape[-2], device=k.device)
        if context._reach:  # the cache has dropped the keys before it
            keys += context.positions[-1] + 1 - len(keys)
        term = context.position.bias(context.positions, keys)
        bias = None if term is None else extras.take(term)
        # is_causal aligns its mask to the first key: wrong for several tokens after a past.
        if bias is None and 1 < q.shape[-2] < k.shape[-2]:
            bias = q.new_zeros(())
        if bias is not None:
            bias = torch.where(keys <= context.positions[:, None], bias.to(q.dtype), -math.inf)
        dropout = self.spec.dropout if self.training else 0.0
        scorers = [pair for pair in context._modifiers if "on_scores" in pair[0]._steps]
        if not scorers:
            return extras.attach(fast.attention(q, k, v, bias, dropout))
        scores = fast.scores(q, k)  # which no fused kernel would show
        for modifier, x in scorers:
            scores = extras.take(modifier.on_scores(scores, x, context))
        return extras.attach(fast.mix(scores, v, bias, dropout))

    def merge(self, y: Tensor) -> Tensor | Output[Tensor]:
        """From the heads back to the residual stream."""
        merged: Tensor = self.out(rearrange(y, "batch head time size -> batch time (head size)"))
        return merged

    def own_flops(self, context: int) -> float:
        """Forward FLOPs for one token, beyond those of child layers: scores, then mixing."""
        return 4 * fast.keys_per_query(context, self._band) * self.spec.width
