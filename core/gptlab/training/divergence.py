"""Noticing that a run has gone wrong, and saying when and where."""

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
from gptlab.training.progress import PreparedRun, Progress, has_exploded, training_row
from gptlab.training.step import StepResult, Trainer, total_loss

_ROWS_KEPT = 20
_HUGE = 100
"""An RMS that a model which is learning does not reach."""


class DivergedError(Exception):
    pass


class Fault(NamedTuple):
    module: str
    symptom: str


class NanTracer:
    """Watches passes, and keeps the first sign of each kind."""

    def __init__(self, model: GPT) -> None:
        self._model, self._open = model, ["head"]
        self._forward: Fault | None = None
        self._backward: Fault | None = None
        self._sizes: dict[str, float] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in [*self._model.named_modules()][1:]:
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    def see_loss(self, total: Tensor) -> None:
        """Then the backward pass, if the forward one was sound."""
        if not total.isfinite():
            self._forward = self._forward or Fault("head", "gives a loss that is NaN or infinite")
        if self._forward:
            return
        named = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(total, [*named.values()], allow_unused=True)
        for name, gradient in reversed([*zip(named, gradients, strict=True)]):
            self._see_gradient(name.rpartition(".")[0], gradient)

    @property
    def broken(self) -> Fault | None:
        return self._forward or self._backward

    @property
    def loudest(self) -> Fault:
        """For a loss that is finite: the first whose output is huge, or else the largest."""
        huge = (name for name, size in self._sizes.items() if size >= _HUGE)
        name = next(huge, max(self._sizes, key=self._sizes.__getitem__))
        return Fault(name, f"gives values of size {self._sizes[name]:.3g}")

    def _enter(self, name: str, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # No module has returned it, so it was made by the one that is making this call.
        if _is_broken(arguments[:1]):
            self._forward = self._forward or Fault(self._open[-1], "computes NaN or infinity")
        self._open.append(name)
        if arguments and isinstance(arguments[0], Tensor) and arguments[0].requires_grad:
            own = arguments[0].clone()  # so its gradient is only what comes through this module
            own.register_hook(partial(self._see_gradient, name))
            return own, *arguments[1:]
        return arguments

    def _leave(self, name: str, module: nn.Module, arguments: Any, result: Any) -> None:
        self._open.pop()
        value, losses, _ = result if isinstance(result, Output) else Output(result)
        if isinstance(value, Tensor) and value.requires_grad:  # what its caller makes of it
            value.register_hook(partial(self._see_gradient, self._open[-1]))
        if _is_broken([value, *losses.values()]):
            self._forward = self._forward or Fault(name, "returns NaN or infinity")
        if isinstance(value, Tensor) and value.numel():
            size = value.detach().double().square().mean().sqrt().item()
            self._sizes.setdefault(name, size if math.isfinite(size) else 0)

    def _see_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.isfinite().all():
            self._backward = self._backward or Fault(name, "has a gradient that is NaN or infinite")


def _is_broken(values: object) -> bool:
    """−∞ passes, since a mask is made of it."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return any(x.isnan().any() or x.isposinf().any() for x in tensors)


class DivergenceMonitor:
    """Its checks raise DivergedError, on every rank alike."""

    def __init__(self, prepared: PreparedRun, trainer: Trainer, progress: Progress) -> None:
        self._prepared, self._trainer, self._progress = prepared, trainer, progress
        self._recent: deque[tuple[int, float, StepResult]] = deque(maxlen=_ROWS_KEPT)
        self._unread: list[Tensor] = []
        self._kept: dict[Tensor, Tensor] = {}
        self._broken_at: int | None = None
        self._exploded_at: int | None = None
        self._was_late = False
        """Whether an update was made from what had gone wrong."""
        self.summary: dict[str, Any] = {}

    def record(self, step: int, rate: float, update: StepResult) -> None:
        kept, self._kept = self._kept, {}
        if kept and not self._has_finite_weights():  # unless the optimizer has skipped the step
            for weight, values in kept.items():
                weight.detach().copy_(values)
            self._broken_at = step
            raise DivergedError
        self._recent.append((step, rate, update))
        self._unread.append(update.loss)

    def check_gradients(self, norm: Tensor) -> None:
        """Before an update that may ruin the weights, keep them to look at."""
        # In fp16 an overflow is usual, and its step is skipped.
        if not (self._trainer.scaler.is_enabled() or math.isfinite(norm.item())):
            self._kept = {each: each.detach().clone() for each in self._trainer.model.parameters()}

    def read_losses(self) -> None:
        """Into the progress. It makes the host wait for a GPU, so it is not done at every step."""
        progress, vocab_size = self._progress, self._prepared.corpus.vocab_size
        losses = (
            self._trainer.machine.sum(torch.stack(self._unread).tolist()) if self._unread else []
        )
        self._unread.clear()
        progress.losses += losses
        for step, loss in enumerate(losses, start=progress.step + 1 - len(losses)):
            progress.first_loss = loss if step == 1 else progress.first_loss
            if not math.isfinite(loss):
                is_scaled = self._trainer.scaler.is_enabled()
                earlier = [s for s, _, u in self._recent if s == step - 1 and u.grad_norm.isnan()]
                self._broken_at = step - 1 if earlier and not is_scaled else step
                self._was_late = True
                raise DivergedError
            is_high = has_exploded(loss, progress.first_loss, vocab_size)
            self._exploded_at = (self._exploded_at or step) if is_high else None

    def check_finite(self, loss: float = 0) -> None:
        """The weights, and a loss that they give."""
        if not (math.isfinite(loss) and self._has_finite_weights()):
            self._broken_at = self._progress.step
            raise DivergedError

    def _has_finite_weights(self) -> bool:
        return all(weight.isfinite().all() for weight in self._trainer.model.parameters())

    def check_last_loss(self) -> None:
        last, first = self._progress.logged["train/eval_loss"], self._progress.first_loss
        if has_exploded(last, first, self._prepared.corpus.vocab_size):
            raise DivergedError

    def unlogged_rows(self) -> Iterator[dict[str, float]]:
        """One for each of the last steps before it diverged."""
        with suppress(DivergedError):
            self.read_losses()
        progress, machine = self._progress, self._trainer.machine
        losses = dict(enumerate(progress.losses, start=progress.step + 1 - len(progress.losses)))
        for step, rate, update in self._recent:
            if math.isfinite(losses.get(step, math.nan)) and step != self._broken_at:
                then = dataclasses.replace(progress, step=step, losses=[losses[step]])
                row = training_row(self._prepared, then, update, rate, machine)
                yield row | {"perf/tokens_per_second": row["tokens"] / row["seconds"]}
        yield from filter(None, [progress.row])

    def explain(self) -> str:
        step = self._broken_at or self._exploded_at or self._progress.step
        self.summary = {"diverged_step": step}
        if self._was_late and not self._has_finite_weights():
            return (
                f"The run diverged at step {step}. A GPU is checked only at logged steps, so "
                "the weights have moved on; --log-every 1 would name the module."
            )
        witness = NanTracer(self._trainer.model)
        with suppress(Exception):  # broken weights may break a plugin in any way
            self._replay(step, witness)
        if not (blame := witness.broken or (None if self._broken_at else witness.loudest)):
            return f"The run diverged at step {step}, but not when its batch was run again."
        self.summary["diverged_module"] = blame.module
        how = "" if self._broken_at else ", and ended worse than untrained"
        return f"The run diverged at step {step}{how}. First, {blame.module} {blame.symptom}."

    def _replay(self, step: int, witness: NanTracer) -> None:
        """Every rank's batches, with the dropout that they had."""
        trainer, model = self._trainer, self._trainer.model.train()
        model.recompute_activations = False
        for rank in range(trainer.machine.ranks):
            whole, _ = self._prepared.get_batch(step, rank, trainer.machine.ranks)
            for index, (batch, _) in enumerate(trainer.micro_batches(whole)):
                trainer.seed_dropout(step, index, rank)
                with witness.watching(), trainer.machine.autocast():
                    output = model(*batch.args)
                witness.see_loss(total_loss(output))
                if witness.broken or not self._broken_at:
                    return
