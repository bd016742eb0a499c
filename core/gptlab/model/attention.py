"""Causal self-attention. The loops over modifiers are empty in plain GPT-2."""

from einops import rearrange
from torch import Tensor, nn

from gptlab.model import fast
from gptlab.model.context import Context
from gptlab.model.mask import attention_bias, keys_per_query
from gptlab.model.roles import FusedLinear, declare, split_fused
from gptlab.model.slots import Extras, Output, Spec


class Attention(nn.Module):
    """softmax(q kᵀ / √size + mask) v in each head. Vaswani et al., arXiv 1706.03762."""

    _reach: int | None = None
    """For counting FLOPs: how far back a query can see, if its scores are computed in bands."""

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
        for modifier, _ in context._modifiers.on_qkv:
            q, k, v = extras.take(modifier.on_qkv(q, k, v, x, context))
        q, k = extras.take(context.position.transform(q, k, context.positions))
        y = extras.take(self.remember_and_attend(q, k, v, context))
        for modifier, its_input in context._modifiers.on_heads:
            y = extras.take(modifier.on_heads(y, its_input, context))
        return extras.attach(self.merge(y))

    def split_heads(self, x: Tensor) -> Tensor:
        """Reshape (batch, time, width) to (batch, head, time, size)."""
        size = self.spec.head_size
        return rearrange(x, "batch time (head size) -> batch head time size", size=size)

    def project(self, x: Tensor) -> tuple[Tensor, ...] | Output[tuple[Tensor, ...]]:
        """Return the queries, keys and values, each (batch, head, time, size)."""
        return tuple(self.split_heads(part) for part in self.qkv.split(self.qkv(x)))

    def remember_and_attend(
        self, q: Tensor, k: Tensor, v: Tensor, context: Context
    ) -> Tensor | Output[Tensor]:
        """Add the new keys and values to the KV cache, if there is one, and attend over them all.

        A recurrent attention overrides this method.
        """
        k, v = context.remember(self, k, v, last=context._modifiers.cache_limit)
        return self.attend(q, k, v, context)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor | Output[Tensor]:
        """Return each head's output. `k` and `v` include the cache, and may have fewer heads."""
        extras = Extras()
        bias = attention_bias(q, k, context, extras)
        dropout = self.spec.dropout if self.training else 0.0
        if not context._modifiers.on_scores:
            return extras.attach(fast.attention(q, k, v, bias, dropout))
        scores = fast.attention_scores(q, k)  # a fused kernel would never show them
        for modifier, its_input in context._modifiers.on_scores:
            scores = extras.take(modifier.on_scores(scores, its_input, context))
        return extras.attach(fast.attend_with_scores(scores, v, bias, dropout))

    def merge(self, y: Tensor) -> Tensor | Output[Tensor]:
        """Concatenate the heads' outputs and apply the output projection."""
        merged: Tensor = self.out(rearrange(y, "batch head time size -> batch time (head size)"))
        return merged

    def start_from(self, replaced: nn.Module) -> None:
        """Start each K/V head as the mean of those that its queries read in `replaced`.

        Ainslie et al., arXiv 2305.13245. With more K/V heads than before, nothing is lost.
        """
        old, new = getattr(replaced, "qkv", None), getattr(self, "qkv", None)
        if not (isinstance(old, FusedLinear) and isinstance(new, FusedLinear)):
            return
        if old.parts == new.parts or not [*old.parts] == [*new.parts] == ["q", "k", "v"]:
            return
        heads, size = self.spec.heads, self.spec.head_size
        for trained, own in ((old.weight, new.weight), (old.bias, new.bias)):
            for part in "kv" if trained is not None and own is not None else ():
                by_head = split_fused(old, trained)[part].unflatten(0, (-1, size))
                by_query = by_head.repeat_interleave(heads // len(by_head), dim=0)
                by_group = by_query.unflatten(0, (new.parts[part] // size, -1))
                split_fused(new, own)[part].copy_(by_group.mean(1).flatten(0, 1))

    def own_flops(self, context: int) -> float:
        """Return one token's forward FLOPs in q kᵀ and weights · v, at this context length."""
        return 4 * keys_per_query(context, self._reach) * self.spec.width
