"""Scheduling: starting trials in a launcher's free slots, for as long as a study wants more."""

import itertools
import math
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

import torch

from gptlab import Run
from gptlab.config import DeviceConfig
from gptlab.support import note, show_progress
from gptlab.training import is_available, resolve_device
from gptlab_experiments.study.launch.exclusive import must_train_here
from gptlab_experiments.study.launch.failure import read_failure
from gptlab_experiments.study.launch.job import LOG, Job, run_job
from gptlab_experiments.study.launch.worker import Worker
from gptlab_experiments.study.metrics import Metric, Scorer
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial


class JobHandle(Protocol):
    """A job that a launcher has started."""

    def is_running(self) -> bool:
        """Return whether the job is still queued or training."""


class Launcher(Protocol):
    """Starts jobs in other processes, here or on a cluster."""

    max_parallel: int | None
    """How many jobs may run at once, or None for no limit."""
    poll_seconds: float

    def start(self, job: Job, slot: int) -> JobHandle:
        """Start `job` without waiting for it. No other running job has the number `slot`."""

    def close(self) -> None:
        """Stop the jobs that still run, in such a way that they can be resumed."""


@dataclass
class LocalLauncher:
    """Runs jobs on this machine, with one worker process for each slot."""

    max_parallel: int | None
    poll_seconds: float = 0.03
    _workers: dict[int, Worker] = field(default_factory=dict)

    def prestart(self, trials: Sequence[Trial], seeds: int) -> None:
        """Start the workers that `trials` will need, unless some must train in this process."""
        if any(trial.needs_this_process or must_train_here(trial.config) for trial in trials):
            return
        for slot in range(min(self.max_parallel or 0, len(trials) * seeds)):
            self._workers[slot] = Worker()
            self._workers[slot].prestart(trials[0].config.machine.threads or 1)

    def start(self, job: Job, slot: int) -> JobHandle:
        """Start `job` in the slot's worker. The slots take the machine's GPUs in turn."""
        devices = expand_device(job.settings["device"])
        worker = self._workers.setdefault(slot, Worker())
        # The first GPU decides the precision, or each would choose its own.
        _, precision = resolve_device(
            DeviceConfig(job.settings["device"], job.settings["precision"])
        )
        worker.start(job.but(device=devices[slot % len(devices)], precision=precision))
        return worker

    def close(self) -> None:
        """Ask every worker to save its run and stop, and then wait for each."""
        with ExitStack() as stack:
            for worker in self._workers.values():
                worker.ask_to_stop()
                stack.callback(worker.close)


def expand_device(device: str) -> list[str]:
    """Return every usable CUDA device for "auto" or "cuda", and otherwise `device` alone."""
    # The count comes from the driver, which also counts cards that it is too old to let torch use.
    count = torch.cuda.device_count() if device in ("auto", "cuda") and is_available("cuda") else 0
    return [f"cuda:{index}" for index in range(count)] or [device]


