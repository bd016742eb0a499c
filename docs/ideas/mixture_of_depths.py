"""Half the tokens skip the feed-forward (Raposo et al., arXiv 2404.02258): `--ffn depths@1%2`."""

import torch
import torch.nn.functional as F
from torch import nn

from gptlab import FeedForward, Output, Variant, declare, hookimpl


class MixtureOfDepths(nn.Module):
    """Training takes the top half of each sequence. Evaluation takes each score over 0."""

    def __init__(self, spec):
        super().__init__()
        self.router = nn.Linear(spec.width, 1)
        self.ffn = declare(FeedForward(spec), usage=0.5)

    def forward(self, x):
        scores = self.router(x).float()
        is_chosen = scores[..., 0] > 0
        if self.training:
            top = scores[..., 0].topk(max(1, x.shape[1] // 2)).indices
            is_chosen = torch.zeros_like(is_chosen).scatter(1, top, True)
        y = torch.zeros_like(x, dtype=scores.dtype)
        y[is_chosen] = self.ffn(x[is_chosen]) * scores[is_chosen].sigmoid()
        # This teaches the scores to be over 0 just where they are in the top half.
        agreement = F.binary_cross_entropy_with_logits(scores[..., 0], is_chosen.float())
        return Output(y, losses={"depths/router_loss": 0.01 * agreement})


@hookimpl
def gptlab_variants():
    return [Variant("ffn", "depths", MixtureOfDepths)]
