"""RMSNorm: LayerNorm without the mean and the bias."""

import torch
from torch import Tensor, nn

from gptlab import Spec, Variant, hookimpl


class RMSNorm(nn.Module):
    """y = gain · x / √(mean(x²) + ε). Zhang and Sennrich, arXiv 1910.07467."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(spec.width))
        self.eps = spec.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        exact = x.float()  # half precision cannot hold a sum of squares
        scale = torch.rsqrt((exact * exact).mean(-1, keepdim=True) + self.eps)
        return (exact * scale * self.weight).to(x.dtype)


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("norm", "rmsnorm", RMSNorm)]
