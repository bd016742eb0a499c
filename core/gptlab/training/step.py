"""One training step: forward, backward, clip, update."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gptlab.config.resolve import Config
from gptlab.data.batches import Batch
from gptlab.model.context import END_OF_TRAINING
from gptlab.model.gpt import GPT
from gptlab.model.patching import OWN_METRIC, updated_modules
from gptlab.model.slots import Extras, Output
from gptlab.support.console import note
from gptlab.support.errors import first_line
from gptlab.support.seeds import seed_for
from gptlab.training.machine import DTYPES, Machine, micro_batch_size
from gptlab.training.optim import OptimizerModes, build_optimizer
from gptlab.training.optimizer_modifiers import ModifiedOptimizer
from gptlab.training.update import Measured, Update

with_gradients = torch.inference_mode(False)
"""A decorator that turns autograd on, in case the caller has left it off, as a notebook may."""


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass, on the device."""

    batch: Batch
    weight: float
    """Its fraction of the step's targets, over all ranks."""


class StepResult(NamedTuple):
    """What a step measured. It stays on the device, since reading it would make the host wait."""

    loss: Tensor
    """The cross-entropy alone. The ranks' values sum to the step's mean."""
    grad_norm: Tensor
    extras: Extras


def total_loss(output: Output[Tensor]) -> Tensor:
    """Return the loss to differentiate: the model's value plus its variants' auxiliary losses."""
    return sum(output.losses.values(), output.value)


class Trainer:
    """A model with its optimizer and loss scaler, wrapped for DDP and compiled if need be."""

    def __init__(
        self, model: GPT, config: Config, machine: Machine, steps: int = END_OF_TRAINING.steps
    ) -> None:
        self.model = model.to(machine.device)
        self.config, self.machine, self.steps = config, machine, steps
        model.set_step(0, steps)
        model.recompute_activations = config.machine.activation_checkpointing
        self.optimizer = build_optimizer(model, config, DTYPES[machine.precision])
        self._peak_lrs = [group["lr"] for group in self.optimizer.param_groups]
        self._parameters = list(model.parameters())
        self._updated_modules = updated_modules(model)
        self.modes = OptimizerModes(self.optimizer, self._parameters)
        # fp16 needs its gradients scaled up, or the small ones round to zero.
        self.scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
        # `model` stays unwrapped, so that checkpoints never depend on DDP or the compiler.
        self._ddp_model: Any = model
        if machine.ranks > 1:
            self._ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        self._forward = self._compile() if config.machine.compile else self._ddp_model
        self.is_compiled = self._forward is not self._ddp_model

    def step(
        self,
        step: int,
        micro_batches: Sequence[MicroBatch],
        lr_scale: float,
        before_clipping: Callable[[Tensor], None] = lambda norm: None,
    ) -> StepResult:
        """Take optimizer step number `step`, at `lr_scale` times the peak learning rate.

        `before_clipping` is called with the gradient norm while the gradients are still unclipped.
        """
        self.model.set_step(step, self.steps)
        loss, extras, measured = self._accumulate_gradients(step, micro_batches)
        for group, peak_lr in zip(self.optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_scale
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        before_clipping(norm)
        clip = self.config.training.grad_clip
        # A CPU can look at the norm for free, and so skip a pass over every gradient.
        if clip and not (norm.is_cpu and norm <= clip):
            torch.nn.utils.clip_grads_with_norm_(self._parameters, clip, norm)
        self._update(step, measured)
        return StepResult(loss, norm, extras)

    def _update(self, step: int, measured: Sequence[Measured]) -> None:
        """Step the optimizer, and then let each module that has an `on_update` change its state."""
        if isinstance(self.optimizer, ModifiedOptimizer):
            self.optimizer.step_number = step
            self._seed_ranks_alike("optimizer", step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for owner, module in enumerate(self._updated_modules):
            self._seed_ranks_alike("on_update", step, owner)
            with torch.no_grad():
                module.on_update(Update(step, self.steps, owner, measured, self.machine.ranks))

    def _accumulate_gradients(
        self, step: int, micro_batches: Sequence[MicroBatch]
    ) -> tuple[Tensor, Extras, list[Measured]]:
        """Run forward and backward on each micro-batch.

        Return the loss, the metrics to log, and each micro-batch's own metrics for `on_update`.
        """
        if not self.model.training:
            self.model.train()
        self.optimizer.zero_grad()
        losses, extras, measured = [], Extras(), []
        for index, (batch, weight) in enumerate(micro_batches):
            self.seed_dropout(step, index, self.machine.rank)
            is_last = index == len(micro_batches) - 1
            with nullcontext() if is_last else self._no_sync():
                with self.machine.autocast():
                    output: Output[Tensor] = self._forward(*batch.args)
                loss = total_loss(output)
                # DDP averages over ranks, but the weights already sum to one over all of them.
                self.scaler.scale(loss * (weight * self.machine.ranks)).backward()
            losses.append(output.value.detach() * weight)
            measured.append((weight, output.metrics))
            logged = {k: v for k, v in output.metrics.items() if not k.startswith(OWN_METRIC)}
            extras.take(Output(loss, metrics={**output.losses, **logged}))
        return torch.stack(losses).sum(), extras, measured

    def micro_batches(self, batch: Batch, step_targets: int | None = None) -> list[MicroBatch]:
        """Split this rank's batch into micro-batches of --batch-size, and move them to the device.

        `step_targets` counts the step's targets over all ranks, and by default this batch's alone.
        With 0, the batch gets no weight.
        """
        if step_targets is None:
            step_targets = batch.target_count
        micro_batches = []
        # Short sequences go together, so that a micro-batch has about as many tokens as ever.
        per_sequence = max(1, self.config.model.context // batch.inputs.shape[1])
        for part in batch.split(self.config.training.batch_size * per_sequence):
            weight = part.target_count / step_targets if step_targets else 0.0
            if not weight:  # a mean over no targets is NaN, which a weight of 0 would not remove
                part = part._replace(mask=None)
            micro_batches.append(MicroBatch(part.map(self.machine.to_device), weight))
        return micro_batches

    def seed_dropout(self, step: int, micro_batch: int, rank: int) -> None:
        """Seed torch's generator for one micro-batch, so that no checkpoint needs its state."""
        self.machine.reseed(seed_for("dropout", self.config.training.seed, step, micro_batch, rank))

    def _seed_ranks_alike(self, *key: object) -> None:
        """Seed torch's generator, so that a hook's noise changes every rank's weights alike."""
        self.machine.reseed(seed_for(self.config.training.seed, *key))

    def _no_sync(self) -> AbstractContextManager[object]:
        """Skip the gradient all-reduce, for all but the last micro-batch."""
        return self._ddp_model.no_sync() if self.machine.ranks > 1 else nullcontext()

    def _compile(self) -> Any:
        """Return the model under torch.compile, or uncompiled with a notice if that fails."""
        shape = micro_batch_size(self.config.training), self.config.model.context + 1
        zeros = torch.zeros(shape, dtype=torch.long, device=self.machine.device)
        try:
            compiled = torch.compile(self._ddp_model.train())
            # Compiling is lazy, so one pass runs here, where a failure can still be survived.
            with self._no_sync():
                with self.machine.autocast():
                    output = compiled(*Batch.from_sequences(zeros).args)
                total_loss(output).backward()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # most often there is no C++ or Triton compiler
            reason = first_line(error)
            note(f"torch.compile failed, so this run continues without it: {reason}")
            return self._ddp_model
        finally:
            self.model.zero_grad()
        return compiled
