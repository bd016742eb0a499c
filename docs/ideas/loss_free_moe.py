"""An MoE balanced with no auxiliary loss (Wang et al., arXiv 2408.15664): `--ffn loss-free`."""

import torch
from torch import nn

from gptlab import FeedForward, Output, Variant, declare, hookimpl

EXPERTS, SPEED = 4, 0.001


class LossFree(nn.Module):
    """Each token visits the expert with the highest score + bias. A busy expert's bias falls."""

    def __init__(self, spec):
        super().__init__()
        self.router = nn.Linear(spec.width, EXPERTS, bias=False)
        experts = (declare(FeedForward(spec), usage=1 / EXPERTS) for _ in range(EXPERTS))
        self.experts = nn.ModuleList(experts)
        self.register_buffer("bias", torch.zeros(EXPERTS))

    def forward(self, x):
        scores = self.router(x).float().sigmoid()
        is_chosen = nn.functional.one_hot((scores + self.bias).argmax(-1), EXPERTS).bool()
        y = torch.zeros_like(x, dtype=scores.dtype)
        for index, expert in enumerate(self.experts):
            own = is_chosen[..., index]
            y[own] = expert(x[own]) * scores[own][:, index, None]
        return Output(y, metrics={"loss-free/tokens": is_chosen.sum((0, 1))})

    def on_update(self, update):
        tokens = update.sum("loss-free/tokens")  # over every micro-batch and every rank
        self.bias += SPEED * (tokens.sum() - EXPERTS * tokens).sign()


@hookimpl
def gptlab_variants():
    return [Variant("ffn", "loss-free", LossFree)]
