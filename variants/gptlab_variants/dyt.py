"""Dynamic Tanh: a squashing function in place of a norm, with no statistics at all."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gptlab import Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    alpha: float = option(0.5, "The initial value of α.", above=0)


class DynamicTanh(nn.Module):
    """y = gain · tanh(α x) + bias, with α learnt. Zhu et al., arXiv 2503.10622.

    Their LLaMA also multiplies the embedding by a learnt scalar that starts at √width, and starts α
    at other values. This is the layer alone.
    """

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(options.alpha))
        self.weight = nn.Parameter(torch.ones(spec.width))
        self.bias = nn.Parameter(torch.zeros(spec.width)) if spec.bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.weight * torch.tanh(self.alpha * x)
        return (y if self.bias is None else y + self.bias).to(x.dtype)


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("norm", "dyt", DynamicTanh, Options)]
