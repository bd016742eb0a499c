"""From hidden states to logits and to the training loss, a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gptlab.model import fast
from gptlab.model.context import Context
from gptlab.model.layers import Head
from gptlab.model.slots import Extras, Output, Spec


class CrossEntropy(nn.Module):
    """−ln softmax(logits)[target], for each row."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none")


def logits_of(head: nn.Module, hidden: Tensor) -> Tensor:
    """A head always gets (row, width), so that sampling and validation cannot differ."""
    logits: Tensor = Extras().take(head(hidden.reshape(-1, hidden.shape[-1])))
    return logits.view(*hidden.shape[:-1], -1)


@dataclass(frozen=True)
class Prediction:
    """What a loss is told about a batch."""

    hidden: Tensor
    """(batch, time, width): what the head reads."""
    targets: Tensor
    """(batch, time): the token after each."""
    context: Context
    """For any block of the loss's own."""
    _head: nn.Module
    _vocab_size: int

    def logits(self, hidden: Tensor) -> Tensor:
        """By the run's head, all at once."""
        return logits_of(self._head, hidden)

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The mean under the run's head, without holding all the logits."""
        return mean_loss(self._head, None, hidden, targets, self._vocab_size).value


def mean_loss(
    head: nn.Module, loss: nn.Module | None, hidden: Tensor, targets: Tensor, vocab_size: int
) -> Output[Tensor]:
    """Its value is always the plain cross-entropy. Its gradient is that of `loss`, if given."""
    if _is_plain(head, Head) and (loss is None or _is_plain(loss, CrossEntropy)):
        return Output(fast.head_loss(hidden, head.get_parameter("weight"), targets))

    def of_rows(rows: Tensor, wanted: Tensor) -> "Output[Tensor]":  # quoted for the compiler
        extras = Extras()
        logits = extras.take(head(rows)).float()
        if loss is None or _is_plain(loss, CrossEntropy):
            return extras.attach(F.cross_entropy(logits, wanted))
        reported = F.cross_entropy(logits.detach(), wanted)
        objective = extras.take(loss(logits, wanted)).mean()
        value = reported + (objective - objective.detach())
        return extras.attach(Output(value, metrics={"train/objective": objective}))

    rows, wanted = rearrange(hidden, "batch time width -> (batch time) width"), targets.flatten()
    if not rows.is_cpu or torch.compiler.is_compiling():  # as in fast.head_loss
        return of_rows(rows, wanted)
    return _in_chunks(of_rows, rows, wanted, fast.chunk_rows(vocab_size))


def copies_of_logits(head: nn.Module, loss: nn.Module, passes: float) -> float:
    """How many the backward pass needs kept, roughly, if the head is run so many times."""
    return passes * (1 if _is_plain(head, Head) else 2) + (not _is_plain(loss, CrossEntropy))


def _is_plain(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and not hasattr(module, "_is_wrapped")


def _in_chunks(
    mean: Callable[[Tensor, Tensor], Output[Tensor]], rows: Tensor, targets: Tensor, size: int
) -> Output[Tensor]:
    """Each chunk's logits are dropped, and made again in the backward pass."""
    if len(rows) <= size:
        return mean(rows, targets)
    chunks = [*zip(rows.split(size), targets.split(size), strict=True)]
    parts = [checkpoint(mean, *chunk, use_reentrant=False) for chunk in chunks]
    shares = [len(own) / len(rows) for own, _ in chunks]

    def total(values: list[Tensor]) -> Tensor:
        return torch.stack([v * share for v, share in zip(values, shares, strict=True)]).sum(0)

    return Output(
        total([part.value for part in parts]),
        {name: total([part.losses[name] for part in parts]) for name in parts[0].losses},
        {name: total([part.metrics[name] for part in parts]) for name in parts[0].metrics},
    )
