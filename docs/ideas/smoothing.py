"""Label smoothing: `--loss smoothing`."""

import torch.nn.functional as F
from torch import nn

from gptlab import Variant, hookimpl


class Smoothing(nn.Module):
    """The cross-entropy against a target that spreads a tenth of its mass over all tokens."""

    def __init__(self, spec):
        super().__init__()

    def forward(self, logits, targets):
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)


@hookimpl
def gptlab_variants():
    return [Variant("loss", "smoothing", Smoothing)]
