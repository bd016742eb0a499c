"""Data augmentation: `--sampler swap-halves`."""

import torch

from gptlab import Sampler, Variant, hookimpl


class SwapHalves(Sampler):
    """One sequence in ten has its second half first, so the model learns to expect a jump."""

    def sequences(self, step):
        tokens = super().sequences(step)
        is_swapped = torch.rand(len(tokens), 1, generator=self.spec.generator(step)) < 0.1
        return torch.where(is_swapped, tokens.roll(tokens.shape[1] // 2, dims=1), tokens)


@hookimpl
def gptlab_variants():
    return [Variant("sampler", "swap-halves", SwapHalves)]
