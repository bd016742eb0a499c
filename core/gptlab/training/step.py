"""One update: forward, backward, clip, step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gptlab.config.resolve import Config
from gptlab.model.gpt import GPT
from gptlab.model.slots import Extras, Output
from gptlab.support.console import note
from gptlab.support.seeds import seed_for
from gptlab.training.machine import DTYPES, Machine, micro_batch_size
from gptlab.training.modes import Modes
from gptlab.training.optim import build_optimizer


class Batch(NamedTuple):
    windows: Tensor
    """(window, context + 1), on the device."""
    weight: float
    """Its share of the update's windows, over all ranks."""


class StepResult(NamedTuple):
    """Left on the device: reading a value would make the host wait."""

    loss: Tensor
    """Cross-entropy alone. The ranks' values sum to the update's mean."""
    grad_norm: Tensor
    extras: Extras


class Trainer:
    def __init__(self, model: GPT, config: Config, machine: Machine) -> None:
        self.model = model.to(machine.device)
        self.config, self.machine = config, machine
        model.recompute_activations = config.machine.activation_checkpointing
        self.optimizer = build_optimizer(model, config, DTYPES[machine.precision])
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._parameters = list(model.parameters())
        self.modes = Modes(self.optimizer, self._parameters)
        # fp16 needs its gradients scaled up, or the small ones round to zero.
        self.scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
        # `model` stays plain, so that checkpoints never depend on these wrappers.
        self._shared: Any = model
        if machine.ranks > 1:
            self._shared = DistributedDataParallel(model, gradient_as_bucket_view=True)
        self._forward = self._compiled() if config.machine.compile else self._shared
        self.is_compiled = self._forward is not self._shared

    def _locally(self) -> AbstractContextManager[object]:
        """Within it, gradients are not exchanged between ranks."""
        return self._shared.no_sync() if self.machine.ranks > 1 else nullcontext()

    def _compiled(self) -> Any:
        """Compiling is lazy, so one pass is run here, where a failure can still be survived."""
        shape = micro_batch_size(self.config.training), self.config.model.context + 1
        windows = torch.zeros(shape, dtype=torch.long, device=self.machine.device)
        try:
            compiled = torch.compile(self._shared.train())
            with self._locally():
                with self.machine.autocast():
                    output = compiled(windows[:, :-1], windows[:, 1:])
                sum(output.losses.values(), output.value).backward()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # most often there is no C++ or Triton compiler
            reason = str(error).strip().partition("\n")[0]
            note(f"torch.compile failed, so this run goes on without it: {reason}")
            return self._shared
        finally:
            self.model.zero_grad()
        return compiled

    def batches(self, windows: Tensor, in_update: int) -> list[Batch]:
        """This rank's `windows` in batches. An update has `in_update` windows over all ranks."""
        parts = self.machine.to_device(windows).split(self.config.training.batch_size)
        return [Batch(part, len(part) / in_update if in_update else 0.0) for part in parts]

    def reseed(self, step: int, batch: int, rank: int) -> None:
        self.machine.reseed(seed_for("dropout", self.config.training.seed, step, batch, rank))

    def accumulate(self, step: int, batches: Sequence[Batch]) -> tuple[Tensor, Extras]:
        """Leave the mean gradient over the update's windows in the parameters."""
        if not self.model.training:
            self.model.train()
        self.optimizer.zero_grad()
        losses, extras = [], Extras()
        for index, (windows, weight) in enumerate(batches):
            self.reseed(step, index, self.machine.rank)
            with nullcontext() if index == len(batches) - 1 else self._locally():
                with self.machine.autocast():
                    output: Output[Tensor] = self._forward(windows[:, :-1], windows[:, 1:])
                total = sum(output.losses.values(), output.value)
                # DDP averages over ranks, and the weights already sum to one over all of them.
                self.scaler.scale(total * (weight * self.machine.ranks)).backward()
            losses.append(output.value.detach() * weight)
            logged = {name: loss.detach() for name, loss in output.losses.items()}
            extras.take(Output(total, metrics={**logged, **output.metrics}))
        return torch.stack(losses).sum(), extras

    def update(
        self,
        step: int,
        batches: Sequence[Batch],
        lr_scale: float,
        before_clipping: Callable[[Tensor], None] = lambda norm: None,
    ) -> StepResult:
        loss, extras = self.accumulate(step, batches)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * lr_scale
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        before_clipping(norm)
        clip = self.config.training.grad_clip
        # A CPU can look at the norm for free, and so skip a pass over every gradient.
        if clip and not (norm.is_cpu and norm <= clip):
            torch.nn.utils.clip_grads_with_norm_(self._parameters, clip, norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return StepResult(loss, norm, extras)
