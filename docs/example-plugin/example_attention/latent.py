"""An attention that caches one short vector for each token, and no keys or values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gptlab import Attention, Context, Extras, FusedLinear, Output, Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    rank: int = option(16, "Numbers cached for each token in each layer.", above=0)


class LatentAttention(Attention):
    """k, v = expand(compress(x)), after the latent attention of arXiv 2405.04434."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.qkv = FusedLinear(spec.width, {"q": spec.width, "latent": options.rank}, spec.qkv_bias)
        self.expand = FusedLinear(options.rank, {"k": spec.width, "v": spec.width}, bias=False)

    def forward(self, x: Tensor, context: Context) -> Output[Tensor]:
        extras = Extras()
        q, latent = self.qkv.split(self.qkv(x))
        (latent,) = context.remember(self, latent)
        q, k, v = map(self.split_heads, (q, *self.expand.split(self.expand(latent))))
        if self.spec.qk_norm:
            q, k = extras.take(self.q_norm(q)), extras.take(self.k_norm(k))
        # Keys are made anew for the whole past, so they have other positions than the queries.
        past = torch.arange(k.shape[-2], device=k.device)
        q, _ = extras.take(context.position.transform(q, q, context.positions))
        _, k = extras.take(context.position.transform(k, k, past))
        return extras.attach(self.merge(extras.take(self.attend(q, k, v, context))))


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "latent", LatentAttention, Options)]
