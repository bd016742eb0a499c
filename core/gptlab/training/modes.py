"""Optimizers with `train()` and `eval()`, whose weights for scoring are not those they train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Modes:
    def __init__(self, optimizer: Any, parameters: Sequence[nn.Parameter]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._switches = all(callable(getattr(optimizer, n, None)) for n in ("train", "eval"))
        self.set_aside: list[Tensor] = []
        """The weights that are trained, while the model holds those that are scored."""
        if self._switches:
            optimizer.train()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switching there and back rounds, so the weights come back from a copy.

        How often a run validates or saves then changes none of its bits.
        """
        if not self._switches or self.set_aside:
            yield
            return
        self.set_aside = [parameter.detach().clone() for parameter in self._parameters]
        self._optimizer.eval()
        try:
            yield
        finally:
            self._optimizer.train()
            with torch.no_grad():
                for parameter, values in zip(self._parameters, self.set_aside, strict=True):
                    parameter.copy_(values)
            self.set_aside = []
