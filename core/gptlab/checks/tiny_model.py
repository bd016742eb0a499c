"""The tiny model that a variant is checked in."""

import dataclasses
import functools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptlab.config.choices import join_choices, parse_choices
from gptlab.config.registry import Registry, Variant
from gptlab.config.resolve import Config, resolve
from gptlab.data.batches import Batch
from gptlab.model.build import build_model
from gptlab.model.gpt import GPT
from gptlab.model.roles import parameter_slices
from gptlab.plugins.load import resolve_all
from gptlab.support.seeds import generator_for
from gptlab.training.machine import Machine
from gptlab.training.optim import build_schedule
from gptlab.training.step import Trainer

TINY_VOCAB_SIZE = 61
TINY_SHAPE = {"layers": 2, "heads": 4, "width": 32, "context": 32}
CPU = Machine(torch.device("cpu"), "fp32", threads=1)


@dataclass(frozen=True)
class TinyModel:
    registry: Registry
    shape: Mapping[str, Any]
    choices: Mapping[str, Any]
    """The variants, and their options."""
    variant: Variant
    """The one that is being checked."""
    machine: Machine = CPU
    """For the check that compares it with the CPU. All others run there."""
    noise: float = 0.2

    def config(self, **changes: Any) -> Config:
        training = {"lr": 1e-2, "warmup": 2, "batch_size": 4}
        return resolve(
            [training, {**self.shape, **self.choices}, changes], self.registry, self.registry.owners
        )

    def without(self, variant: Variant) -> "TinyModel":
        """With the default, or the rest of its stack, wherever `variant` was chosen."""
        choices = dict(self.choices)
        for key, value in self.choices.items():
            if value and self.registry.options[key].slot == variant.slot:
                choices[key] = join_choices(
                    *(c for c in parse_choices(value) if c.name != variant.name)
                )
        choices = {key: value for key, value in choices.items() if value != ""}
        return dataclasses.replace(self, choices=choices)

    def built(self) -> list[Variant] | None:
        """The variants in use, or None if the model cannot be built in this shape."""
        try:
            return resolve_all([self.config().given], self.registry, self.registry.owners).variants
        except Exception:
            return None

    @functools.cached_property
    def context(self) -> int:
        return self.config().model.context

    def ids(self, key: str, rows: int = 4) -> Tensor:
        return torch.randint(
            TINY_VOCAB_SIZE, (rows, self.context), generator=generator_for("check", key)
        )

    def fresh(self, **changes: Any) -> GPT:
        return build_model(self.config(**changes), TINY_VOCAB_SIZE)

    def randomized(self, **changes: Any) -> GPT:
        """Initial weights make attention uniform and keep zeroed gates shut, which hides bugs."""
        model = self.fresh(**changes)
        for piece in parameter_slices(model):
            noise = torch.randn(piece.values.shape, generator=generator_for("check", *piece.key))
            piece.values.add_(noise, alpha=self.noise)
        return model

    def trainer(self, model: GPT) -> Trainer:
        return Trainer(model, self.config(), CPU)

    def train(self, trainer: Trainer, steps: int) -> float:
        """On one batch, again and again. Returns the last loss."""
        schedule = build_schedule(self.config(), steps)
        batches = trainer.micro_batches(Batch.from_sequences(self.ids("train")))
        updates = [trainer.step(step, batches, schedule(step)) for step in range(1, steps + 1)]
        return float(updates[-1].loss)


@contextmanager
def fork_python_rng() -> Iterator[None]:
    """torch's is restored by `Machine.active`."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def reseed(seed: int, machine: Machine = CPU) -> None:
    for each in (machine.reseed, random.seed, np.random.seed):
        each(seed)


@torch.no_grad()
def seeded_logits(model: GPT, ids: Tensor, seed: int = 0) -> Tensor:
    reseed(seed)
    return model.logits(ids)


def differ(a: Tensor, b: Tensor) -> bool:
    """By more than rounding, which changes with the shapes of a product."""
    # A multiplier on the logits, as an init may bring, multiplies their rounding too.
    scale = max(1.0, a.nan_to_num(0, 0, 0).abs().max().item() / 8) if a.numel() else 1.0
    return not torch.allclose(a, b, rtol=0, atol=1e-4 * scale, equal_nan=True)
