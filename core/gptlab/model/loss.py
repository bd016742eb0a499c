"""The output head and its cross-entropy, computed together."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from gptlab.model.kernels import is_plain_cpu

_MIN_ROWS = 256
_CHUNK_LOGITS = 2**19
_UNDERFLOW = 80
"""Past this loss, fp32 cannot hold the probability, so its logarithm must be computed directly."""


def head_loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of `targets` under the logits x · weightᵀ."""
    x, targets = rearrange(x, "batch time width -> (batch time) width"), targets.flatten()
    if not is_plain_cpu(x):
        return F.cross_entropy(F.linear(x, weight).float(), targets)
    learn = torch.is_grad_enabled()
    loss: Tensor = _ChunkedLoss.apply(x, weight, targets, learn)  # type: ignore[no-untyped-call]
    return loss


def chunk_rows(vocab_size: int) -> int:
    return max(_MIN_ROWS, _CHUNK_LOGITS // vocab_size)


class _ChunkedLoss(torch.autograd.Function):
    """With a large vocabulary, the logits dwarf the rest of the model in memory and time.

    So they are made a few rows at a time in one buffer, and each chunk is turned into its
    gradients at once: d loss / d logits = softmax − one-hot.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, learn: bool) -> Tensor:
        count, rows = len(x), chunk_rows(len(weight))
        buffer = x.new_empty(min(rows, count), len(weight))
        losses = x.new_empty(count, 1)
        if learn:
            ctx.grads = grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)
        for start in range(0, count, rows):
            chunk = slice(start, start + rows)
            inputs, wanted = x[chunk], targets[chunk, None]
            logits = torch.mm(inputs, weight.T, out=buffer[: len(inputs)])
            softmax = torch.softmax(logits, 1, out=logits)
            losses[chunk] = -softmax.gather(1, wanted).log()
            if losses[chunk].max() > _UNDERFLOW:
                losses[chunk] = -F.linear(inputs, weight).log_softmax(1).gather(1, wanted)
            if learn:
                error = softmax.scatter_(1, wanted, -1.0, reduce="add")
                grad_x[chunk].addmm_(error, weight, beta=0, alpha=1 / count)
                grad_weight.addmm_(error.T, inputs, beta=1 if start else 0, alpha=1 / count)
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        # Handed over rather than copied: the weight's gradient is as large as the token table.
        (grad_x, grad_weight), ctx.grads = ctx.grads, None
        return grad_x.mul_(grad), grad_weight.mul_(grad), None, None
