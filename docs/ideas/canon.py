"""Each token also reads the three before it: `--attn canon-a --ffn canon-c`."""

import torch.nn.functional as F
from torch import nn

from gptlab import Modifier, Variant, hookimpl

TAPS = 4


class Canon(Modifier):
    """x + causal convolution(x), one channel at a time. Allen-Zhu, "Canon layers", 2025."""

    def __init__(self, spec):
        super().__init__(spec)
        self.conv = nn.Conv1d(spec.width, spec.width, TAPS, groups=spec.width, bias=False)

    def on_input(self, x, context):
        (recent,) = context.remember(self, x, last=TAPS - 1)
        missing = x.shape[1] + TAPS - 1 - recent.shape[1]
        return x + self.conv(F.pad(recent.mT, (missing, 0))).mT


@hookimpl
def gptlab_variants():
    return [Variant("attn", "canon-a", Canon), Variant("ffn", "canon-c", Canon)]
