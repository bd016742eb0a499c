"""A recurrent attention that learns what to forget: `--attn decaying`."""

import torch
import torch.nn.functional as F
from torch import nn

from gptlab import Attention, GptlabError, Variant, hookimpl


class Decaying(Attention):
    """S = a S + kᵀ v, and y = norm(q S), where each token's key sets a: gated linear attention."""

    def __init__(self, spec):
        super().__init__(spec)
        self.forget = nn.Linear(spec.head_size, 1)

    def remember_and_attend(self, q, k, v, context):
        if context.position.bias(context.positions, context.positions) is not None:
            raise GptlabError("A recurrent attention has no scores to add a bias or a mask to.")
        state = context.state(self)
        past = state.get("sum", v.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]))
        kept = (F.logsigmoid(self.forget(k).float()) / 16).cumsum(-2)  # ln of the product of a
        fading = (kept - kept.mT).tril().exp().tril()
        y = (q @ k.mT * fading) @ v + (q * kept.exp()) @ past
        last = kept[..., -1:, :]
        state["sum"] = last.exp() * past + (k * torch.exp(last - kept)).mT @ v
        return F.rms_norm(y, y.shape[-1:])

    def own_flops(self, context):
        spec = self.spec
        more_heads = 2 * (spec.heads - 1) * spec.head_size  # `forget` is counted for one
        return 4 * spec.width * (context + spec.head_size) + more_heads


@hookimpl
def gptlab_variants():
    return [Variant("attn", "decaying", Decaying)]
