"""Faster forms of the functions that heads and losses apply to logits, in fp32 on a CPU.

An exponential of every logit costs as much as several cheap passes over them. torch takes one for
each cross-entropy, log-softmax and logsumexp, and another in the backward pass of each. Here they
all share one softmax.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlab.model.fast import IGNORE_INDEX

_MIN_TANH_INPUT = 2**-6
"""tanh by way of a sigmoid is off by up to 1e-7, which matters if every input is near zero."""
_SAMPLED_LOGITS = 256
_MAX_REST = 50
"""Nats. A sampled logit that is further below the largest has too imprecise a probability."""


class FastLogits:
    """Stands in for torch's functions on one tile's logits, (token, vocabulary)."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._normalizers: dict[tuple[Tensor, int], tuple[Tensor, Tensor]] = {}
        self._detached_from: dict[Tensor, Tensor] = {}

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return `func(*args, **kwargs)`, or None if there is no faster form of that call."""
        method = _METHODS.get(func)
        if not (method and args and args[0].dtype == torch.float32):
            return None
        is_logits = args[0].shape[1:] == (self._vocab_size,)
        return method(self, *args, **kwargs) if is_logits else None

    def _normalizer(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return ln Σ exp x for each row, as a constant shift and a rest, or None if it cannot."""
        source = x if x.requires_grad else self._detached_from.get(x, x)
        key = source, source._version  # which counts its edits in place
        if key not in self._normalizers:
            self._normalizers[key] = _LogSumExp.apply(source)  # type: ignore[no-untyped-call]
        shift, rest = self._normalizers[key]
        rest = rest if source is x else rest.detach()
        return (shift, rest) if rest.max() < _MAX_REST else None  # false of NaN too

    def detach(self, x: Tensor) -> Tensor:
        """Return `x` without its graph, and remember that the two can share a softmax."""
        detached = x.detach()
        self._detached_from[detached] = x
        return detached

    def logsumexp(
        self, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any
    ) -> Tensor | None:
        """Return ln Σ exp x over the vocabulary."""
        if dim not in (1, -1) or others or not (parts := self._normalizer(x)):
            return None
        total = parts[0] + parts[1]
        return total if keepdim else total.squeeze(1)

    def log_softmax(
        self, x: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 0, **others: Any
    ) -> Tensor | None:
        """Return x − ln Σ exp x over the vocabulary."""
        if dim not in (1, -1) or dtype or others or not (parts := self._normalizer(x)):
            return None
        return (x - parts[0]).add_(-parts[1])  # subtracting would negate a whole gradient

    def cross_entropy(
        self,
        x: Tensor,
        targets: Tensor,
        *,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
        **others: Any,
    ) -> Tensor | None:
        """Return `F.cross_entropy` for unweighted targets that are token ids, with none ignored."""
        has_ids = targets.dtype == torch.long and targets.shape == x.shape[:1]
        is_plain = reduction in ("mean", "none") and all(value is None for value in others.values())
        if not (has_ids and is_plain and 0 <= label_smoothing <= 1):
            return None
        if (targets == ignore_index).any() or not (parts := self._normalizer(x)):
            return None
        shift, rest = parts
        # A dense gradient for so few logits would take two more passes.
        losses = shift - x.gather(1, targets[:, None], sparse_grad=True)
        if label_smoothing:
            losses = losses.lerp(shift - x.sum(1, keepdim=True) / x.shape[1], label_smoothing)
        losses = (losses + rest).squeeze(1)
        return losses.mean() if reduction == "mean" else losses

    def tanh(self, x: Tensor, **others: Any) -> Tensor | None:
        """Return tanh x."""
        if others or not x.detach()[0].amax() > _MIN_TANH_INPUT:
            return None
        y: Tensor = _SigmoidTanh.apply(x)  # type: ignore[no-untyped-call]
        return y


_METHODS: dict[Any, Callable[..., Tensor | None]] = {
    F.cross_entropy: FastLogits.cross_entropy,
    Tensor.detach: FastLogits.detach,
    F.log_softmax: FastLogits.log_softmax,
    torch.log_softmax: FastLogits.log_softmax,
    Tensor.log_softmax: FastLogits.log_softmax,
    torch.logsumexp: FastLogits.logsumexp,
    Tensor.logsumexp: FastLogits.logsumexp,
    torch.tanh: FastLogits.tanh,
    Tensor.tanh: FastLogits.tanh,
}


class _LogSumExp(torch.autograd.Function):
    """ln Σ exp x = x_i − ln softmax(x)_i, for any i. This takes the largest of the first few."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return those two terms as (row, 1), and save the softmax, which is the sum's gradient."""
        ctx.softmax = softmax = x.softmax(1)
        shift, index = x[:, :_SAMPLED_LOGITS].max(1, keepdim=True)
        ctx.mark_non_differentiable(shift)
        return shift, -softmax.gather(1, index).log()

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> Tensor:
        """Multiply the saved softmax by the incoming gradient."""
        if torch.is_grad_enabled():
            raise NotImplementedError("The saved softmax has no graph for a second derivative.")
        # Handed over, so that autograd may add the logits' other gradients to it in place.
        softmax: Tensor = vars(ctx).pop("softmax")
        return softmax.mul_(grad).detach()


class _SigmoidTanh(torch.autograd.Function):
    """tanh x = 2 sigmoid 2x − 1, which on a CPU is over twice as fast as torch's tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        """Return tanh x, and save it for the backward pass."""
        y = (2 * x).sigmoid_()
        ctx.save_for_backward(torch.add(x.new_tensor(-1), y, alpha=2, out=y))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Multiply the incoming gradient by 1 − tanh² x."""
        grad_x: Tensor = torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)
        return grad_x
