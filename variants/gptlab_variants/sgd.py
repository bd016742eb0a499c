"""Stochastic gradient descent with momentum, to see what Adam is worth."""

from dataclasses import dataclass
from typing import Any

import torch

from gptlab import OptimizerSpec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    momentum: float = option(0.9, "Momentum.", at_least=0, below=1)


class Sgd(torch.optim.SGD):
    """m = μ m + g; W −= lr · (m + decay · W). Loshchilov and Hutter's SGDW, arXiv 1711.05101."""

    def __init__(self, spec: OptimizerSpec, options: Options) -> None:
        # Not torch's weight_decay, which goes through the momentum and so is ten times as strong.
        groups: list[dict[str, Any]] = [
            {"params": [*spec.matrices, *spec.tables], "decay": spec.weight_decay},
            {"params": spec.vectors, "decay": 0.0},
        ]
        super().__init__(groups, lr=spec.lr, momentum=options.momentum)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group["decay"] else ():
                weight.mul_(1 - group["lr"] * group["decay"])
        return super().step(closure)


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("optimizer", "sgd", Sgd, Options)]
