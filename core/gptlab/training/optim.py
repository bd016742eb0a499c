"""What the builders of optimizers and schedules are told, and GPT-2's AdamW and cosine."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.config.resolve import Config
from gptlab.model.gpt import GPT
from gptlab.model.roles import FusedLinear, is_head, parameter_slices, role_of, walk_modules
from gptlab.support.errors import GptlabError


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """The schedule scales each group's own starting rate, so groups may have different ones."""

    matrices: Mapping[nn.Parameter, list[int]]
    """The weights of hidden linear layers, each with the rows of the parts fused in it."""
    tables: list[nn.Parameter]
    """Embeddings, the head, and every other parameter that decays."""
    vectors: list[nn.Parameter]
    """Gains and biases, which do not decay."""
    lr: float
    betas: tuple[float, float]
    weight_decay: float
    dtype: torch.dtype = torch.float32
    """Of the run's matrix products. Parameters and their gradients are always in fp32."""


def adamw(spec: OptimizerSpec) -> torch.optim.Optimizer:
    """Adam with decoupled weight decay. Loshchilov and Hutter, arXiv 1711.05101."""
    groups = [
        {"params": [*spec.matrices, *spec.tables], "weight_decay": spec.weight_decay},
        {"params": spec.vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=spec.lr, betas=spec.betas, fused=True)


def build_optimizer(
    model: GPT, config: Config, dtype: torch.dtype = torch.float32
) -> torch.optim.Optimizer:
    matrices: dict[nn.Parameter, list[int]] = {}
    tables: list[nn.Parameter] = []
    vectors: list[nn.Parameter] = []
    seen: set[nn.Parameter] = set()
    for _, module, role in walk_modules(model):
        for parameter in module.parameters(recurse=False):
            if parameter in seen or not parameter.requires_grad:
                continue
            seen.add(parameter)
            is_linear = isinstance(module, nn.Linear)
            if parameter.ndim < 2 or (role.slot == "norm" and not is_linear):
                vectors.append(parameter)
            elif isinstance(module, FusedLinear):
                matrices[parameter] = list(module.parts.values())
            elif is_linear and not is_head(module, role, model.spec.vocab_size):
                matrices[parameter] = [len(parameter)]
            else:
                tables.append(parameter)
    training = config.training
    spec = OptimizerSpec(
        matrices=matrices,
        tables=tables,
        vectors=vectors,
        lr=training.lr,
        betas=training.betas,
        weight_decay=training.weight_decay,
        dtype=dtype,
    )
    built: torch.optim.Optimizer = config.build("optimizer", spec)
    _apply_lr_multipliers(built, lr_multipliers(model))
    return built


def lr_multipliers(model: GPT) -> dict[nn.Parameter, float]:
    """What the init multiplies each parameter's rate by."""
    rates: dict[nn.Parameter, float] = {}
    for piece in parameter_slices(model):
        rate = model.init.rate(piece.as_weight(model.spec.vocab_size))
        if rates.setdefault(getattr(piece.module, piece.name), rate) != rate:
            raise GptlabError(
                f"{role_of(model.init).variant} gives {piece.part} a rate of its own, but it is "
                "one tensor with the other parts of its layer. Give them all the same."
            )
    return rates


def _apply_lr_multipliers(
    optimizer: torch.optim.Optimizer, rates: Mapping[nn.Parameter, float]
) -> None:
    """A group whose rates differ is split."""
    if set(rates.values()) <= {1}:
        return
    for group in [*optimizer.param_groups]:
        by_rate: dict[float, list[nn.Parameter]] = {}
        for parameter in group["params"]:
            by_rate.setdefault(rates.get(parameter, 1), []).append(parameter)
        plain = dict(group)
        for index, (rate, parameters) in enumerate(by_rate.items()):
            changes = {"params": parameters, "lr": plain["lr"] * rate}
            if rate and plain.get("weight_decay"):  # a step's decay is the product of the two
                changes["weight_decay"] = plain["weight_decay"] / rate
            if index == 0:
                group.update(changes)
            else:
                optimizer.add_param_group(plain | changes)


class OptimizerModes:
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


Schedule = Callable[[int], float]
"""From an update's number, counting from 1, to its share of the peak rate."""


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec:
    steps: int
    warmup: int
    """Always fewer than `steps`, so that the schedule still ends at its minimum."""
    floor: float
    """The last update's share of the peak rate."""


def cosine(spec: ScheduleSpec) -> Schedule:
    """A linear warm-up, then half a cosine. Loshchilov and Hutter, arXiv 1608.03983."""

    def share(step: int) -> float:
        if step <= spec.warmup:
            return step / spec.warmup
        progress = (step - spec.warmup) / (spec.steps - spec.warmup)
        return spec.floor + (1 - spec.floor) * (1 + math.cos(math.pi * progress)) / 2

    return share


def build_schedule(config: Config, steps: int) -> Schedule:
    training = config.training
    floor = (training.min_lr or 0) / training.lr
    asked = training.warmup
    warmup = round(float(asked[:-1]) / 100 * steps) if asked.endswith("%") else int(asked)
    spec = ScheduleSpec(steps=steps, warmup=min(warmup, steps - 1), floor=floor)
    built: Schedule = config.build("schedule", spec)
    return built
