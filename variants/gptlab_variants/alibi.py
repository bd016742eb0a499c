"""ALiBi: order enters as a penalty on attention to distant tokens."""

import math

import torch
from torch import Tensor

from gptlab import Position, Spec, Variant, hookimpl


class Alibi(Position):
    """score − slope · distance, with slopes 2^(−8h/heads). Press et al., arXiv 2108.12409."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        # Heads past a power of two take the slopes that lie between the others'.
        whole = 2 ** int(math.log2(spec.heads))
        steps = [*range(1, whole + 1), *(index + 0.5 for index in range(spec.heads - whole))]
        slopes = torch.tensor([2 ** (-8 * step / whole) for step in steps])
        self.slopes = torch.nn.Buffer(slopes, persistent=False)

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.slopes[:, None, None] * (keys - queries[:, None])


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("pos", "alibi", Alibi)]
