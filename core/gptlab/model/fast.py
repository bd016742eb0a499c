"""Faster ways to compute five standard functions. Each is tested against torch's own.

The model reads the same without this file: gelu, dropout, attention, the logits and the
cross-entropy mean what they always do.

Hand-written backward passes for attention, RMSNorm and SwiGLU would save 4% of a small step,
which is not worth their lines. Half a batch on each thread would save 8%, but make dropout and
an MoE's balance loss depend on the threads.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_SLOPE = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _SLOPE
_QUERY_CHUNK = 64
_BF16_LANES = 32
ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MAX_UNFUSED_CONTEXT = 1024
"""Unfused attention saves its weights for the backward pass, and they grow as context²."""


def is_cpu_fp32(x: Tensor) -> bool:
    """Return whether `x` is being computed on a CPU in fp32, without torch.compile."""
    # GPUs and the compiler have fused kernels of their own, which this file's would only hide.
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
    )


def is_cpu_bf16(x: Tensor) -> bool:
    """Return whether `x` is being computed on a CPU under bf16 autocast."""
    # There only matrix products are fast, and torch's other kernels would lose all that they gain.
    is_half = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return x.is_cpu and is_half


def gelu(x: Tensor) -> Tensor:
    """Apply GELU, in the tanh approximation that GPT-2 uses."""
    if is_cpu_bf16(x):
        return F.gelu(x)  # twice as fast, and never 0.0005 away: bf16 rounds 0.25 by more
    if is_cpu_fp32(x) and x.numel() > 16384:
        y: Tensor = _SigmoidGelu.apply(x)  # type: ignore[no-untyped-call]
        return y
    return F.gelu(x, approximate="tanh")


class _SigmoidGelu(torch.autograd.Function):
    """GPT-2's GELU, computed with a sigmoid, which on a CPU is several times as fast as tanh.

    The two are equal, since (1 + tanh u) / 2 = sigmoid 2u.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        """Return gelu(x), and save its derivative for the backward pass."""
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
        """Multiply the incoming gradient by GELU's saved derivative."""
        derivative: Tensor = ctx.saved_tensors[0]
        return grad * derivative


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and scale the rest up to keep the mean.

    On a CPU, one 64-bit draw decides four elements, so `p` is rounded to a multiple of 1/65,536.
    """
    if not is_cpu_fp32(x):
        return F.dropout(x, p)
    dropped = min(round(p * 2**16), 2**16 - 1)
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape).float()
    return x * draws.ge_(dropped - 2**15).mul_(2**16 / (2**16 - dropped))


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    """Compute scaled dot-product attention with the fastest kernel for this device.

    The tensors are (batch, head, time, size). `mask` is added to the scores, and None means the
    causal mask. `p` is the dropout probability of the attention weights.
    """
    group = q.shape[1] // k.shape[1]  # query heads for each key/value head
    # The CPU's fused kernel has no dropout, and in bf16 its backward pass is ten times too slow.
    trains_in_bf16 = is_cpu_bf16(q) and v.requires_grad and k.shape[-2] <= MAX_UNFUSED_CONTEXT
    is_unfused = trains_in_bf16 or (is_cpu_fp32(q) and (p > 0 or _is_faster_unfused(v)))
    # Of CUDA's fused kernels, only flash attention can read shared key/value heads.
    if group > 1 and (is_unfused or (q.is_cuda and not _has_flash(v, mask))):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    # A branch, since under torch.compile a length may be symbolic, and the kernel needs a bool.
    causal = True if mask is None and q.shape[-2] > 1 else False  # noqa: SIM210
    if is_unfused and causal:
        return _unfused_causal_attention(q, k, v, p)
    if is_unfused:
        return _unfused_attention(q, k, v, mask, p)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]  # fused kernels reject a mask with three axes
    # With a mask, cuDNN's kernel on an H100 gives NaN gradients for some lengths and scores.
    with sdpa_kernel(ALL_BUT_CUDNN) if q.is_cuda and mask is not None else nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout_p=p, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def _is_faster_unfused(v: Tensor) -> bool:
    """Return whether plain products beat the CPU's fused kernel in fp32, for these values."""
    # On one thread the two are level, and on longer sequences the scores outgrow the cache.
    return v.requires_grad and 32 < v.shape[-2] <= 128 and torch.get_num_threads() > 1


