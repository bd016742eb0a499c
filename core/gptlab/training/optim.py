"""Optimizers and learning rate schedules: their specs, and GPT-2's AdamW and cosine."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.config.resolve import Config
from gptlab.model.context import END_OF_TRAINING
from gptlab.model.gpt import GPT
from gptlab.model.roles import FusedLinear, is_head, parameter_slices, role_of, walk_modules
from gptlab.support.errors import GptlabError
from gptlab.training.optimizer_modifiers import ModifiedOptimizer, has_modes


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """What an optimizer's builder receives: the parameters by kind, and the run's settings.

    The schedule scales each parameter group's own initial learning rate, so those may differ.
    """

    matrices: Mapping[nn.Parameter, list[int]]
    """The weights of hidden linear layers, each with the row counts of the parts fused in it."""
    tables: list[nn.Parameter]
    """Embeddings, the head, and every other parameter that decays."""
    vectors: list[nn.Parameter]
    """Gains and biases, which do not decay."""
    lr: float
    betas: tuple[float, float]
    weight_decay: float
    dtype: torch.dtype = torch.float32
    """The dtype of the run's matrix products. Parameters and gradients are always in fp32."""
    steps: int = END_OF_TRAINING.steps
    """The number of steps in the whole run."""


def adamw(spec: OptimizerSpec) -> torch.optim.Optimizer:
    """Adam with decoupled weight decay. Loshchilov and Hutter, arXiv 1711.05101."""
    groups = [
        {"params": [*spec.matrices, *spec.tables], "weight_decay": spec.weight_decay},
        {"params": spec.vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=spec.lr, betas=spec.betas, fused=True)


def build_optimizer(model: GPT, config: Config, dtype: torch.dtype = torch.float32) -> Any:
    """Sort the parameters into matrices, embeddings and vectors, and build the optimizer."""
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
        steps=model.clock.steps,
    )
    names = [variant.name for variant in config.registry.stack("optimizer", training.optimizer)]
    optimizer = config.build("optimizer", spec, names[0])
    _apply_lr_multipliers(optimizer, lr_multipliers(model))
    modifiers = {name: config.build("optimizer", spec, name) for name in names[1:]}
    return ModifiedOptimizer(optimizer, modifiers) if modifiers else optimizer


def lr_multipliers(model: GPT) -> dict[nn.Parameter, float]:
    """Return the factor by which the model's init multiplies each parameter's learning rate."""
    multipliers: dict[nn.Parameter, float] = {}
    for piece in parameter_slices(model):
        multiplier = model.init.rate(piece.as_weight(model.spec.vocab_size))
        if multipliers.setdefault(getattr(piece.module, piece.name), multiplier) != multiplier:
            raise GptlabError(
                f"{role_of(model.init).variant} gives {piece.part} its own learning rate, but it "
                "is one tensor with the other parts of its layer. Give them all the same."
            )
    return multipliers


def _apply_lr_multipliers(
    optimizer: torch.optim.Optimizer, multipliers: Mapping[nn.Parameter, float]
) -> None:
    """Scale the learning rates by `multipliers`, splitting parameter groups where they differ."""
    if set(multipliers.values()) <= {1}:
        return
    for group in [*optimizer.param_groups]:
        by_multiplier: dict[float, list[nn.Parameter]] = {}
        for parameter in group["params"]:
            by_multiplier.setdefault(multipliers.get(parameter, 1), []).append(parameter)
        original = dict(group)
        for index, (multiplier, parameters) in enumerate(by_multiplier.items()):
            changes = {"params": parameters, "lr": original["lr"] * multiplier}
            # A step decays by lr × weight_decay, which should stay as it was.
            if multiplier and original.get("weight_decay"):
                changes["weight_decay"] = original["weight_decay"] / multiplier
            if index == 0:
                group.update(changes)
            else:
                optimizer.add_param_group(original | changes)


class OptimizerModes:
    """Switches an optimizer that has train() and eval(), as schedule-free ones do, between them."""

    def __init__(self, optimizer: Any, parameters: Sequence[nn.Parameter]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._has_modes = has_modes(optimizer)
        self.training_weights: list[Tensor] = []
        """A copy of the training weights, while the model holds the evaluation weights."""
        if self._has_modes:
            optimizer.train()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the optimizer's evaluation weights into the model for the length of this block.

        Switching there and back would round the training weights, so they are restored from a copy.
        How often a run validates or saves then changes none of its bits.
        """
        if not self._has_modes or self.training_weights:
            yield
            return
        self.training_weights = [parameter.detach().clone() for parameter in self._parameters]
        self._optimizer.eval()
        try:
            yield
        finally:
            self._optimizer.train()
            with torch.no_grad():
                for parameter, values in zip(self._parameters, self.training_weights, strict=True):
                    parameter.copy_(values)
            self.training_weights = []


Schedule = Callable[[int], float]
"""Maps a step, counting from 1, to its learning rate as a fraction of the peak."""


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec:
    """What a learning rate schedule's builder receives."""

    steps: int
    warmup: int
    """Always fewer than `steps`, so that the schedule still ends at its minimum."""
    floor: float
    """The last step's learning rate, as a fraction of the peak."""


def cosine(spec: ScheduleSpec) -> Schedule:
    """A linear warm-up, then half a cosine. Loshchilov and Hutter, arXiv 1608.03983."""

    def lr_scale(step: int) -> float:
        """Return the learning rate at `step`, as a fraction of the peak."""
        if step <= spec.warmup:
            return step / spec.warmup
        progress = (step - spec.warmup) / (spec.steps - spec.warmup)
        return spec.floor + (1 - spec.floor) * (1 + math.cos(math.pi * progress)) / 2

    return lr_scale


def build_schedule(config: Config, steps: int) -> Schedule:
    """Build the configured learning rate schedule for a run of `steps` steps."""
    training = config.training
    floor = (training.min_lr or 0) / training.lr
    if training.warmup.endswith("%"):
        warmup = round(float(training.warmup[:-1]) / 100 * steps)
    else:
        warmup = int(training.warmup)
    spec = ScheduleSpec(steps=steps, warmup=min(warmup, steps - 1), floor=floor)
    schedule: Schedule = config.build("schedule", spec)
    return schedule