@dataclass
class Scheduler:
    """Gets a run for each trial that is wanted, by reusing a stored one or by training it."""

    launcher: Launcher
    store: StudyStore
    estimate_seconds: Callable[[Trial], float | None]
    metric: Metric
    """The score that is printed as each run ends."""
    deadline: float = math.inf
    """The time on the monotonic clock at which to stop."""
    memory_limit: int | None = None
    """The bytes of resident memory past which a run is killed."""
    num_planned: int | None = None
    """How many runs there are to train, if that is known."""
    num_trained: int = 0
    reused: set[str] = field(default_factory=set)
    """The keys of the trials that did not have to be trained."""
    _ended: dict[str, Run | None] = field(default_factory=dict)
    _running: dict[int, tuple[Trial, JobHandle]] = field(default_factory=dict)

    @property
    def is_past_deadline(self) -> bool:
        return time.monotonic() > self.deadline

    def has_ended(self, trial: Trial) -> bool:
        """Return whether the trial has finished, diverged or failed, counting stored runs too."""
        if trial.key not in self._ended and not self._is_running(trial):
            run = self.store.fetch(trial)
            if run:
                self._ended[trial.key] = run
                self.reused.add(trial.key)
        return trial.key in self._ended

    def is_reused(self, trial: Trial) -> bool:
        """Return whether the trial has a stored run, and so needs no training."""
        return self.has_ended(trial) and trial.key in self.reused

    def ended_run(self, trial: Trial) -> Run | None:
        """Return the run of a trial that has ended, or None if it failed."""
        return self._ended[trial.key]

    def run(self, get_wanted: Callable[[], Iterable[Trial]]) -> None:
        """Train until every trial that `get_wanted` returns has ended, or until the deadline.

        `get_wanted` is called again whenever a run ends, and may then return other trials.
        """
        with show_progress("Runs", self.num_planned) as advance:
            counted = self.num_trained
            while self._fill_slots(get_wanted()) and not self.is_past_deadline:
                while self.num_trained == counted and not self.is_past_deadline:
                    time.sleep(self.launcher.poll_seconds)
                    self._poll()
                advance(self.num_trained - counted)
                counted = self.num_trained

    def _is_running(self, trial: Trial) -> bool:
        """Return whether one of the slots is running this trial."""
        return any(trial.key == other.key for other, _ in self._running.values())

    def _fill_slots(self, wanted: Iterable[Trial]) -> bool:
        """Start wanted trials in the free slots, and return whether any of them has yet to end."""
        is_waiting = False
        for trial in itertools.filterfalse(self.has_ended, wanted):
            is_waiting = True
            if self.is_past_deadline or len(self._running) == self.launcher.max_parallel:
                break
            holds_card = isinstance(self.launcher, LocalLauncher) and must_train_here(trial.config)
            if holds_card or trial.needs_this_process:
                self._run_in_this_process(trial)
                break
            if not self._is_running(trial):
                slot = min(set(range(len(self._running) + 1)) - self._running.keys())
                self._running[slot] = trial, self.launcher.start(self._make_job(trial), slot)
        return is_waiting

    def _poll(self) -> None:
        """Free the slot of each job that has ended, and record its outcome."""
        for slot, (trial, handle) in list(self._running.items()):
            if not handle.is_running():
                del self._running[slot]
                self._record_outcome(trial)

    def _run_in_this_process(self, trial: Trial) -> None:
        """Train the trial here and now. An exception is printed, and fails only this trial."""
        job = self._make_job(trial)
        try:
            run_job(job, trial.config.registry)
        except Exception as error:
            note(traceback.format_exc())
            job.log(f"\nerror: It raised {type(error).__name__}: {error}")
        self._record_outcome(trial)

    def _make_job(self, trial: Trial) -> Job:
        """Return the trial as plain data that another process can run."""
        settings = trial.config.settings | {"out": str(self.store.run_folder(trial).path)}
        settings["compile"] = bool(settings["compile"])  # the study decides this for all its arms
        settings["eval_every"] = trial.eval_every
        return Job(
            settings,
            self.store.labels(trial),
            dict(trial.inputs),
            self.estimate_seconds(trial),
            save_best=not trial.needs_only_final_score,
            plugins=tuple(map(str, trial.plugins)),
            memory_limit=self.memory_limit,
        )

    def _record_outcome(self, trial: Trial) -> None:
        """Record the run of a trial whose job has just ended, and print its score or its error."""
        run = self.store.fetch(trial)
        self._ended[trial.key] = run
        self.num_trained += 1
        if run:
            score = Scorer().score(run, self.metric)
            outcome = run.outcome.status if score is None else f"{self.metric.label} {score:.4f}"
        else:
            folder = self.store.run_folder(trial).path
            outcome = f"failed, see {folder / LOG}\n  error: {read_failure(folder)}"
        number = f"{self.num_trained}/{self.num_planned}" if self.num_planned else self.num_trained
        regime = f" ({trial.regime})" if trial.regime else ""
        note(f"[{number}] {trial.label}, seed {trial.seed}{regime}: {outcome}")
