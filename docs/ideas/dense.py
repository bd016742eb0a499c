"""Each block reads a learnt mix of all the inputs so far: `--block dense`."""

import torch
from torch import nn

from gptlab import Modifier, Variant, hookimpl


class Dense(Modifier):
    """x + Σ w_i · (block i's input), after DenseFormer."""

    def __init__(self, spec):
        super().__init__(spec)
        self.weights = nn.Parameter(torch.zeros(spec.layer)) if spec.layer else None

    def on_input(self, x, context):
        earlier = context.shared.setdefault("dense", [])
        weights = () if self.weights is None else self.weights
        mixed = x + sum(w * each for w, each in zip(weights, earlier, strict=False))
        earlier.append(x)
        return mixed


@hookimpl
def gptlab_variants():
    return [Variant("block", "dense", Dense)]
