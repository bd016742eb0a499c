"""The training loop that every experiment shares."""

import dataclasses
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gptlab.api.prepare import TRAIN_SAMPLE_TOKENS, Setup
from gptlab.data.batches import gather, share_of
from gptlab.events import Event, Listener, Logged, Noted, Stepped
from gptlab.storage.checkpoint import load_checkpoint, save_checkpoint, save_weights
from gptlab.storage.folder import RunFolder
from gptlab.support.errors import Interrupted
from gptlab.support.files import reading
from gptlab.training.evaluate import Evaluator, Score
from gptlab.training.optim import build_schedule
from gptlab.training.step import Batch, Trainer, Update

_UPTURN = 0.02
"""Nats above the best validation loss at which a rise is no longer noise."""


@dataclass
class Progress:
    """With the weights and the optimizer's state, all that a resume needs."""

    step: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    """Of the updates since the last logged row."""
    row: dict[str, float] | None = None
    """A row that still waits for its validation."""
    logged: dict[str, float] = field(default_factory=dict)
    """The latest value of every metric."""
    best_step: int | None = None
    best_val_loss: float | None = None


class DivergedError(Exception):
    pass


class Loop:
    def __init__(
        self, setup: Setup, trainer: Trainer, folder: RunFolder, stop: threading.Event
    ) -> None:
        self.setup, self.trainer, self.folder, self.stop = setup, trainer, folder, stop
        self.world, self.training = trainer.world, setup.config.training
        self.schedule = build_schedule(setup.config, setup.registry, setup.windows.steps)
        self.listeners: Sequence[Listener] = ()
        self.progress = Progress()
        if folder.checkpoint.exists():
            with reading(folder.checkpoint):
                self.progress = Progress(**load_checkpoint(folder.checkpoint, trainer))
        self._unread: list[Tensor] = []
        self._told_of_upturn = False
        self._lap_start = self._saved_at = time.perf_counter()

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    def run(self) -> None:
        """Train to the last step. Raises Interrupted, after saving, or DivergedError."""
        progress, steps = self.progress, self.setup.windows.steps
        self._lap_start = time.perf_counter()
        self._report()
        batches = self._load(progress.step + 1)
        while progress.step < steps:
            step = progress.step + 1
            update = self.trainer.update(step, batches, self.schedule(step))
            batches = self._load(step + 1)  # while a GPU is still busy with this one
            self._unread.append(update.loss)
            progress.step = step
            self.emit(Stepped(step))
            logs = step == 1 or self._is_due(self.training.log_every) or self._validates()
            if logs:
                with self._clock_stopped():
                    progress.row = self._training_row(update)
                self._report()
            if step < steps:
                self._save_if_due(ranks_meet=logs)
        self._check_weights()

    def _is_due(self, every: int) -> bool:
        return self.progress.step % every == 0 or self.progress.step == self.setup.windows.steps

    def _validates(self) -> bool:
        return self._is_due(self.training.eval_every or 1)

    def _load(self, step: int) -> list[Batch]:
        windows = self.setup.windows
        starts = windows.starts(step)
        own = share_of(starts, self.world.rank, self.world.size)
        # A rank with no window must still join the others' backward pass, with no weight.
        gathered = gather(self.setup.corpus.train.tokens, own or starts[:1], windows.context)
        return self.trainer.batches(gathered, len(starts) if own else 0)

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """Validation and saving are not training time."""
        self.setup.machine.synchronize()
        self.progress.seconds += time.perf_counter() - self._lap_start
        try:
            yield
        finally:
            self._lap_start = time.perf_counter()

    def _read_losses(self) -> None:
        if self._unread:
            self.progress.losses += self.world.sum(torch.stack(self._unread).tolist())
            self._unread.clear()
        if not all(map(math.isfinite, self.progress.losses)):
            raise DivergedError

    def _check_weights(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.trainer.model.parameters()):
            raise DivergedError

    def _training_row(self, update: Update) -> dict[str, float]:
        progress, windows, train = self.progress, self.setup.windows, self.setup.corpus.train
        self._read_losses()
        loss = sum(progress.losses) / len(progress.losses)
        progress.losses = []
        tokens = windows.tokens_seen(progress.step)
        lap_tokens = tokens - progress.logged.get("tokens", 0)
        lap_seconds = progress.seconds - progress.logged.get("seconds", 0)
        row = {
            "step": progress.step,
            "tokens": tokens,
            "flops": float(tokens * self.setup.cost.flops_per_token),
            "seconds": progress.seconds,
            "epoch": windows.seen(progress.step) / windows.count,
            **Score(loss, len(train.tokens), train.bytes).metrics("train/"),
            "train/lr": self.training.lr * self.schedule(progress.step),
            "train/grad_norm": update.grad_norm.item(),
            "perf/tokens_per_second": lap_tokens / lap_seconds,
            "perf/peak_memory_mb": self.setup.machine.peak_memory() / 1e6,
        }
        own: dict[str, float] = {}
        for name, metric in update.extras.attach(None).metrics.items():
            for index, value in enumerate(metric.flatten().tolist()):
                own[f"{name}/{index}" if metric.ndim else name] = value
        return row | {name: value for name, value in own.items() if name not in row}

    def _report(self) -> None:
        progress = self.progress
        if progress.row is None:
            return
        if self._validates():
            with self._clock_stopped():
                progress.row |= self._validate()
        row, progress.row = progress.row, None
        progress.logged |= row
        self.emit(Logged(row))

    def _validate(self) -> dict[str, float]:
        corpus, context = self.setup.corpus, self.setup.windows.context
        batch_size = self.training.batch_size

        def stop_if_asked(_: int) -> None:
            if self.stop.is_set() and self.world.size == 1:
                self._lap_start = time.perf_counter()
                self._save(then_stop=True)

        evaluator = Evaluator(
            self.trainer.model, self.setup.machine, context, batch_size, self.world, stop_if_asked
        )
        # The same evenly spaced windows every time, so that the gap to validation means something.
        whole = (len(corpus.train.tokens) - 1) // context
        wanted = min(whole, math.ceil(TRAIN_SAMPLE_TOKENS / context))
        starts = [index * whole // wanted * context for index in range(wanted)]
        sample = gather(corpus.train.tokens, starts, context).split(batch_size)
        metrics = {"train/eval_loss": evaluator.mean_loss(sample)[0]}
        if len(corpus.val.tokens) > (corpus.tokenizer is None):
            score = evaluator.score(corpus.val, corpus.tokenizer, self.training.eval_tokens)
            metrics |= score.metrics("val/")
        if not math.isfinite(metrics["train/eval_loss"] + metrics.get("val/loss", 0)):
            raise DivergedError
        if "val/loss" in metrics:
            self._keep_best(metrics["val/loss"])
        return metrics

    def _keep_best(self, loss: float) -> None:
        progress = self.progress
        if progress.best_val_loss is None or loss < progress.best_val_loss:
            progress.best_step, progress.best_val_loss = progress.step, loss
            if self.world.leads:
                save_weights(self.folder.best, self.trainer.model, progress.step)
            return
        is_clear = loss > progress.best_val_loss + _UPTURN
        if (is_clear or progress.step == self.setup.windows.steps) and not self._told_of_upturn:
            self._told_of_upturn = True
            self.emit(
                Noted(
                    f"Validation loss has turned upward, to {loss:.4f} from its best of "
                    f"{progress.best_val_loss:.4f} at step {progress.best_step}: the model may be "
                    "overfitting. The best weights are kept beside the last (--weights best)."
                )
            )

    def _save_if_due(self, ranks_meet: bool) -> None:
        interval, unit = self.training.checkpoint_interval()
        stop = late = False
        # Clocks and signals differ between ranks, so they decide together, when they meet anyway.
        if ranks_meet or self.world.size == 1:
            is_late = unit == "seconds" and time.perf_counter() - self._saved_at >= interval
            stop, late = map(bool, self.world.sum([self.stop.is_set(), is_late]))
        if stop or late or (unit == "steps" and self.progress.step % interval == 0):
            self._save(then_stop=stop)

    def _save(self, then_stop: bool) -> None:
        with self._clock_stopped():
            self._read_losses()
            self._check_weights()  # never replace a good checkpoint with a bad one
            if self.world.leads:
                self.folder.flush_metrics()
                state = dataclasses.asdict(self.progress)
                save_checkpoint(self.folder.checkpoint, self.trainer, state)
        self._saved_at = time.perf_counter()
        if then_stop:
            raise Interrupted

    def summary(self, status: str) -> dict[str, Any]:
        progress, setup = self.progress, self.setup
        tokens = setup.windows.tokens_seen(progress.step)
        final = progress.logged if status == "finished" else {}
        return {
            "status": status,
            "steps": progress.step,
            "tokens": tokens,
            "epochs": tokens / len(setup.corpus.train.tokens),
            **dataclasses.asdict(setup.cost),
            "train_loss": final.get("train/eval_loss"),
            "val_loss": final.get("val/loss"),
            "val_bpb": final.get("val/bpb"),
            "best_val_loss": progress.best_val_loss,
            "best_step": progress.best_step,
            "train_seconds": progress.seconds,
            "tokens_per_second": tokens / progress.seconds if progress.seconds else None,
            "peak_memory_mb": setup.machine.peak_memory() / 1e6,
        }
