"""Keeping a launcher's slots full until every trial has ended."""

import dataclasses
import itertools
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from gptlab import Run
from gptlab.config import Registry
from gptlab.support import note, progress
from gptlab_experiments.study.arms import public_name
from gptlab_experiments.study.launch.worker import LOG, Job, Worker, run_job
from gptlab_experiments.study.trials import Ledger, Trial


class Running(Protocol):
    def is_running(self) -> bool: ...
    def ask_to_stop(self) -> None: ...
    def close(self) -> None: ...


class Launcher(Protocol):
    at_once: int | None
    """None for as many as there are."""
    poll_seconds: float

    def start(self, job: Job, slot: int) -> Running: ...


@dataclass
class LocalLauncher:
    registry: Registry
    at_once: int | None
    poll_seconds: float = 0.05

    def start(self, job: Job, slot: int) -> Running:
        devices = gpus(job.settings["device"])
        return Worker(job.but(device=devices[slot % len(devices)]), self.registry.files)


def gpus(device: str) -> list[str]:
    """The devices that jobs asking for `device` take in turn."""
    count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    return [f"cuda:{index}" for index in range(count)] or [device]


def run_trials(trials: Sequence[Trial], launcher: Launcher, ledger: Ledger) -> list[Run | None]:
    """None for a trial that fails, which is reported and costs the others nothing."""
    pending = {ledger.key(trial): trial for trial in trials if not ledger.run_of(trial)}.values()
    ended = itertools.count(1)

    def report(trial: Trial) -> None:
        outcome = _outcome(ledger.run_of(trial), ledger.place(trial).path / LOG)
        note(f"[{next(ended)}/{len(pending)}] {trial.label}, seed {trial.seed}: {outcome}")

    for trial in filter(_needs_this_process, pending):
        try:
            run_job(_job(trial, ledger), trial.config.registry)
        except Exception:
            note(traceback.format_exc())
        report(trial)
    waiting = deque(trial for trial in pending if not _needs_this_process(trial))
    slots = range(launcher.at_once or len(waiting))
    running: dict[int, tuple[Trial, Running]] = {}
    with progress("Runs", len(waiting)) as advance, ExitStack() as closing:
        try:
            while waiting or running:
                for slot in slots:
                    if slot not in running and waiting:
                        trial = waiting.popleft()
                        running[slot] = trial, launcher.start(_job(trial, ledger), slot)
                time.sleep(launcher.poll_seconds)
                for slot, (trial, process) in list(running.items()):
                    if not process.is_running():
                        running.pop(slot)[1].close()
                        report(trial)
                        advance(1)
        finally:
            for _, process in running.values():  # all save at once, and then each is waited for
                process.ask_to_stop()
                closing.callback(process.close)
    return [ledger.run_of(trial) for trial in trials]


def _needs_this_process(trial: Trial) -> bool:
    """A plugin with no source file cannot be loaded elsewhere."""
    registry = trial.config.registry
    origins = map(registry.origin, trial.config.variants)
    return registry.listens_in_memory or any(origin.kind == "memory" for origin in origins)


def _job(trial: Trial, ledger: Ledger) -> Job:
    config = trial.config
    shown = trial.arm.label if config.output.wandb_text else public_name(trial.arm.label)
    arm = shown + trial.label.removeprefix(trial.arm.label)
    labels = dataclasses.replace(
        config.labels, study=ledger.memory.name, study_phase=trial.phase, arm=arm
    )
    return Job(config.settings | {"out": str(ledger.place(trial).path)}, labels, {**trial.inputs})


def _outcome(run: Run | None, log: Path) -> str:
    if run:
        loss = run.outcome.val_loss
        return run.outcome.status if loss is None else f"loss {loss:.4f}"
    if not log.exists():
        return "failed"
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    errors = [line for line in lines if line.startswith("error: ")]
    return f"failed, see {log}\n  {(errors or lines or [''])[-1]}"
