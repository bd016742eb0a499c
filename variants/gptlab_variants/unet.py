"""Long skips from the first half of the blocks to the second, as in a U-Net."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gptlab import Context, Spec, Stack, Variant, hookimpl


class UNet(Stack):
    """Layer L − 1 − i also reads w_i · (layer i's input). After Bao et al., arXiv 2209.12152.

    They concatenate a block's output to the stream, and project the pair. This adds a block's
    input instead, so with two layers it only adds the embedding again.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.weights = nn.Parameter(torch.ones(spec.layers // 2), requires_grad=spec.layers > 1)

    def forward(
        self, x: Tensor, context: Context, layers: Sequence[Callable[[Tensor], Tensor]]
    ) -> Tensor:
        inputs: list[Tensor] = []
        for index, layer in enumerate(layers):
            mirror = len(layers) - 1 - index
            if mirror < index:
                x = x + self.weights[mirror] * inputs[mirror]
            inputs.append(x)
            x = layer(x)
        return x

    def start_from(self, replaced: nn.Module) -> None:
        """Start a trained model with its skips closed."""
        self.weights.zero_()


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("stack", "unet", UNet)]
