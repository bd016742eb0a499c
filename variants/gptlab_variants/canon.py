"""Canon layers: each token also reads the three before it, ahead of attention or the FFN."""

import torch.nn.functional as F
from torch import Tensor, nn

from gptlab import Context, Modifier, Spec, Variant, hookimpl

TAPS = 4


class Canon(Modifier):
    """x + causal convolution(x), one channel at a time. Allen-Zhu, "Canon layers", 2025."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.conv = nn.Conv1d(spec.width, spec.width, TAPS, groups=spec.width, bias=False)

    def on_input(self, x: Tensor, context: Context) -> Tensor:
        (recent,) = context.remember(self, x, last=TAPS - 1)
        missing = x.shape[1] + TAPS - 1 - recent.shape[1]
        mixed: Tensor = self.conv(F.pad(recent.mT, (missing, 0))).mT
        return x + mixed


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "canon-a", Canon), Variant("ffn", "canon-c", Canon)]
