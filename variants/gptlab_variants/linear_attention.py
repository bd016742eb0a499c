"""Linear attention: the whole past is summed into one state of constant size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlab import Attention, Context, GptlabError, Variant, hookimpl

CHUNK = 64
"""Tokens that attend to each other directly. Earlier ones are read from the state."""


class LinearAttention(Attention):
    """y = φ(q) Σ φ(k)ᵀ v / φ(q) Σ φ(k)ᵀ, φ = elu + 1. Katharopoulos et al., arXiv 2006.16236."""

    def remember_and_attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Attend within each chunk and to the running sum of kᵀ v, then update that sum."""
        if context.position.bias(context.positions, context.positions) is not None:
            raise GptlabError("Linear attention has no scores to add a bias or a mask to.")
        state, parts = context.state(self), []
        with torch.autocast(q.device.type, enabled=False):  # sums over a whole text need fp32
            # With a column of ones in the values, the denominator is one more output.
            inputs = F.elu(q.float()) + 1, F.elu(k.float()) + 1, F.pad(v.float(), (0, 1), value=1)
            past = state.get("sum", inputs[2].new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1] + 1))
            for queries, keys, values in zip(*(x.split(CHUNK, -2) for x in inputs), strict=True):
                parts.append((queries @ keys.mT).tril() @ values + queries @ past)
                past = past + keys.mT @ values
        state["sum"] = past
        y = torch.cat(parts, -2)
        return (y[..., :-1] / (y[..., -1:] + 1e-6)).to(v.dtype)

    def own_flops(self, context: int) -> float:
        """Return one token's forward FLOPs, within its chunk and against the state."""
        size = self.spec.head_size
        whole, rest = divmod(context, CHUNK)
        neighbours = (whole * CHUNK**2 + rest**2) / context
        return 2 * self.spec.heads * (neighbours * (2 * size + 1) + 2 * size * (size + 1))


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "linear", LinearAttention)]
