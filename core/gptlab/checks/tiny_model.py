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
from gptlab.config.schema import CORE_OPTIONS
from gptlab.data.batches import Batch
from gptlab.model.build import build_model
from gptlab.model.context import END_OF_TRAINING
from gptlab.model.gpt import GPT
from gptlab.model.patching import updated_modules
from gptlab.model.roles import parameter_slices
from gptlab.plugins.load import resolve_all
from gptlab.support.errors import GptlabError
from gptlab.support.seeds import generator_for
from gptlab.training.machine import Machine
from gptlab.training.optim import build_schedule
from gptlab.training.step import Trainer

TINY_VOCAB_SIZE = 61
TINY_SHAPE = {"layers": 2, "heads": 4, "width": 32, "context": 32}
CPU = Machine(torch.device("cpu"), "fp32", threads=1)


class CannotTellError(Exception):
    """A check found no fault, but could not have seen one. The message says why."""


OWN_NOISE = (
    "The model's outputs differ between two tries with one seed. Draw any noise from torch's "
    "default generator, and keep no state outside the model."
)


@dataclass(frozen=True)
class TinyModel:
    """The settings of a tiny GPT that contains a variant, with helpers to build and train it."""

    registry: Registry
    shape: Mapping[str, Any]
    choices: Mapping[str, Any]
    """The settings that select variants, and those variants' options."""
    variant: Variant
    """The variant that is being checked."""
    machine: Machine = CPU
    """The device for the check that compares with the CPU. Every other check runs on the CPU."""
    noise: float = 0.2
    """The standard deviation of the noise that `randomized` adds to the weights."""
    vocab_size: int = TINY_VOCAB_SIZE

    def config(self, **changes: Any) -> Config:
        """Return the tiny model's config, with some settings replaced by `changes`."""
        training = {"lr": 1e-2, "warmup": 2, "batch_size": 4}
        return resolve(
            [training, {**self.shape, **self.choices}, changes], self.registry, self.registry.owners
        )

    def without(self, variant: Variant) -> "TinyModel":
        """Return the same settings with `variant` removed from its slot."""
        choices = dict(self.choices)
        for key, value in self.choices.items():
            if value and self.registry.options[key].slot == variant.slot:
                choices[key] = join_choices(
                    *(c for c in parse_choices(value) if c.name != variant.name)
                )
        choices = {key: value for key, value in choices.items() if value != ""}
        return dataclasses.replace(self, choices=choices)

    def variants_in_use(self) -> list[Variant] | None:
        """Return the variants in the model, or None if it cannot be built in this shape."""
        try:
            given, registry = self.config().given, self.registry
            return resolve_all([given], registry, registry.owners, self.vocab_size).variants
        except Exception:
            return None

    def runs(self) -> bool:
        """Return whether the model gets through a forward pass in training."""
        try:
            with CPU.active(), fork_python_rng():
                self.initialised()(self.ids("inputs", 1), self.ids("targets", 1))
        except Exception:
            return False
        return True

    @functools.cached_property
    def context(self) -> int:
        """The model's sequence length."""
        return self.config().model.context

    def ids(self, key: str, batch_size: int = 4) -> Tensor:
        """Return random token ids as (batch, time). The same `key` gives the same ids."""
        return torch.randint(
            self.vocab_size, (batch_size, self.context), generator=generator_for("check", key)
        )

    def initialised(self, **changes: Any) -> GPT:
        """Build the model with its usual initial weights."""
        return build_model(self.config(**changes), self.vocab_size)

    def randomized(self, *noise_key: object, done: float = 1, **changes: Any) -> GPT:
        """Build the model, add Gaussian noise to its weights, and move it `done` of the way on.

        Initial weights make attention uniform and keep zeroed gates shut, which hides bugs. So does
        a schedule that has not begun. Another `noise_key` gives other noise.
        """
        model = self.initialised(**changes)
        for part in (each for each in parameter_slices(model) if not each.is_frozen):
            generator = generator_for("check", *part.key, *noise_key)
            part.values.add_(torch.randn(part.values.shape, generator=generator), alpha=self.noise)
        step, steps = max(1, round(done * END_OF_TRAINING.steps)), END_OF_TRAINING.steps
        model.set_step(step, steps)
        if updated_modules(model):
            self._run_updates(model, step, steps)
        return model

    def _run_updates(self, model: GPT, step: int, steps: int) -> None:
        """Take step number `step` without moving the weights, so that every `on_update` runs."""
        config = self.config(optimizer=CORE_OPTIONS["optimizer"].default)
        try:
            with CPU.active(), torch.enable_grad():
                trainer = Trainer(model, config, CPU, steps)
                batches = trainer.micro_batches(Batch.from_sequences(self.ids("update")))
                trainer.step(step, batches, lr_scale=0)
        except GptlabError:
            raise
        except Exception as error:  # which `overfit` raises again, with its line
            raise CannotTellError(f"A step raised {type(error).__name__}: {error}") from error
        model.zero_grad()

    def trainer(self, model: GPT, steps: int) -> Trainer:
        """Return a Trainer for a run of `steps` steps of `model` on the CPU."""
        return Trainer(model, self.config(), CPU, steps)

    def train(self, trainer: Trainer) -> float:
        """Train on one fixed batch for all the trainer's steps, and return the last loss."""
        steps, schedule = trainer.steps, build_schedule(self.config(), trainer.steps)
        batches = trainer.micro_batches(Batch.from_sequences(self.ids("train")))
        for step in range(1, steps + 1):
            result = trainer.step(step, batches, schedule(step))
            with trainer.modes.evaluating():  # as a validation may, after any step
                pass
        return float(result.loss)


@contextmanager
def fork_python_rng() -> Iterator[None]:
    """Restore Python's and NumPy's random state on exit. `Machine.active` restores torch's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def reseed(seed: int, machine: Machine = CPU) -> None:
    """Seed the global random generators of torch, Python and NumPy."""
    for each in (machine.reseed, random.seed, np.random.seed):
        each(seed)


@torch.no_grad()
def seeded_logits(model: GPT, ids: Tensor, seed: int = 0) -> Tensor:
    """Return the model's logits for `ids`, after seeding the global random generators."""
    reseed(seed)
    return model.logits(ids)


def differ(a: Tensor, b: Tensor, *, tolerance: float = 1e-4) -> bool:
    """Return whether two tensors differ by more than `tolerance`, which allows for rounding."""
    if a.isnan().any() and b.isnan().any():
        raise FloatingPointError("The outputs are NaN, so nothing can be learnt from them.")
    # A multiplier on the logits, as an init may bring, multiplies their rounding too.
    scale = max(1.0, a.nan_to_num(0, 0, 0).abs().max().item() / 8) if a.numel() else 1.0
    return not torch.allclose(a, b, rtol=0, atol=tolerance * scale)
