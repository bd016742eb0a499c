"""The training loop that every experiment shares. It knows no paths, and only tells listeners."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from gptlab.events import Backpropagated, Ended, Event, Logged, Noted, Sampled, Started, Stepped
from gptlab.support.errors import GptlabError, Interrupted
from gptlab.training.closing import closing_sample
from gptlab.training.divergence import DivergedError, DivergenceMonitor
from gptlab.training.evaluate import Evaluator
from gptlab.training.optim import build_schedule
from gptlab.training.progress import PreparedRun, Progress, summarise, training_row
from gptlab.training.signals import RankVote, stop_requests
from gptlab.training.step import Batch, Trainer

_UPTURN = 0.02
"""Nats over the best validation loss that are no noise. At the end, a quarter of it is not."""


@dataclass(frozen=True)
class Keep:
    """An event for gptlab's own listeners: the updater's present state is worth storing."""

    kind: Literal["best", "last", "earlier", "checkpoint"]
    """With `earlier`, the model first goes back to its best weights, which become the run's."""
    progress: Progress


class Loop:
    def __init__(self, prepared: PreparedRun, trainer: Trainer, progress: Progress) -> None:
        self.prepared, self.trainer, self.progress = prepared, trainer, progress
        self.machine, self.training = trainer.machine, prepared.config.training
        self.steps = prepared.sampler.steps
        self.schedule = build_schedule(prepared.config, self.steps)
        self.listeners: list[Callable[[Event | Keep], None]] = []
        self.samples = True
        self.guard = DivergenceMonitor(prepared, trainer, progress)
        self._poll, self._told_of_upturn = RankVote(self.machine), False
        self._lap_start = self._saved_at = time.perf_counter()

    def run(self, started: Started) -> str:
        """Returns `finished` or `diverged`. On a signal it saves, and raises Interrupted."""
        status = "failed"
        with stop_requests() as self._stop, ExitStack() as stack:
            try:
                self._emit(started)
                self._train()
                stack.enter_context(self.trainer.modes.evaluating())
                goes_back = self.progress.goes_back(self.training.keep)
                self._emit(Keep("earlier" if goes_back else "last", self.progress))
                self.guard.check_last_loss()
                self._sample()
                status = "finished"
            except DivergedError:
                status = "diverged"
                self._explain_divergence()
            except KeyboardInterrupt:
                status = "interrupted"
                raise
            finally:
                self._end(status)
        return status

    def _train(self) -> None:
        progress = self.progress
        self._lap_start = time.perf_counter()
        self._report()
        batches = self._load(progress.step + 1)
        while progress.step < self.steps:
            step = progress.step + 1
            rate = self.schedule(step)
            logs = step == 1 or self._is_due(step, self.training.log_every) or self._validates(step)
            event = Backpropagated(step, batches[0].windows[:, :-1], {}) if logs else None
            update = self.trainer.update(step, batches, rate, partial(self._before_clipping, event))
            batches = self._load(step + 1)  # while a GPU is still busy with this one
            self.guard.record(step, rate, update)
            progress.step = step
            self._emit(Stepped(step))
            if event:
                with self._clock_stopped():
                    self.guard.read_losses()
                    row = training_row(self.prepared, progress, update, rate, self.machine)
                    progress.row = row | {k: v for k, v in event.metrics.items() if k not in row}
                    progress.losses = []
                self._report()
            if step < self.steps:
                self._save_if_due()
        self.guard.check_finite()

    def _before_clipping(self, event: Backpropagated | None, norm: Tensor) -> None:
        if event or self.machine.reads_without_stalling:
            self.guard.check_gradients(norm)
        if event:
            with self._clock_stopped():
                self._emit(event)

    def _emit(self, event: Event | Keep) -> None:
        for listener in self.listeners:
            listener(event)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.steps

    def _validates(self, step: int) -> bool:
        return self._is_due(step, self.training.eval_every or 1)

    def _load(self, step: int) -> list[Batch]:
        machine = self.machine
        return self.trainer.batches(*self.prepared.share(step, machine.rank, machine.ranks))

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """Validation and saving are not training time."""
        self.machine.synchronize()
        self.progress.seconds += time.perf_counter() - self._lap_start
        try:
            yield
        finally:
            self._lap_start = time.perf_counter()

    def _explain_divergence(self) -> None:
        with self._clock_stopped():
            for row in self.guard.unlogged_rows():
                self._emit(Logged(row))
            if self.listeners:
                self._emit(Noted(self.guard.explain()))

    def _report(self) -> None:
        progress = self.progress
        if progress.row is None:
            return
        if self._validates(progress.step):
            with self._clock_stopped(), self.trainer.modes.evaluating():
                progress.row |= self._validate()
        row, progress.row = progress.row, None
        progress.logged |= row
        self._emit(Logged(row))

    def _validate(self) -> dict[str, float]:
        def stop_if_asked(_: int) -> None:
            if self._stop.is_set() and self.machine.ranks == 1:
                self._lap_start = time.perf_counter()
                self._save(then_stop=True)

        shape = self.prepared.sampler.context, self.training.batch_size
        evaluator = Evaluator(self.trainer.model, self.machine, *shape, stop_if_asked)
        metrics = evaluator.validate(self.prepared.corpus, self.training.eval_tokens)
        if not math.isfinite(loss := metrics["train/eval_loss"] + metrics.get("val/loss", 0)):
            self.guard.check_finite(loss)
        if "val/loss" in metrics:
            self._keep_best(metrics)
        return metrics

    def _keep_best(self, metrics: dict[str, float]) -> None:
        progress, best, loss = self.progress, self.progress.best_val_loss, metrics["val/loss"]
        is_last = progress.step == self.steps
        if best is None or loss < best:
            progress.best_step, progress.best_val_loss = progress.step, loss
            progress.best_metrics = metrics
            self._emit(Keep("best", progress))
        elif self.training.keep == "best":
            if is_last:
                text = f"Validation was best at step {progress.best_step}, so those weights stand."
                self._emit(Noted(text))
        elif loss - best > _UPTURN / (4 if is_last else 1) and not self._told_of_upturn:
            self._told_of_upturn = True
            text = (
                f"Validation loss has turned upward, to {loss:.4f} from its best of {best:.4f} at "
                f"step {progress.best_step}: the model may be overfitting. The best weights are "
                "kept beside the last (--weights best)."
            )
            self._emit(Noted(text))

    def _save_if_due(self) -> None:
        interval, unit = self.training.checkpoint_interval()
        is_late = unit == "seconds" and time.perf_counter() - self._saved_at >= interval
        stop, late = self._poll(self._stop.is_set(), is_late)
        if stop or late or (unit == "steps" and self.progress.step % interval == 0):
            self._save(then_stop=stop)

    def _save(self, then_stop: bool) -> None:
        with self._clock_stopped():
            self.guard.read_losses()
            self.guard.check_finite()  # never replace a good checkpoint with a bad one
            self._emit(Keep("checkpoint", self.progress))
        self._saved_at = time.perf_counter()
        if then_stop:
            raise Interrupted(f"Saved at step {self.progress.step}.")

    def _sample(self) -> None:
        tokenizer = self.prepared.corpus.tokenizer
        if not (tokenizer and self.listeners and self.samples):
            return
        try:
            with self.machine.autocast():
                text = closing_sample(self.trainer.model, tokenizer, self.prepared)
            self._emit(Sampled(self.progress.step, text))
        except Exception as error:  # the losses stand without it
            reason = f"{type(error).__name__}: {error}"
            self._emit(Noted(f"Training finished, but the closing sample failed ({reason})."))

    def _end(self, status: str) -> None:
        """Every listener hears of the end, and a full disk does not hide why the run failed."""
        summary = summarise(self.prepared, self.progress, status, self.machine)
        event = Ended(vars(summary) | self.guard.summary)
        errors = []
        for listener in self.listeners:
            try:
                listener(event)
            except GptlabError as error:
                errors.append(error)
        if errors and status != "failed":
            raise errors[0]
