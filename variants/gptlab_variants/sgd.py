"""Stochastic gradient descent with momentum, to see what Adam is worth."""

from dataclasses import dataclass
from typing import Any

import torch

from gptlab import OptimizerSpec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    momentum: float = option(0.9, "Momentum.", at_least=0, below=1)


class Sgd(torch.optim.Optimizer):
    """m = μ m + g; W −= lr · (m + decay · W). Loshchilov and Hutter's SGDW, arXiv 1711.05101.

    Not torch's SGD, whose decay goes through the momentum and so is ten times as strong.
    """

    def __init__(self, spec: OptimizerSpec, options: Options) -> None:
        groups: list[dict[str, Any]] = [
            {"params": [*spec.matrices, *spec.tables], "weight_decay": spec.weight_decay},
            {"params": spec.vectors, "weight_decay": 0.0},
        ]
        super().__init__(groups, {"lr": spec.lr, "momentum": options.momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["speed"] = torch.zeros_like(weight)
                speed = state["speed"].mul_(group["momentum"]).add_(weight.grad)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(speed, alpha=group["lr"])


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("optimizer", "sgd", Sgd, Options)]
