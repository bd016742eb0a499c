"""SwiGLU: a feed-forward network in which one projection gates another."""

import torch.nn.functional as F
from torch import Tensor, nn

from gptlab import Spec, Variant, declare, hookimpl


class SwiGLU(nn.Module):
    """y = down(silu(gate(x)) · up(x)). Shazeer, arXiv 2002.05202."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        # Three matrices at 8/3 of the width cost what GELU's two cost at four times.
        dense = 8 * max(1, round(spec.width / 3))
        hidden = max(1, round(dense * spec.ffn_scale))
        self.gate = nn.Linear(spec.width, hidden, bias=spec.bias)
        self.up = nn.Linear(spec.width, hidden, bias=spec.bias)
        self.down = declare(nn.Linear(hidden, spec.width, bias=spec.bias), writes_residual=True)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return y


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("ffn", "swiglu", SwiGLU)]
