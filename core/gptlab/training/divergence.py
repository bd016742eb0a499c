"""Detecting that a run has diverged, and finding the step and the module where it began."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gptlab.model.gpt import GPT
from gptlab.model.slots import Output
from gptlab.training.prepared import PreparedRun
from gptlab.training.progress import Progress, has_exploded, training_row
from gptlab.training.step import StepResult, Trainer, total_loss

_RECENT_STEPS = 20
_HUGE_RMS = 100
"""An activation RMS that a healthy model does not reach."""


class DivergedError(Exception):
    """Ends a run whose loss has exploded, or whose loss or weights are no longer finite."""


class Culprit(NamedTuple):
    """The module where a divergence began, and a phrase that says what it did."""

    module: str
    symptom: str


class NanTracer:
    """Traces a forward and backward pass to find the first module that produces NaN or infinity."""

    def __init__(self, model: GPT) -> None:
        self._model = model
        self._call_stack = ["head"]
        self._in_forward: Culprit | None = None
        self._in_backward: Culprit | None = None
        self._output_rms: dict[str, float] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Hook every module of the model, so that forward passes in this block are traced."""
        with ExitStack() as stack:
            for name, module in [*self._model.named_modules()][1:]:
                stack.enter_context(
                    module.register_forward_pre_hook(partial(self._before_module, name))
                )
                stack.enter_context(module.register_forward_hook(partial(self._after_module, name)))
            yield

    def trace_backward(self, total: Tensor) -> None:
        """Check the loss `total` and, if the forward pass was finite, trace the backward pass."""
        if not total.isfinite():
            self._in_forward = self._in_forward or Culprit(
                "head", "gives a loss that is NaN or infinite"
            )
        if self._in_forward:
            return
        named = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(total, [*named.values()], allow_unused=True)
        for name, gradient in reversed([*zip(named, gradients, strict=True)]):
            self._check_gradient(name.rpartition(".")[0], gradient)

    @property
    def first_nan(self) -> Culprit | None:
        """The first module that produced NaN or infinity, or None if none did."""
        return self._in_forward or self._in_backward

    @property
    def largest_output(self) -> Culprit:
        """The first module whose output was huge, or else the one whose output was largest."""
        huge = (name for name, size in self._output_rms.items() if size >= _HUGE_RMS)
        name = next(huge, max(self._output_rms, key=self._output_rms.__getitem__))
        return Culprit(name, f"gives values of size {self._output_rms[name]:.3g}")

    def _before_module(
        self, name: str, _: nn.Module, arguments: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """Check a module's input for NaN, and hook the gradient that it will pass back."""
        # No module has returned this NaN, so the module that is making this call produced it.
        if _has_nan_or_inf(arguments[:1]):
            self._in_forward = self._in_forward or Culprit(
                self._call_stack[-1], "computes NaN or infinity"
            )
        self._call_stack.append(name)
        if arguments and isinstance(arguments[0], Tensor) and arguments[0].requires_grad:
            copy = arguments[0].clone()  # so its gradient is only what comes through this module
            copy.register_hook(partial(self._check_gradient, name))
            return copy, *arguments[1:]
        return arguments

    def _after_module(self, name: str, module: nn.Module, arguments: Any, result: Any) -> None:
        """Check a module's output for NaN, record its RMS, and hook its gradient."""
        self._call_stack.pop()
        value, losses, _ = result if isinstance(result, Output) else Output(result)
        if isinstance(value, Tensor) and value.requires_grad:  # the caller makes this gradient
            value.register_hook(partial(self._check_gradient, self._call_stack[-1]))
        if _has_nan_or_inf([value, *losses.values()]):
            self._in_forward = self._in_forward or Culprit(name, "returns NaN or infinity")
        if isinstance(value, Tensor) and value.numel():
            size = value.detach().double().square().mean().sqrt().item()
            self._output_rms.setdefault(name, size if math.isfinite(size) else 0)

    def _check_gradient(self, name: str, gradient: Tensor | None) -> None:
        """Record module `name` as the culprit if `gradient` is the first that is not finite."""
        if gradient is not None and not gradient.isfinite().all():
            self._in_backward = self._in_backward or Culprit(
                name, "has a gradient that is NaN or infinite"
            )


def _has_nan_or_inf(values: object) -> bool:
    """Return whether any tensor in `values` holds NaN or +∞. Masks use −∞, so that is allowed."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return any(x.isnan().any() or x.isposinf().any() for x in tensors)


class DivergenceMonitor:
    """Watches a run's losses, gradients and weights, and raises DivergedError on every rank."""

    def __init__(self, prepared: PreparedRun, trainer: Trainer, progress: Progress) -> None:
        self._prepared, self._trainer, self._progress = prepared, trainer, progress
        self._recent: deque[tuple[int, float, StepResult]] = deque(maxlen=_RECENT_STEPS)
        self._unread_losses: list[Tensor] = []
        self._unread_norms: list[Tensor] = []
        self._saved_weights: dict[Tensor, Tensor] = {}
        self._nan_step: int | None = None
        self._explosion_step: int | None = None
        self._noticed_late = False
        """Whether the optimizer had already stepped on the NaN when it was noticed."""
        self.summary: dict[str, Any] = {}

    def record(self, step: int, lr_scale: float, result: StepResult) -> None:
        """Remember a finished step. If it made the weights NaN, restore them and raise."""
        saved, self._saved_weights = self._saved_weights, {}
        if saved and not self._has_finite_weights():  # unless the optimizer has skipped the step
            for weight, values in saved.items():
                weight.detach().copy_(values)
            self._nan_step = step
            raise DivergedError
        self._recent.append((step, lr_scale, result))
        self._unread_losses.append(result.loss)
        if self._trainer.scaler.is_enabled():
            self._unread_norms.append(result.grad_norm)

    def check_gradients(self, norm: Tensor) -> None:
        """Copy the weights if the gradient norm is not finite, so the step can be replayed."""
        # In fp16 an overflow is usual, and its step is skipped.
        if not (self._trainer.scaler.is_enabled() or math.isfinite(norm.item())):
            self._saved_weights = {
                each: each.detach().clone() for each in self._trainer.model.parameters()
            }

    def read_losses(self) -> None:
        """Copy the latest steps' losses from the device to the progress, and raise on a NaN.

        This makes the host wait for a GPU, so it is not done at every step.
        """
        progress, vocab_size = self._progress, self._prepared.corpus.vocab_size
        if not self._unread_losses:
            return
        losses = self._trainer.machine.sum(torch.stack(self._unread_losses).tolist())
        self._unread_losses.clear()
        if self._unread_norms:
            progress.skipped_steps += int((~torch.stack(self._unread_norms).isfinite()).sum())
            self._unread_norms.clear()
        progress.losses += losses
        for step, loss in enumerate(losses, start=progress.step + 1 - len(losses)):
            if step == 1:
                progress.first_loss = loss
            if not math.isfinite(loss):
                self._nan_step = step - 1 if self._had_nan_gradient(step - 1) else step
                self._noticed_late = True
                raise DivergedError
            if has_exploded(loss, progress.first_loss, vocab_size):
                self._explosion_step = self._explosion_step or step
            else:
                self._explosion_step = None

    def _had_nan_gradient(self, step: int) -> bool:
        """Return whether a recent `step` applied a NaN gradient. A loss scaler would skip it."""
        if self._trainer.scaler.is_enabled():
            return False
        return any(
            number == step and result.grad_norm.isnan() for number, _, result in self._recent
        )

    def check_finite(self, loss: float = 0) -> None:
        """Raise DivergedError unless `loss` and all the model's weights are finite."""
        if not (math.isfinite(loss) and self._has_finite_weights()):
            self._nan_step = self._progress.step
            raise DivergedError

    def _has_finite_weights(self) -> bool:
        return all(weight.isfinite().all() for weight in self._trainer.model.parameters())

    def check_last_loss(self) -> None:
        """Raise DivergedError if the run ended clearly worse than an untrained model."""
        logged, first = self._progress.logged, self._progress.first_loss
        last = logged["val/loss" if self._prepared.task else "train/eval_loss"]
        if has_exploded(last, first, self._prepared.corpus.vocab_size):
            raise DivergedError

    def unlogged_rows(self) -> Iterator[dict[str, float]]:
        """Yield a row of metrics for each step before the divergence that was not yet logged."""
        with suppress(DivergedError):
            self.read_losses()
        progress, machine = self._progress, self._trainer.machine
        losses = dict(enumerate(progress.losses, start=progress.step + 1 - len(progress.losses)))
        for step, lr_scale, result in self._recent:
            if math.isfinite(losses.get(step, math.nan)) and step != self._nan_step:
                at_step = dataclasses.replace(progress, step=step, losses=[losses[step]])
                row = training_row(self._prepared, at_step, result, lr_scale, machine)
                yield row | {"perf/tokens_per_second": row["tokens"] / row["seconds"]}
        if progress.row:
            yield progress.row

    def explain(self) -> str:
        """Return a message that names the step and the module where the run diverged.

        Both are also stored in `summary`.
        """
        step = self._nan_step or self._explosion_step or self._progress.step
        self.summary = {"diverged_step": step}
        if self._noticed_late and not self._has_finite_weights():
            return (
                f"The run diverged at step {step}. A GPU is checked only at logged steps, so "
                "the weights have changed since. With --log-every 1, gptlab can name the module."
            )
        tracer = NanTracer(self._trainer.model)
        with suppress(Exception):  # broken weights may break a plugin in any way
            self._replay(step, tracer)
        culprit = tracer.first_nan or (None if self._nan_step else tracer.largest_output)
        if not culprit:
            return f"The run diverged at step {step}, but not when its batch was run again."
        self.summary["diverged_module"] = culprit.module
        how = "" if self._nan_step else ", and ended worse than untrained"
        return f"The run diverged at step {step}{how}. First, {culprit.module} {culprit.symptom}."

    def _replay(self, step: int, tracer: NanTracer) -> None:
        """Run every rank's batch for `step` again under `tracer`, with the same dropout."""
        trainer, model = self._trainer, self._trainer.model.train()
        model.recompute_activations = False
        for rank in range(trainer.machine.ranks):
            rank_batch, _ = self._prepared.batches.read(step, rank, trainer.machine.ranks)
            for index, (batch, _) in enumerate(trainer.micro_batches(rank_batch)):
                trainer.seed_dropout(step, index, rank)
                with tracer.tracing(), trainer.machine.autocast():
                    output = model(*batch.args)
                tracer.trace_backward(total_loss(output))
                if tracer.first_nan or not self._nan_step:
                    return
