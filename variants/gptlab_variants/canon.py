"""Canon layers: each token also reads the three before it, ahead of attention or the FFN."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from gptlab import Context, Modifier, Spec, Variant, declare, hookimpl, option

TAPS = 4


@dataclass(frozen=True)
class Options:
    init: Literal["kaiming", "model"] = option(
        "kaiming", "Start the convolution as the paper's code does, or by the model's --init."
    )


class Canon(Modifier):
    """x + causal convolution(x), one channel at a time. Allen-Zhu, arXiv 2512.17351."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.conv = nn.Conv1d(spec.width, spec.width, TAPS, groups=spec.width, bias=False)
        # torch's own Kaiming init is uniform in ±1 / √taps, about 14 times as wide as GPT-2's.
        declare(self.conv, keep_init=options.init == "kaiming")

    def on_input(self, x: Tensor, context: Context) -> Tensor:
        (recent,) = context.remember(self, x, last=TAPS - 1)
        missing = x.shape[1] + TAPS - 1 - recent.shape[1]
        mixed: Tensor = self.conv(F.pad(recent.mT, (missing, 0))).mT
        return x + mixed

    def start_as_identity(self, module: nn.Module) -> None:
        self.conv.weight.zero_()


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "canon-a", Canon, Options), Variant("ffn", "canon-c", Canon, Options)]
