"""A run's progress so far, and the metrics and summary that are made from it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from gptlab.training.evaluate import Score
from gptlab.training.machine import Machine
from gptlab.training.prepared import PreparedRun
from gptlab.training.step import StepResult
from gptlab.training.task_scores import MEAN_LOSS_KEY, TaskScores, by_name

AXES = ("step", "tokens", "flops", "seconds", "epoch")
"""The keys that every logged row has."""
Row = dict[str, float]
"""One line of metrics.jsonl."""
_CLEARLY_WORSE = 0.5
"""How many nats above an untrained model's loss count as having exploded."""


@dataclass
class Progress:
    """How far a run has come: all that a resume needs besides the weights and the optimizer."""

    step: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    """The training losses of the steps since the last logged row."""
    row: dict[str, float] | None = None
    """A step's metrics, held while its validation is running."""
    logged: dict[str, float] = field(default_factory=dict)
    """The latest value of every metric."""
    best_step: int | None = None
    best_val_loss: float | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    first_loss: float | None = None
    initial_val_loss: float | None = None
    """A fine-tune's validation loss at step 0."""
    source_val_loss: float | None = None
    """That of the model of --init-from itself, before any part of it was swapped."""
    skipped_steps: int = 0
    """In fp16, how many steps made no update because their gradients overflowed."""

    def restores_best(self, keep: str) -> bool:
        """Return whether, under --keep `keep`, ending now would restore earlier, better weights."""
        return keep == "best" and self.best_step not in (None, self.step)


class Stopwatch:
    """Adds the time spent training to `progress.seconds`."""

    def __init__(self, progress: Progress, machine: Machine) -> None:
        self._progress, self._machine = progress, machine
        self.start()

    def start(self) -> None:
        """Count time from now on, dropping any that has not been added yet."""
        self._started_at = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block, such as validation or saving, out of the training time."""
        self._machine.synchronize()
        self._progress.seconds += time.perf_counter() - self._started_at
        try:
            yield
        finally:
            self.start()


def has_exploded(loss: float, first_loss: float | None, vocab_size: int) -> bool:
    """Return whether a training loss is clearly worse than both a uniform guess and `first_loss`.

    This does not suit a validation loss, which gets as bad in a model that has memorised its text.
    """
    return loss > max(math.log(vocab_size), first_loss or 0) + _CLEARLY_WORSE


def training_row(
    prepared: PreparedRun, progress: Progress, result: StepResult, lr_scale: float, machine: Machine
) -> dict[str, float]:
    """Return the metrics to log for the latest step: loss, learning rate, speed and variants'."""
    batches, train = prepared.batches, prepared.corpus.train
    loss = sum(progress.losses) / len(progress.losses)
    tokens = batches.tokens_seen(progress.step)
    new_tokens = tokens - progress.logged.get("tokens", 0)
    new_seconds = progress.seconds - progress.logged.get("seconds", 0)
    row = {
        "step": progress.step,
        "tokens": tokens,
        "flops": float(prepared.flops_spent(progress.step)),
        "seconds": progress.seconds,
        "epoch": batches.epoch(progress.step),
        **Score(loss, len(train.tokens), train.bytes).metrics("train/"),
        "train/lr": prepared.config.training.lr * lr_scale,
        "train/grad_norm": result.grad_norm.item(),
        "perf/tokens_per_second": new_tokens / new_seconds,
        "perf/peak_memory_mb": machine.peak_memory() / 1e6,
    }
    if machine.precision == "fp16":
        row["perf/skipped_steps"] = progress.skipped_steps
    from_variants: dict[str, float] = {}
    for name, metric in result.extras.attach(None).metrics.items():
        for index, value in enumerate(metric.flatten().tolist()):
            from_variants[f"{name}/{index}" if metric.ndim else name] = value
    return row | {name: value for name, value in from_variants.items() if name not in row}


@dataclass(frozen=True)
class Summary:
    """A run's outcome, as summary.json stores it."""

    status: Literal["finished", "diverged", "interrupted", "failed"]
    steps: int
    tokens: int
    epochs: float
    params: int
    active_params: int
    flops_per_token: int
    trainable_params: int
    train_loss: float | None
    val_loss: float | None
    val_bpb: float | None
    best_val_loss: float | None
    best_step: int | None
    train_seconds: float
    tokens_per_second: float | None
    peak_memory_mb: float
    diverged_step: int | None = None
    diverged_module: str | None = None
    task_scores: TaskScores | None = None
    initial_val_loss: float | None = None
    source_val_loss: float | None = None


def summarise(prepared: PreparedRun, progress: Progress, status: str, machine: Machine) -> Summary:
    """Return the summary of a run that has ended with `status`."""
    tokens = prepared.batches.tokens_seen(progress.step)
    restores_best = progress.restores_best(prepared.config.training.keep)
    final = {}
    if status == "finished":
        final = progress.logged
        if restores_best:  # the mean loss is of the whole run, whichever weights it keeps
            final = progress.best_metrics | {k: final[k] for k in final.keys() & {MEAN_LOSS_KEY}}
    return Summary(
        status=cast(Any, status),
        steps=progress.step,
        tokens=tokens,
        epochs=prepared.epochs(progress.step),
        **vars(prepared.mean_cost(progress.step)),
        train_loss=final.get("train/eval_loss"),
        val_loss=final.get("val/loss"),
        val_bpb=final.get("val/bpb"),
        best_val_loss=progress.best_val_loss,
        best_step=progress.best_step,
        train_seconds=progress.seconds,
        tokens_per_second=tokens / progress.seconds if progress.seconds else None,
        peak_memory_mb=machine.peak_memory() / 1e6,
        initial_val_loss=progress.initial_val_loss,
        source_val_loss=progress.source_val_loss,
        task_scores=by_name(prepared.task, final) if prepared.task and final else None,
    )
