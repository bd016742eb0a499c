"""Keeping a launcher's slots full for as long as trials are wanted."""

import itertools
import math
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from gptlab import Run
from gptlab.config import DeviceConfig, Registry
from gptlab.support import note, show_progress
from gptlab.training import resolve_device
from gptlab_experiments.study.launch.job import LOG, NEW_ATTEMPT, Job, run_job
from gptlab_experiments.study.launch.worker import Worker
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial


class Running(Protocol):
    def is_running(self) -> bool: ...


class Launcher(Protocol):
    at_once: int | None
    """None for as many as there are."""
    poll_seconds: float

    def start(self, job: Job, slot: int) -> Running: ...

    def close(self) -> None:
        """Stop whatever still runs, in such a way that it can be resumed."""


@dataclass
class LocalLauncher:
    registry: Registry
    at_once: int | None
    poll_seconds: float = 0.03
    _workers: dict[int, Worker] = field(default_factory=dict)

    def start(self, job: Job, slot: int) -> Running:
        devices = gpus(job.settings["device"])
        worker = self._workers.setdefault(slot, Worker(self.registry.files))
        # The first card's, or each would choose its own.
        _, precision = resolve_device(
            DeviceConfig(job.settings["device"], job.settings["precision"])
        )
        worker.start(job.but(device=devices[slot % len(devices)], precision=precision))
        return worker

    def close(self) -> None:
        with ExitStack() as closing:
            for worker in self._workers.values():  # all save at once, and then each is waited for
                worker.ask_to_stop()
                closing.callback(worker.close)


def gpus(device: str) -> list[str]:
    """The devices that jobs asking for `device` take in turn."""
    count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    return [f"cuda:{index}" for index in range(count)] or [device]


@dataclass
class Scheduler:
    launcher: Launcher
    store: StudyStore
    seconds_for: Callable[[Trial], float | None]
    deadline: float = math.inf
    """On the monotonic clock."""
    planned: int | None = None
    """How many runs there are to train, if that is known."""
    trained: int = 0
    reused: set[str] = field(default_factory=set)
    """The keys of the trials that it did not have to train."""
    _ended: dict[str, Run | None] = field(default_factory=dict)
    _running: dict[int, tuple[Trial, Running]] = field(default_factory=dict)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def has_ended(self, trial: Trial) -> bool:
        is_news = trial.key not in self._ended and not self._is_running(trial)
        if is_news and (run := self.store.fetch(trial)):
            self._ended[trial.key] = run
            self.reused.add(trial.key)
        return trial.key in self._ended

    def is_reused(self, trial: Trial) -> bool:
        return self.has_ended(trial) and trial.key in self.reused

    def run_of(self, trial: Trial) -> Run | None:
        """None for a trial that failed, which is reported and costs the others nothing."""
        return self._ended[trial.key]

    def run(self, wanted: Callable[[], Iterable[Trial]]) -> None:
        """Until all that is `wanted` has ended, or the deadline. It is asked again as runs end."""
        with show_progress("Runs", self.planned) as advance:
            seen = self.trained
            while self._fill(wanted) and not self.is_late:
                while self.trained == seen and not self.is_late:
                    time.sleep(self.launcher.poll_seconds)
                    for slot, (_, process) in list(self._running.items()):
                        if not process.is_running():
                            self._report(self._running.pop(slot)[0])
                advance(self.trained - seen)
                seen = self.trained

    def _is_running(self, trial: Trial) -> bool:
        return any(trial.key == other.key for other, _ in self._running.values())

    def _fill(self, wanted: Callable[[], Iterable[Trial]]) -> bool:
        """Returns whether any trial is still wanted. Others that are running do not count."""
        is_waiting = False
        for trial in itertools.filterfalse(self.has_ended, wanted()):
            is_waiting = True
            if self.is_late or len(self._running) == self.launcher.at_once:
                break
            if _needs_this_process(trial):
                self._run_here(trial)
                break
            if not self._is_running(trial):
                slot = min(set(range(len(self._running) + 1)) - self._running.keys())
                self._running[slot] = trial, self.launcher.start(self._job(trial), slot)
        return is_waiting

    def _run_here(self, trial: Trial) -> None:
        try:
            run_job(self._job(trial), trial.config.registry)
        except Exception:
            note(traceback.format_exc())
        self._report(trial)

    def _job(self, trial: Trial) -> Job:
        settings = trial.config.settings | {"out": str(self.store.folder_of(trial).path)}
        settings["compile"] = bool(settings["compile"])  # the study decides this for all its arms
        settings["eval_every"] = trial.eval_every
        labels, seconds = self.store.labels(trial), self.seconds_for(trial)
        return Job(settings, labels, {**trial.inputs}, seconds, save_best=not trial.is_only_scored)

    def _report(self, trial: Trial) -> None:
        self._ended[trial.key] = run = self.store.fetch(trial)
        self.trained += 1
        number = f"{self.trained}/{self.planned}" if self.planned else self.trained
        outcome = _outcome(run, self.store.folder_of(trial).path / LOG)
        note(f"[{number}] {trial.label}, seed {trial.seed}: {outcome}")


def _needs_this_process(trial: Trial) -> bool:
    """A plugin with no source file cannot be loaded elsewhere."""
    registry = trial.config.registry
    origins = map(registry.origin, trial.config.variants)
    return registry.is_in_memory or any(origin.kind == "memory" for origin in origins)


def _outcome(run: Run | None, log: Path) -> str:
    if run:
        loss = run.outcome.val_loss
        return run.outcome.status if loss is None else f"loss {loss:.4f}"
    if not log.exists():
        return "failed"
    text = log.read_text(encoding="utf-8", errors="replace")
    lines = text.rpartition(NEW_ATTEMPT)[2].strip().splitlines()
    errors = [line for line in lines if line.startswith("error: ")]
    return f"failed, see {log}\n  {(errors or lines or [''])[-1]}"
