"""Faster ways to compute five standard functions. Each is tested against torch's own.

The model reads the same without this file: gelu, dropout, attention, the logits and the
cross-entropy mean what they always do.

Hand-written backward passes for attention, RMSNorm and the gate would save 4% of a small step,
which is not worth their lines. Half a batch on each thread would save 8%, but make dropout and
an MoE's balance loss depend on the threads.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SLOPE = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _SLOPE
_QUERIES = 64
_BF16_LANES = 32
LONGEST_BY_HAND = 1024
"""Attention by hand keeps its weights, which grow as the square of this."""


def is_plain_cpu(x: Tensor) -> bool:
    """GPUs and the compiler have fused kernels of their own, which these would only hide."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
    )


def is_cpu_bf16(x: Tensor) -> bool:
    """Only its matrix products are fast, so torch's other kernels would lose all that they gain."""
    is_half = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return x.is_cpu and is_half


def gelu(x: Tensor) -> Tensor:
    """GPT-2's tanh approximation."""
    if is_cpu_bf16(x):
        return F.gelu(x)  # twice as fast, and never 0.0005 away: bf16 rounds 0.25 by more
    if is_plain_cpu(x) and x.numel() > 16384:
        y: Tensor = _SigmoidGelu.apply(x)  # type: ignore[no-untyped-call]
        return y
    return F.gelu(x, approximate="tanh")


class _SigmoidGelu(torch.autograd.Function):
    """(1 + tanh u) / 2 = sigmoid 2u, and a CPU's sigmoid is several times as fast as its tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_tensor(_SLOPE), x, x, value=_CUBIC).mul_(x).sigmoid_()
        if not ctx.needs_input_grad[0]:
            return gate.mul_(x)
        y = x * gate
        # The derivative is all that backward needs, and keeping it alone halves what is stored.
        slope = torch.addcmul(x.new_tensor(_SLOPE), x, x, value=3 * _CUBIC).mul_(y)
        ctx.save_for_backward(slope.lerp_(x.new_ones(()), gate))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        derivative: Tensor = ctx.saved_tensors[0]
        return grad * derivative


def dropout(x: Tensor, p: float) -> Tensor:
    """On a CPU, one 64-bit draw decides four elements, with `p` rounded to 1/65,536."""
    if not is_plain_cpu(x):
        return F.dropout(x, p)
    dropped = min(round(p * 2**16), 2**16 - 1)
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape).float()
    return x * draws.ge_(dropped - 2**15).mul_(2**16 / (2**16 - dropped))


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    """With dropout `p`, and an additive `mask` that is causal by default."""
    group = q.shape[1] // k.shape[1]
    # The CPU's fused kernel has no dropout, and in bf16 its backward pass is ten times too slow.
    learns_in_bf16 = is_cpu_bf16(q) and v.requires_grad and k.shape[-2] <= LONGEST_BY_HAND
    by_hand = learns_in_bf16 or (p > 0 and is_plain_cpu(q))
    if group > 1 and (by_hand or (q.is_cuda and not _has_flash(v, mask))):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    causal = mask is None and q.shape[-2] > 1
    if by_hand and causal:
        return _causal_by_hand(q, k, v, p)
    if by_hand:
        return _by_hand(q, k, v, mask, p)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]  # fused kernels refuse three axes
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout_p=p, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
    )


def attention_scores(q: Tensor, k: Tensor) -> Tensor:
    """The first half of `attention`, (batch, head, query, key)."""
    keys = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return torch.matmul(q * q.shape[-1] ** -0.5, keys.mT)


def attend_with_scores(scores: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    """The second half."""
    if mask is None:
        queries, keys = scores.shape[-2:]
        mask = scores.new_full((queries, keys), -math.inf).triu(1 + keys - queries)
    weights = (scores.float() + mask).softmax(-1).to(v.dtype)
    values = v.repeat_interleave(scores.shape[1] // v.shape[1], dim=1)
    return (dropout(weights, p) if p else weights) @ values


def _by_hand(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if scores.shape[-1] < _BF16_LANES:  # a shorter row would be taken one element at a time
        scores = scores.float()
    weights = (scores if mask is None else scores.add_(mask)).softmax(-1)
    return (dropout(weights, p) if p else weights) @ v


def _causal_by_hand(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """A few queries at a time, with only the keys they can see, skips most of the masked half."""
    mask = q.new_full((q.shape[-2], k.shape[-2]), -math.inf).triu(1)
    if len(mask) <= _QUERIES:
        return _by_hand(q, k.contiguous(), v.contiguous(), mask, p)
    k, v, end, parts = k.contiguous(), v.contiguous(), 0, []
    for queries in q.split(_QUERIES, dim=-2):
        start, end = end, end + queries.shape[-2]
        parts.append(_by_hand(queries, k[..., :end, :], v[..., :end, :], mask[start:end, :end], p))
    return torch.cat(parts, dim=-2)


_BUILT_WITH_FLASH = torch.backends.cuda.is_flash_attention_available()
"""torch's wheels for Windows are not."""


