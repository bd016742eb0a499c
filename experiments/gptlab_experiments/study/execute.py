"""Getting jobs done: in worker processes here, or through any other executor."""

import time
import traceback
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Protocol

from gptlab.config.variants import Registry
from gptlab.storage.folder import RunFolder
from gptlab.support.console import note, progress
from gptlab_experiments.study.jobs import Job
from gptlab_experiments.study.sharing import gpus
from gptlab_experiments.study.worker import LOG, Worker, run_job


class Executor(Protocol):
    def run(self, jobs: Sequence[Job]) -> Generator[Job, None, None]:
        """Yield each job as it ends, however it ends. Closing the generator stops the rest."""


class LocalExecutor:
    def __init__(self, registry: Registry, at_once: int) -> None:
        self._registry, self._at_once = registry, at_once

    def run(self, jobs: Sequence[Job]) -> Generator[Job, None, None]:
        waiting = list(jobs)
        running: dict[int, tuple[Job, Worker]] = {}
        try:
            while waiting or running:
                for slot in range(self._at_once):
                    if slot not in running and waiting:
                        job = waiting.pop(0)
                        running[slot] = job, self._start(job, slot)
                time.sleep(0.05)
                for slot, (job, worker) in list(running.items()):
                    if not worker.is_running():
                        running.pop(slot)[1].close()
                        yield job
        finally:
            with ExitStack() as stack:
                for _, worker in running.values():
                    worker.ask_to_stop()
                    stack.callback(worker.close)

    def _start(self, job: Job, slot: int) -> Worker:
        described = job.describe()
        devices = gpus(described["config"]["device"])
        described["config"]["device"] = devices[slot % len(devices)]
        return Worker(described, self._registry.files)


def execute(jobs: Sequence[Job], executor: Executor, registry: Registry) -> None:
    """A job that fails is reported, and costs the others nothing."""
    pending = [job for job in {job.folder: job for job in jobs}.values() if not job.is_done()]
    ended = 0

    def report(job: Job) -> None:
        nonlocal ended
        ended += 1
        note(f"[{ended}/{len(pending)}] {job.label}: {_outcome(job)}")

    for job in (job for job in pending if job.in_process):
        try:
            run_job(job.describe(), registry)
        except Exception:
            note(traceback.format_exc())
        report(job)
    if remote := [job for job in pending if not job.in_process]:
        with progress("Runs", len(remote)) as advance, closing(executor.run(remote)) as finished:
            for job in finished:
                report(job)
                advance(1)


def _outcome(job: Job) -> str:
    summary = RunFolder(job.folder).read_summary()
    if job.is_done():
        return (
            f"loss {summary['val_loss']:.4f}" if summary["val_loss"] is not None else job.status()
        )
    log = job.folder / LOG
    if not log.exists():
        return "failed"
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    errors = [line for line in lines if line.startswith("error: ")]
    return f"failed, see {log}\n  {(errors or lines or [''])[-1]}"
