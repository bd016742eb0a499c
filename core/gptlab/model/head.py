"""From hidden states to logits and to the training loss, a few rows at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from gptlab.model import fast
from gptlab.model.context import Context
from gptlab.model.layers import Head
from gptlab.model.slots import Extras, Output, Spec

K = TypeVar("K")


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
    """Its value is always the plain cross-entropy. Given `loss`, it has the gradient of that.

    The gradient includes the named terms, which are returned only to be logged.
    """
    if is_fused(head, loss):
        return Output(fast.head_loss(hidden, head.get_parameter("weight"), targets))

    def of_rows(rows: Tensor, wanted: Tensor) -> "Output[Tensor]":  # quoted for the compiler
        extras = Extras()
        logits = extras.take(head(rows)).float()
        if loss is None or _is_plain(loss, CrossEntropy):
            reported = objective = F.cross_entropy(logits, wanted)
        else:
            reported = F.cross_entropy(logits.detach(), wanted)
            objective = extras.take(loss(logits, wanted)).mean()
            extras.take(Output(objective, metrics={"train/objective": objective}))
        _, terms, metrics = extras.attach(objective)
        total = objective if loss is None else sum(terms.values(), objective)
        logged = {name: term.detach() for name, term in terms.items()}
        return Output(_with_gradient(reported, total), logged, metrics)

    rows, wanted = rearrange(hidden, "batch time width -> (batch time) width"), targets.flatten()
    size = rows_at_once(vocab_size, rows.shape[1])
    if not fast.is_chunked(rows) or len(rows) <= size:
        return of_rows(rows, wanted)
    return _in_chunks(of_rows, rows, wanted, size)


def is_fused(head: nn.Module, loss: nn.Module | None) -> bool:
    """GPT-2's own pair is computed as one, by `fast.head_loss`."""
    return _is_plain(head, Head) and (loss is None or _is_plain(loss, CrossEntropy))


def rows_at_once(vocab_size: int, width: int) -> int:
    """Few enough for malloc to reuse their memory, though each chunk makes a whole gradient."""
    return max(2**21 // vocab_size, width // 2, 1)


def copies_of_logits(head: nn.Module, loss: nn.Module, passes: float) -> float:
    """How many the backward pass needs kept, roughly, if the head is run so many times."""
    return passes * (1 if _is_plain(head, Head) else 2) + (not _is_plain(loss, CrossEntropy))


def _is_plain(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and not hasattr(module, "_is_wrapped")


def _with_gradient(value: Tensor, of: Tensor) -> Tensor:
    return value if of is value else value.detach() + (of - of.detach())


def _in_chunks(
    mean: Callable[[Tensor, Tensor], Output[Tensor]], rows: Tensor, targets: Tensor, size: int
) -> Output[Tensor]:
    """Each chunk is turned into its gradients at once, and nothing else of it is kept.

    Checkpointing would keep its graph, whose small nodes stop the heap from reusing the logits.
    """
    inputs = rows.detach().requires_grad_(rows.requires_grad)
    value, gradients = torch.zeros(()), dict[Tensor, Tensor]()
    losses, metrics = dict[str, Tensor](), dict[str, Tensor]()
    for start in range(0, len(rows), size):
        wanted = targets[start : start + size]
        part, share = mean(inputs[start : start + size], wanted), len(wanted) / len(rows)
        _add(gradients, _gradients(part.value), share)
        _add(losses, part.losses, share)
        _add(metrics, part.metrics, share)
        value += part.value.detach() * share
    # It has those gradients, since it is linear in each tensor.
    linear = [((rows if x is inputs else x) * slope).sum() for x, slope in gradients.items()]
    return Output(_with_gradient(value, sum(linear, value)), losses, metrics)


def _gradients(value: Tensor) -> dict[Tensor, Tensor]:
    """By every weight that it was made from, whichever module holds that."""
    nodes: list[Any] = [value.grad_fn] if value.grad_fn else []
    for node in nodes:
        nodes += dict.fromkeys(n for n, _ in node.next_functions if n and n not in nodes)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    with torch.autocast("cpu", enabled=False):
        found = torch.autograd.grad(value, leaves, materialize_grads=True) if leaves else ()
    return dict(zip(leaves, found, strict=True))


def _add(totals: dict[K, Tensor], parts: Mapping[K, Tensor], share: float) -> None:
    for key, part in parts.items():
        totals[key] = totals[key].add_(part, alpha=share) if key in totals else part * share
