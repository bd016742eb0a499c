"""A second embedding, which all layers add to their values: `--attn value-embedding`."""

from einops import rearrange
from torch import nn

from gptlab import Modifier, Variant, hookimpl


class ValueEmbedding(Modifier):
    """v + embedding[token], as in modded-nanogpt."""

    def __init__(self, spec):
        super().__init__(spec)
        self.embedding = spec.shared("values", lambda: nn.Embedding(spec.vocab_size, spec.width))

    def on_qkv(self, q, k, v, x, context):
        rows = rearrange(self.embedding(context.ids), "b t (h s) -> b h t s", s=v.shape[-1])
        return q, k, v + rows[:, : v.shape[1]]  # grouped attention has fewer heads of values


@hookimpl
def gptlab_variants():
    return [Variant("attn", "value-embedding", ValueEmbedding)]