def attention_scores(q: Tensor, k: Tensor) -> Tensor:
    """Return the scaled scores q kᵀ / √size before masking, (batch, head, query, key)."""
    keys = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return torch.matmul(q * q.shape[-1] ** -0.5, keys.mT)


def attend_with_scores(scores: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    """Return softmax(scores + mask) v, with dropout `p`. A `mask` of None is the causal one."""
    if mask is None:
        queries, keys = scores.shape[-2:]
        mask = scores.new_full((queries, keys), -math.inf).triu(1 + keys - queries)
    weights = (scores.float() + mask).softmax(-1).to(v.dtype)
    values = v.repeat_interleave(scores.shape[1] // v.shape[1], dim=1)
    return (dropout(weights, p) if p else weights) @ values


def _unfused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    """Compute attention with separate matrix products and a softmax. None means no mask."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if scores.shape[-1] < _BF16_LANES:  # bf16 softmax is not vectorised on shorter rows
        scores = scores.float()
    weights = (scores if mask is None else scores.add_(mask)).softmax(-1)
    return (dropout(weights, p) if p else weights) @ v


def _unfused_causal_attention(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """Compute causal attention for a chunk of queries at a time, skipping the keys after it."""
    mask = q.new_full((q.shape[-2], k.shape[-2]), -math.inf).triu(1)
    if len(mask) <= _QUERY_CHUNK:
        return _unfused_attention(q, k.contiguous(), v.contiguous(), mask, p)
    k, v = k.contiguous(), v.contiguous()
    end, parts = 0, []
    for queries in q.split(_QUERY_CHUNK, dim=-2):
        start, end = end, end + queries.shape[-2]
        parts.append(
            _unfused_attention(queries, k[..., :end, :], v[..., :end, :], mask[start:end, :end], p)
        )
    return torch.cat(parts, dim=-2)


_BUILT_WITH_FLASH = torch.backends.cuda.is_flash_attention_available()
"""False in torch's wheels for Windows."""


def _has_flash(v: Tensor, mask: Tensor | None) -> bool:
    """Return whether CUDA's flash attention supports this dtype, mask and GPU."""
    fits = _BUILT_WITH_FLASH and v.dtype != torch.float32 and mask is None
    return fits and torch.cuda.get_device_properties(v.device).major >= 8


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return the logits x · weightᵀ, padding the vocabulary where a GPU is then faster."""
    vocabulary, width = weight.shape
    # In half precision, cuBLAS's fast kernels need a vocabulary that is a multiple of 8.
    is_worth_a_copy = x.numel() >= width * width  # which decoding a token is not
    if vocabulary % 8 and is_worth_a_copy and x.is_cuda and torch.is_autocast_enabled("cuda"):
        return padded_logits(x, weight)
    return F.linear(x, weight)


def padded_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return x · weightᵀ, computed with the vocabulary padded to a multiple of 64."""
    return F.linear(x, F.pad(weight, (0, 0, 0, -len(weight) % 64)))[..., : len(weight)]


IGNORE_INDEX = -100
"""A target that does not count in the loss, as in `F.cross_entropy`."""
_MIN_CHUNK_SIZE = 256
_CHUNK_LOGITS = 2**19
_UNDERFLOW = 80
"""Past this loss, fp32 cannot hold the probability, so its logarithm must be computed directly."""


def head_loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of `targets` under the logits x · weightᵀ."""
    x, targets = x.flatten(0, -2), targets.flatten()
    if uses_chunks(x):
        x, targets = drop_ignored(x, targets)
    if not (uses_chunks(x) and len(x)):
        return F.cross_entropy(logits(x, weight).float(), targets)
    if is_cpu_bf16(x):
        x = x.bfloat16()
    needs_grad = torch.is_grad_enabled()
    with torch.autocast("cpu", enabled=False):
        loss: Tensor = _ChunkedLoss.apply(x, weight, targets, needs_grad)  # type: ignore[no-untyped-call]
    return loss


def drop_ignored(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Remove the tokens whose target is `IGNORE_INDEX` from (token, width) and (token,)."""
    keep = targets != IGNORE_INDEX
    return (x, targets) if keep.all() else (x[keep], targets[keep])


def uses_chunks(x: Tensor) -> bool:
    """Return whether the loss on `x` is computed a chunk of tokens at a time, as on a CPU."""
    return is_cpu_fp32(x) or (is_cpu_bf16(x) and not torch.compiler.is_compiling())


def fused_chunk_size(vocab_size: int) -> int:
    """Return how many tokens' logits `head_loss` computes at once."""
    return max(_MIN_CHUNK_SIZE, _CHUNK_LOGITS // vocab_size)


def add_weight_gradient(
    total: Tensor, grad_logits: Tensor, x: Tensor, scale: float, is_first: bool
) -> None:
    """Add scale · grad_logitsᵀ x to `total` in place, or overwrite it for the first chunk."""
    if x.dtype == total.dtype:
        total.addmm_(grad_logits.T, x, beta=0 if is_first else 1, alpha=scale)
    else:
        (total.zero_() if is_first else total).add_(grad_logits.T @ x, alpha=scale)


class _ChunkedLoss(torch.autograd.Function):
    """The output layer and the cross-entropy in one, which never holds all the logits.

    With a large vocabulary, the logits dwarf the rest of the model in memory and time. So they are
    made a chunk of tokens at a time in one buffer, and each chunk is turned into its gradients at
    once: d loss / d logits = softmax − one-hot. The products are in the dtype of `x`, and the
    softmax and the sums always in fp32.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, needs_grad: bool) -> Tensor:
        """Return the mean loss. If `needs_grad`, also compute the gradients of `x` and `weight`."""
        count, size = len(x), fused_chunk_size(len(weight))
        losses = weight.new_empty(count, 1)
        if needs_grad:
            grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
            ctx.grads = (grad_x := torch.empty_like(x)), grad_weight
        buffer = x.new_empty(min(size, count), len(weight))
        weight = weight.to(x.dtype)
        for start in range(0, count, size):
            chunk = slice(start, start + size)
            inputs, chunk_targets = x[chunk], targets[chunk, None]
            product = torch.mm(inputs, weight.T, out=buffer[: len(inputs)])
            scores = product.float()  # the same memory, unless it is in bf16
            softmax = torch.softmax(scores, 1, out=scores)
            losses[chunk] = -softmax.gather(1, chunk_targets).log()
            if losses[chunk].max() > _UNDERFLOW:
                losses[chunk] = (
                    -F.linear(inputs, weight).float().log_softmax(1).gather(1, chunk_targets)
                )
            if needs_grad:
                error = product.copy_(softmax.scatter_(1, chunk_targets, -1.0, reduce="add"))
                grad_x[chunk].addmm_(error, weight, beta=0, alpha=1 / count)
                if grad_weight is not None:
                    add_weight_gradient(grad_weight, error, inputs, 1 / count, is_first=not start)
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        """Return the gradients that `forward` computed, scaled by the incoming one."""
        # Handed over rather than copied: the weight's gradient is as large as the embedding.
        (grad_x, grad_weight), ctx.grads = ctx.grads, None
        return (
            grad_x.mul_(grad),
            None if grad_weight is None else grad_weight.mul_(grad),
            None,
            None,
        )
