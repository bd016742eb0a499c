"""The training loop that every experiment shares: step, validate, log, save.

It knows no paths. It sends events to its listeners, and asks a checkpointer to save.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol

from torch import Tensor

from gptlab.events import (
    Backpropagated,
    Ended,
    Event,
    Listener,
    Logged,
    Noted,
    Sampled,
    Started,
    Stepped,
)
from gptlab.support.errors import GptlabError, Interrupted
from gptlab.training.divergence import DivergedError, DivergenceMonitor
from gptlab.training.optim import build_schedule
from gptlab.training.prepared import PreparedRun
from gptlab.training.progress import AXES, Progress, Row, Stopwatch, summarise, training_row
from gptlab.training.signals import RankVote, stop_requests
from gptlab.training.step import Trainer
from gptlab.training.validation import mean_loss_so_far, starting_metrics, validate

_OVERFITTING_RISE = 0.02
"""Nats above the best validation loss that are more than noise. At the last step, a quarter is."""


class Checkpointer(Protocol):
    """Saves a run's weights and state. Every rank calls it."""

    def save_checkpoint(self, progress: Progress) -> None:
        """Save everything that resuming the run needs."""

    def save_best(self, step: int) -> None:
        """Save the model's weights as the best so far."""

    def restore_best(self) -> None:
        """Load the best weights back into the model."""

    def save_final(self, step: int) -> None:
        """Save the model's weights as the run's result."""


