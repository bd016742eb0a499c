"""Averaging a loss over chunks of tokens, holding only one chunk's logits at a time.

Each chunk is turned into its gradients at once. Activation checkpointing would keep its graph,
whose small nodes stop the heap from reusing the logits' memory.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gptlab.model.slots import Output

K = TypeVar("K")
ChunkLoss = Callable[[Tensor, Tensor], Output[Tensor]]
"""A function from some tokens' hidden states and targets to their mean loss."""


def chunk_size(vocab_size: int, width: int) -> int:
    """Return how many tokens' logits `mean_over_chunks` should compute at once."""
    # Few enough for malloc to reuse their memory, but each chunk makes a whole weight gradient.
    return max(2**21 // vocab_size, width // 2, 1)


def mean_over_chunks(
    chunk_loss: ChunkLoss, hidden: Tensor, targets: Tensor, size: int
) -> Output[Tensor]:
    """Average `chunk_loss` over chunks of `size` tokens."""
    mean = RunningMean()
    inputs = mean.detach(hidden)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        output = chunk_loss(inputs[chunk], targets[chunk])
        mean.add(output, leaf_gradients(output.value), len(targets[chunk]) / len(hidden))
    return mean.result()


class RunningMean:
    """A weighted sum of chunks' losses, of their named terms and metrics, and of gradients."""

    def __init__(self) -> None:
        self._gradients: dict[Tensor, Tensor] = {}
        self.sources: dict[Tensor, Tensor] = {}
        """For each leaf that `detach` made, the tensor that it stands for."""
        self._value = torch.zeros(())
        self._losses: dict[str, Tensor] = {}
        self._metrics: dict[str, Tensor] = {}

    def detach(self, source: Tensor) -> Tensor:
        """Return `source` as a leaf, so that the graph behind it is differentiated only once."""
        leaf = source.detach().requires_grad_(source.requires_grad)
        self.sources[leaf] = source
        return leaf

    def add(
        self, output: Output[Tensor], gradients: Mapping[Tensor, Tensor], weight: float
    ) -> None:
        """Add `weight` times one chunk's output and its gradients."""
        _accumulate(self._gradients, gradients, weight)
        _accumulate(self._losses, output.losses, weight)
        _accumulate(self._metrics, output.metrics, weight)
        self._value += output.value.detach() * weight

    def add_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        """Backpropagate the gradient of `tensor`, and add what reaches the leaves of its graph."""
        # Through a view, which has a graph even if the tensor is itself a leaf.
        _accumulate(self._gradients, leaf_gradients(tensor.view_as(tensor), gradient), 1)

    def result(self) -> Output[Tensor]:
        """Return the sum, as a tensor whose backward pass gives the summed gradients."""
        tensors = [self.sources.get(leaf, leaf) for leaf in self._gradients]
        value = _WithGradients.apply(self._value, [*self._gradients.values()], *tensors)  # type: ignore[no-untyped-call]
        return Output(value, self._losses, self._metrics)


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to some tensors are already known."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        """Return `value`, and save the `gradients` of the `tensors`."""
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the saved gradients, scaled by the incoming one."""
        return None, None, *(gradient * grad for gradient in ctx.saved_tensors)


def leaf_gradients(output: Tensor, grad_output: Tensor | None = None) -> dict[Tensor, Tensor]:
    """Return the gradient of `output` for every leaf tensor in its graph, whoever owns that."""
    nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
    for node in nodes:  # the list grows as the graph is walked
        nodes += dict.fromkeys(n for n, _ in node.next_functions if n and n not in nodes)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    if not leaves:
        return {}
    with torch.autocast("cpu", enabled=False):
        gradients = torch.autograd.grad(output, leaves, grad_output, materialize_grads=True)
    return dict(zip(leaves, gradients, strict=True))


def _accumulate(totals: dict[K, Tensor], values: Mapping[K, Tensor], weight: float) -> None:
    """Add `weight` times each of `values` to the total under the same key."""
    for key, value in values.items():
        totals[key] = totals[key].add_(value, alpha=weight) if key in totals else value * weight