def _has_flash(v: Tensor, mask: Tensor | None) -> bool:
    """Of CUDA's fast kernels only flash attention reads shared K/V heads."""
    fits = _BUILT_WITH_FLASH and v.dtype != torch.float32 and mask is None
    return fits and torch.cuda.get_device_properties(v.device).major >= 8


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ. In half precision, cuBLAS's fast kernels need a vocabulary that 8 divides."""
    vocabulary, width = weight.shape
    is_worth_a_copy = x.numel() >= width * width  # which decoding a token is not
    if vocabulary % 8 and is_worth_a_copy and x.is_cuda and torch.is_autocast_enabled("cuda"):
        return padded_logits(x, weight)
    return F.linear(x, weight)


def padded_logits(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, F.pad(weight, (0, 0, 0, -len(weight) % 64)))[..., : len(weight)]


IGNORE_INDEX = -100
"""A target that does not count in the loss, as in `F.cross_entropy`."""
_MIN_ROWS = 256
_CHUNK_LOGITS = 2**19
_UNDERFLOW = 80
"""Past this loss, fp32 cannot hold the probability, so its logarithm must be computed directly."""


def head_loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of `targets` under the logits x · weightᵀ."""
    x, targets = x.flatten(0, -2), targets.flatten()
    if not uses_chunks(x):
        return F.cross_entropy(logits(x, weight).float(), targets)
    x, targets = drop_ignored(x, targets)
    if is_cpu_bf16(x):
        x = x.bfloat16()
    learn = torch.is_grad_enabled()
    with torch.autocast("cpu", enabled=False):
        loss: Tensor = _ChunkedLoss.apply(x, weight, targets, learn)  # type: ignore[no-untyped-call]
    return loss


def drop_ignored(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Remove the tokens whose target is `IGNORE_INDEX` from (token, width) and (token,)."""
    counts = targets != IGNORE_INDEX
    return (x, targets) if counts.all() else (x[counts], targets[counts])


def uses_chunks(x: Tensor) -> bool:
    """Whether the logits of `x` are made a few rows at a time, under any head and loss."""
    return is_plain_cpu(x) or (is_cpu_bf16(x) and not torch.compiler.is_compiling())


def fused_chunk_size(vocab_size: int) -> int:
    return max(_MIN_ROWS, _CHUNK_LOGITS // vocab_size)


class _ChunkedLoss(torch.autograd.Function):
    """With a large vocabulary, the logits dwarf the rest of the model in memory and time.

    So they are made a few rows at a time in one buffer, and each chunk is turned into its
    gradients at once: d loss / d logits = softmax − one-hot. The products are in the type of `x`,
    and the softmax and the sums always in fp32.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, learn: bool) -> Tensor:
        count, rows = len(x), fused_chunk_size(len(weight))
        losses = weight.new_empty(count, 1)
        if learn:
            ctx.grads = grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)
        buffer, weight = x.new_empty(min(rows, count), len(weight)), weight.to(x.dtype)
        for start in range(0, count, rows):
            chunk = slice(start, start + rows)
            inputs, wanted = x[chunk], targets[chunk, None]
            product = torch.mm(inputs, weight.T, out=buffer[: len(inputs)])
            scores = product.float()  # the same memory, unless it is in bf16
            softmax = torch.softmax(scores, 1, out=scores)
            losses[chunk] = -softmax.gather(1, wanted).log()
            if losses[chunk].max() > _UNDERFLOW:
                losses[chunk] = -F.linear(inputs, weight).float().log_softmax(1).gather(1, wanted)
            if learn:
                error = product.copy_(softmax.scatter_(1, wanted, -1.0, reduce="add"))
                grad_x[chunk].addmm_(error, weight, beta=0, alpha=1 / count)
                if x.dtype == grad_weight.dtype:
                    grad_weight.addmm_(error.T, inputs, beta=1 if start else 0, alpha=1 / count)
                else:
                    total = grad_weight if start else grad_weight.zero_()
                    total.add_(error.T @ inputs, alpha=1 / count)
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        # Handed over rather than copied: the weight's gradient is as large as the token table.
        (grad_x, grad_weight), ctx.grads = ctx.grads, None
        return grad_x.mul_(grad), grad_weight.mul_(grad), None, None