class Loop:
    """Trains one run from `progress.step` to its last step."""

    def __init__(
        self,
        prepared: PreparedRun,
        trainer: Trainer,
        progress: Progress,
        checkpointer: Checkpointer,
        listeners: Sequence[Listener],
    ) -> None:
        self.prepared, self.trainer, self.progress = prepared, trainer, progress
        self.checkpointer, self.listeners = checkpointer, listeners
        self.machine, self.training = trainer.machine, prepared.config.training
        self.steps = prepared.batches.steps
        self.schedule = build_schedule(prepared.config, self.steps)
        self.monitor = DivergenceMonitor(prepared, trainer, progress)
        self.clock = Stopwatch(progress, self.machine)
        self._vote = RankVote(self.machine)
        self._saved_at = time.perf_counter()
        self._has_warned_of_overfitting = False

    def _train(self) -> None:
        """Run the remaining steps."""
        self.clock.start()
        if self.progress.row:  # the run was interrupted while it validated
            self._log(self._validate(self.progress.row))
        elif self.training.init_from and not self.progress.logged:
            self._log(self._validate(dict.fromkeys(AXES, 0)))
        for step in range(self.progress.step + 1, self.steps + 1):
            validates = self._is_due(step, self.training.eval_every or 1)
            logs = validates or step == 1 or self._is_due(step, self.training.log_every)
            row = self._step(step, logs)
            if validates:
                row = self._validate(row)
            if logs:
                self._log(row)
            if step < self.steps:
                self._save_if_due()
        self.monitor.check_finite()

    def _step(self, step: int, logs: bool) -> Row:
        """Take one training step. Return its metrics if it `logs`, and otherwise an empty row."""
        batch, step_targets = self.prepared.batches.read(
            step, self.machine.rank, self.machine.ranks
        )
        micro_batches = self.trainer.micro_batches(batch, step_targets)
        lr_scale = self.schedule(step)
        event = Backpropagated(step, micro_batches[0].batch.inputs, {}) if logs else None
        before_clipping = partial(self._before_clipping, event)
        result = self.trainer.step(step, micro_batches, lr_scale, before_clipping)
        self.monitor.record(step, lr_scale, result)
        self.progress.step = step
        self._emit(Stepped(step))
        if event is None:
            return {}  # reading the loss would make the host wait for a GPU
        with self.clock.paused():
            self.monitor.read_losses()
            row = training_row(self.prepared, self.progress, result, lr_scale, self.machine)
            self.progress.losses = []
        return row | {name: value for name, value in event.metrics.items() if name not in row}

    def _before_clipping(self, event: Backpropagated | None, grad_norm: Tensor) -> None:
        """Check the gradients for NaN, and at a logged step let the listeners look at them."""
        if event or self.machine.reads_without_stalling:
            self.monitor.check_gradients(grad_norm)
        if event:
            with self.clock.paused():
                self._emit(event)

    def _validate(self, row: Row) -> Row:
        """Return `row` with the validation metrics added, and save the weights if they are best."""

        def stop_if_requested(tokens: int) -> None:
            """Save a checkpoint and stop, if a signal has arrived during this validation."""
            if self._stop.is_set() and self.machine.ranks == 1:
                self.clock.start()  # so that saving counts none of this validation as training
                self._save(then_stop=True)

        self.progress.row = row  # so that it survives if the run stops in the middle
        with self.clock.paused(), self.trainer.modes.evaluating():
            metrics = validate(self.trainer.model, self.prepared, self.machine, stop_if_requested)
            if not self.progress.step:
                metrics |= starting_metrics(self.prepared, self.progress, metrics, self.machine)
                self.progress.initial_val_loss = metrics.get("val/loss")
            elif self.prepared.task:
                metrics |= mean_loss_so_far(self.progress, metrics, self.training.eval_every or 1)
            loss = metrics.get("train/eval_loss", 0) + metrics.get("val/loss", 0)
            if not math.isfinite(loss):
                self.monitor.check_finite(loss)
            if "val/loss" in metrics and self.progress.step:
                self._track_best(metrics)
        self.progress.row = None
        return row | metrics

    def _track_best(self, metrics: Row) -> None:
        """Save the weights if the validation loss is the lowest yet, or warn if it has risen."""
        progress, loss, best = self.progress, metrics["val/loss"], self.progress.best_val_loss
        if best is None or loss < best:
            progress.best_step, progress.best_val_loss = progress.step, loss
            progress.best_metrics = metrics
            self.checkpointer.save_best(progress.step)
            return
        allowed_rise = _OVERFITTING_RISE / 4 if progress.step == self.steps else _OVERFITTING_RISE
        is_overfitting = loss - best > allowed_rise and self.training.keep != "best"
        if is_overfitting and not self._has_warned_of_overfitting:
            self._has_warned_of_overfitting = True
            self._emit(
                Noted(
                    f"Validation loss has risen to {loss:.4f} from its lowest, {best:.4f} at step "
                    f"{progress.best_step}: the model may be overfitting. The best weights are "
                    "saved too (--weights best)."
                )
            )

    def _log(self, row: Row) -> None:
        """Send a row of metrics to the listeners."""
        self.progress.logged |= row
        self._emit(Logged(row))

    def _save_if_due(self) -> None:
        """Save a checkpoint if its interval has passed, or if a signal asks the run to stop."""
        interval, unit = self.training.checkpoint_interval()
        time_is_up = unit == "seconds" and time.perf_counter() - self._saved_at >= interval
        stop, time_is_up = self._vote(self._stop.is_set(), time_is_up)
        if stop or time_is_up or (unit == "steps" and self.progress.step % interval == 0):
            self._save(then_stop=stop)

    def _save(self, then_stop: bool) -> None:
        """Save a checkpoint, and raise Interrupted if `then_stop`."""
        with self.clock.paused():
            self.monitor.read_losses()
            self.monitor.check_finite()  # never replace a good checkpoint with a bad one
            self.checkpointer.save_checkpoint(self.progress)
        self._saved_at = time.perf_counter()
        if then_stop:
            raise Interrupted(f"Saved at step {self.progress.step}.")

    def run(self, started: Started, sample: Callable[[], str] | None) -> str:
        """Train to the end, and return "finished" or "diverged".

        `sample` generates the text that a finished run ends with. On Ctrl-C or SIGTERM the run
        saves a checkpoint and raises Interrupted. However it ends, the listeners get `Ended`.
        """
        status = "failed"
        with stop_requests() as self._stop, ExitStack() as stack:
            try:
                self._emit(started)
                self._train()
                stack.enter_context(self.trainer.modes.evaluating())
                self._save_final()
                self.monitor.check_last_loss()
                if sample:
                    self._emit_sample(sample)
                status = "finished"
            except DivergedError:
                status = "diverged"
                self._report_divergence()
            except KeyboardInterrupt:
                status = "interrupted"
                raise
            finally:
                self._emit_end(status)
        return status

    def _save_final(self) -> None:
        """Save the run's result: its last weights, or its best ones under --keep best."""
        step = self.progress.step
        if self.progress.restores_best(self.training.keep):
            step = self.progress.best_step or 0
            self._emit(
                Noted(
                    f"Keeping the weights from step {step}, which had the lowest validation loss."
                )
            )
            self.checkpointer.restore_best()
            self.trainer.model.set_step(step, self.steps)
        self.checkpointer.save_final(step)

    def _emit_sample(self, sample: Callable[[], str]) -> None:
        """Send a generated text to the listeners. If that fails, the run has still finished."""
        try:
            with self.machine.autocast():
                text = sample()
            self._emit(Sampled(self.progress.step, text))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            self._emit(Noted(f"Training finished, but the final sample failed ({reason})."))

    def _report_divergence(self) -> None:
        """Log the last steps before the run diverged, and say which module went wrong first."""
        with self.clock.paused():
            for row in self.monitor.unlogged_rows():
                self._emit(Logged(row))
            if self.listeners:
                self._emit(Noted(self.monitor.explain()))

    def _emit_end(self, status: str) -> None:
        """Send the run's summary to every listener, even if one of them fails."""
        summary = summarise(self.prepared, self.progress, status, self.machine)
        event = Ended(vars(summary) | self.monitor.summary)
        errors = []
        for listener in self.listeners:
            try:
                listener(event)
            except GptlabError as error:
                errors.append(error)
        if errors and status != "failed":  # a full disk must not hide why the run failed
            raise errors[0]

    def _emit(self, event: Event) -> None:
        """Send `event` to every listener, in order."""
        for listener in self.listeners:
            listener(event)

    def _is_due(self, step: int, every: int) -> bool:
        """Return whether `step` is a multiple of `every`, or the last step."""
        return step % every == 0 or step == self.steps
