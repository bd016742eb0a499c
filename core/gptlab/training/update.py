"""`on_update`: letting a module change its own state, once after each optimizer step.

A forward pass is the wrong place for that, since it runs once for each micro-batch and rank, and
again under activation checkpointing. So the module returns what it measured, as metrics, and is
later given their total over the whole step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from gptlab.model.patching import own_metric
from gptlab.support.errors import GptlabError

Measured = tuple[float, Mapping[str, Tensor]]
"""A micro-batch's fraction of the step's targets, and its metrics."""


@dataclass(frozen=True)
class Update:
    """What a module's `on_update` receives. Its methods read a metric that the module returned.

    They cover every micro-batch on every rank, and every layer that shares the module.
    """

    step: int
    """The step that has just been taken, counting from 1."""
    steps: int
    _owner: int
    _measured: Sequence[Measured]
    _ranks: int

    def sum(self, name: str) -> Tensor:
        """Return the sum of a metric, such as a count of tokens, over the whole step."""
        # A rank with no sequence of its own runs one with no weight.
        return self._reduce(name, lambda weight, by_layer: by_layer.sum(0) * (weight > 0), "sum")

    def mean(self, name: str) -> Tensor:
        """Return the mean of a metric, with each micro-batch weighted by its number of tokens."""
        return self._reduce(name, lambda weight, by_layer: by_layer.float().mean(0) * weight, "sum")

    def max(self, name: str) -> Tensor:
        """Return the largest value of each entry of a metric in the whole step."""
        return self._reduce(name, lambda _, by_layer: by_layer.amax(0), "max")

    def _reduce(self, name: str, term: Callable[[float, Tensor], Tensor], how: str) -> Tensor:
        """Return the "sum" or the "max" of each micro-batch's `term`, over all ranks."""
        prefix, terms = own_metric(self._owner, name), []
        for weight, metrics in self._measured:
            by_layer = [value for key, value in metrics.items() if key.startswith(prefix)]
            if not by_layer:
                raise GptlabError(
                    f"on_update asks for the metric {name!r}, which its module did not return. "
                    "Return it from every forward pass in training, as Output(y, metrics=...)."
                )
            terms.append(term(weight, torch.stack(by_layer)))
        total = torch.stack(terms).sum(0) if how == "sum" else torch.stack(terms).amax(0)
        if self._ranks > 1:
            dist.all_reduce(total, dist.ReduceOp.SUM if how == "sum" else dist.ReduceOp.MAX)
        return total
