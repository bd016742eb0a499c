"""From hidden states to logits and to the training loss, a chunk of tokens at a time."""

from contextlib import suppress
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from gptlab.model import fast
from gptlab.model.chunks import chunk_size, mean_over_chunks
from gptlab.model.context import Context
from gptlab.model.layers import Head
from gptlab.model.slots import Extras, Output, Spec
from gptlab.model.tiles import mean_over_tiles, uses_tiles


class CrossEntropy(nn.Module):
    """−ln softmax(logits)[target], for each token."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none")


def compute_logits(head: nn.Module, hidden: Tensor) -> Tensor:
    """Apply the output layer to hidden states of any shape (..., width)."""
    # A head always gets (token, width), so that it cannot treat sampling and validation apart.
    logits: Tensor = Extras().take(head(hidden.reshape(-1, hidden.shape[-1])))
    return logits.view(*hidden.shape[:-1], -1)


@dataclass(frozen=True)
class Prediction:
    """What a modifier of the loss gets to know about a batch."""

    hidden: Tensor
    """(batch, time, width): the final hidden states, which the head reads."""
    targets: Tensor
    """(batch, time): the next token at each position, or -100 where the batch masks it."""
    context: Context
    """For running a block that belongs to the loss."""
    _head: nn.Module
    _vocab_size: int

    def __post_init__(self) -> None:
        # A copy, so that a modifier that edits it in place changes no other's targets.
        object.__setattr__(self, "targets", self.targets.clone())

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the model's head to `hidden`, computing all the logits at once."""
        return compute_logits(self._head, hidden)

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy under the model's head, without holding all the logits."""
        if not targets.numel():  # a sampler's sequences may be too short to have any
            return hidden.float().sum()
        return mean_loss(self._head, None, hidden, targets, self._vocab_size).value


def mean_loss(
    head: nn.Module,
    loss: nn.Module | None,
    hidden: Tensor,
    targets: Tensor,
    vocab_size: int,
    mask: Tensor | None = None,
) -> Output[Tensor]:
    """Return the mean cross-entropy of the `targets` that `mask` selects, from hidden states.

    The value is always the plain cross-entropy, so that runs can be compared. Given a `loss`
    variant, the gradient is that variant's, its named terms included. Those are returned only to
    be logged.
    """
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    if mask is not None:
        hidden, targets = hidden[mask.flatten()], targets[mask.flatten()]
    if is_fused(head, loss):
        return Output(fast.head_loss(hidden, head.get_parameter("weight"), targets))

    def chunk_loss(hidden: Tensor, targets: Tensor) -> "Output[Tensor]":  # quoted for the compiler
        """Return the cross-entropy of one chunk of tokens, with the loss variant's gradient."""
        extras = Extras()
        # The head and the loss get copies, so what they do in place changes no other loss.
        logits = extras.take(head(hidden.clone())).float()
        if loss is None or _is_unmodified(loss, CrossEntropy):
            reported = objective = F.cross_entropy(logits, targets)
        else:
            reported = F.cross_entropy(logits.detach(), targets)
            objective = extras.take(loss(logits, targets.clone())).mean()
            extras.take(Output(objective, metrics={"train/objective": objective}))
        _, terms, metrics = extras.attach(objective)
        total = objective if loss is None else sum(terms.values(), objective)
        logged = {name: term.detach() for name, term in terms.items()}
        return Output(_straight_through(reported, total), logged, metrics)

    if not fast.uses_chunks(hidden):
        return chunk_loss(hidden, targets)
    hidden, targets = fast.drop_ignored(hidden, targets)
    if uses_tiles(vocab_size, len(hidden)):
        parts = nn.ModuleList([head] if loss is None else [head, loss])
        constants = [*parts.parameters(), *parts.buffers()]
        # Plain chunks work for every head and loss, and raise again any error that is its own.
        with suppress(Exception):
            return mean_over_tiles(chunk_loss, hidden, targets, constants, vocab_size)
    size = chunk_size(vocab_size, hidden.shape[1])
    if len(hidden) <= size:
        return chunk_loss(hidden, targets)
    return mean_over_chunks(chunk_loss, hidden, targets, size)


def is_fused(head: nn.Module, loss: nn.Module | None) -> bool:
    """Return whether these are GPT-2's own head and loss, which `fast.head_loss` does as one."""
    return _is_unmodified(head, Head) and (loss is None or _is_unmodified(loss, CrossEntropy))


def copies_of_logits(head: nn.Module, loss: nn.Module, passes: float) -> float:
    """Estimate how many logits tensors autograd saves if the head runs `passes` times."""
    per_pass = 1 if _is_unmodified(head, Head) else 2
    for_the_loss = 0 if _is_unmodified(loss, CrossEntropy) else 1
    return passes * per_pass + for_the_loss


def _is_unmodified(module: nn.Module, kind: type) -> bool:
    """Return whether `module` is exactly of class `kind`, with no modifier around its forward."""
    return type(module) is kind and not hasattr(module, "_is_patched")


def _straight_through(value: Tensor, gradient_of: Tensor) -> Tensor:
    """Return a tensor that equals `value` but has the gradient of `gradient_of`."""
    if gradient_of is value:
        return value
    return value.detach() + (gradient_of - gradient_of.detach())
