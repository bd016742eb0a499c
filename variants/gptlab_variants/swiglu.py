"""SwiGLU: a feed-forward network in which one projection gates another."""

import torch.nn.functional as F
from torch import Tensor, nn

from gptlab import Spec, Variant, declare, hookimpl


def hidden_width(spec: Spec) -> int:
    """Return --ffn-width, or about 8/3 of the width, where three matrices cost GELU's two."""
    return spec.ffn_width or 8 * max(1, round(spec.width / 3))


class SwiGLU(nn.Module):
    """y = down(silu(gate(x)) · up(x)). Shazeer, arXiv 2002.05202."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden = hidden_width(spec)
        self.gate = nn.Linear(spec.width, hidden, bias=spec.bias)
        self.up = nn.Linear(spec.width, hidden, bias=spec.bias)
        self.down = declare(nn.Linear(hidden, spec.width, bias=spec.bias), writes_residual=True)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return y


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("ffn", "swiglu", SwiGLU)]
