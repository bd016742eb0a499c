"""The launcher that sends a study's runs to a Slurm cluster, through submitit."""

import dataclasses
import os
import re
import secrets
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config import Registry
from gptlab.support import note
from gptlab_experiments.study.launch.job import Job
from gptlab_experiments.study.launch.slurm_settings import (
    LOCAL_WARNING_SECONDS,
    for_submitit,
    read_settings,
    warning_seconds,
)
from gptlab_experiments.study.launch.worker import Worker

_ATTEMPTS = 20
_QUEUE_SECONDS = 30
"""Between two calls of squeue, which a cluster's users share. A finished run needs none."""
_STOPPED_BY_SLURM = ("PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL")
_ENDED = (*_STOPPED_BY_SLURM, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE")
_STUCK = re.compile(r"Partition(Config|\w+Limit)|PerJob|Never|Invalid|BadConstraints")
"""Reasons for waiting that no amount of waiting removes."""


class Task:
    """What runs on the node: the same worker as at home."""

    def __init__(self, job: Job, plugins: Sequence[Path]) -> None:
        self.job, self._plugins = job, plugins
        self._worker: Worker | None = None

    def __call__(self) -> None:
        self._worker = Worker(self._plugins, forks=False)
        self._worker.start(self.job)
        while self._worker.is_running():
            time.sleep(0.2)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or a time-out, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self._worker:
            self._worker.close()
        if self.job.folder.has_ended():
            return None
        return DelayedSubmission(Task(self.job, self._plugins))


class SlurmLauncher:
    poll_seconds = 0.5

    def __init__(
        self, folder: Path, settings: str, registry: Registry, at_once: int | None
    ) -> None:
        try:
            import submitit
        except ImportError:
            raise GptlabError("--slurm needs submitit: pip install submitit") from None

        self._registry, self.at_once = registry, at_once
        self._submitted: list[_Submitted] = []
        # submitit unpickles what it finds in its folder, so it gets one that nobody has seen.
        own = folder.absolute() / "slurm" / secrets.token_hex(4)
        try:
            given = read_settings(settings)
            cluster = given.pop("cluster", "slurm")
            self._queue = _Queue() if cluster == "slurm" else None
            self._warning = warning_seconds(given) if self._queue else LOCAL_WARNING_SECONDS
            self._executor = submitit.AutoExecutor(own, cluster, slurm_max_num_timeout=_ATTEMPTS)
            self._executor.update_parameters(**for_submitit(given, self._warning))
        except (RuntimeError, ValueError, NameError, AssertionError) as error:
            raise GptlabError(f"--slurm {settings}: {error}") from error
        self.wants_gpu = any(
            ("gpu" in key and value != 0) or (key == "gres" and "gpu" in value)
            for key, value in given.items()
        )
        self.threads: int = given.get("cpus_per_task", given.get("cpus_per_gpu", 1))

    def start(self, job: Job, slot: int) -> "_Submitted":
        job = dataclasses.replace(job, warning_seconds=self._warning)
        task = Task(job.but(out=str(job.folder.path.absolute())), self._registry.files)
        self._submitted.append(_Submitted(self._executor, task, self._queue))
        return self._submitted[-1]

    def close(self) -> None:
        handles = [job.handle for job in self._submitted if not job.end()]
        if not self._queue:
            for handle in handles:
                handle.cancel(check=False)
        elif handles:  # in one call, so that a second Ctrl-C leaves none behind
            command = ["scancel", "--quiet", *(handle.job_id for handle in handles)]
            if _ask_slurm(command) is None:
                note(f"The study's jobs may still run. To stop them:\n  {shlex.join(command)}")


def _ask_slurm(command: Sequence[str]) -> str | None:
    """None if it fails."""
    # A user's own defaults for these commands would hide jobs from them.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    if clusters := env.get("SBATCH_CLUSTERS"):  # which sbatch alone reads
        env["SLURM_CLUSTERS"] = clusters
    try:
        return subprocess.check_output(command, env=env, errors="replace")
    except (OSError, subprocess.CalledProcessError):
        return None


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """A study may itself be a job, whose memory and CPUs its runs' srun would take for theirs."""
    is_inside = "SLURM_JOB_ID" in os.environ
    names = [name for name in os.environ if re.match(r"SLURM_(?!CONF|CLUSTERS|JWT)", name)]
    hidden = {name: os.environ.pop(name) for name in names if is_inside}
    try:
        yield
    finally:
        os.environ.update(hidden)


class _Queue:
    """The states of jobs, from squeue.

    submitit asks sacct, which needs accounting. It also takes a suspended job for ended, and one
    that pre-emption has cancelled for alive.
    """

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._asked, self._told = time.monotonic(), set[str]()

    def add(self, job_id: str) -> None:
        self._states[job_id] = "PENDING"

    def end_of(self, job_id: str) -> str | None:
        state = self._states.get(job_id, "UNKNOWN")  # Slurm forgets a job minutes after its end
        return state if state in (*_ENDED, "UNKNOWN") else None

    def refresh(self) -> None:
        if time.monotonic() < self._asked + _QUEUE_SECONDS:
            return
        flags = "--noheader", "--all", "--states=all", "--format=%i|%T|%r"
        answer = _ask_slurm(["squeue", f"--user={os.getuid()}", *flags])
        self._asked = time.monotonic()
        if answer is None:
            self._tell("squeue failed. Until it answers, a job that dies goes unnoticed.")
            return
        rows = re.findall(r"^(\d+)\|(\w+)\|(.*)", answer, re.MULTILINE)
        rows = [row for row in rows if row[0] in self._states]
        self._states = {job_id: state for job_id, state, _ in rows}
        for _, state, reason in rows:
            if state == "PENDING" and _STUCK.search(reason):
                self._tell(f"Slurm will not start the runs ({reason}). Stop, and change --slurm.")

    def _tell(self, news: str) -> None:
        if news not in self._told:
            self._told.add(news)
            note(news)


class _Submitted:
    def __init__(self, executor: Any, task: Task, queue: _Queue | None) -> None:
        self._executor, self._task, self._queue, self._attempts = executor, task, queue, 0
        self._folder = task.job.folder
        self._submit()

    def _submit(self) -> None:
        from submitit.core.utils import FailedJobError

        self._attempts += 1
        self._earlier_stop = self._stopped_at()
        try:
            with _outside_any_job():
                self.handle = self._executor.submit(self._task)
        except (FailedJobError, ValueError) as error:
            raise GptlabError(f"Slurm refused the job: {error}") from error
        if self._queue:
            self._queue.add(self.handle.job_id)

    def _stopped_at(self) -> int | None:
        is_stopped = self._folder.status() == "interrupted"
        return self._folder.summary.stat().st_mtime_ns if is_stopped else None

    def end(self) -> str | None:
        """How the job ended, once it has."""
        if not self._queue:
            return "COMPLETED" if self.handle.done() else None
        # A pre-empted job leaves a result too, although Slurm may yet requeue it.
        if self.handle.paths.result_pickle.exists() and self._folder.has_ended():
            return "COMPLETED"
        return self._queue.end_of(self.handle.job_id)

    def is_running(self) -> bool:
        if self._queue:
            self._queue.refresh()
        if not (end := self.end()):
            return True
        if self._folder.has_ended():
            return False
        # Slurm's SIGTERM can reach the run, which saves and ends, before any requeue.
        has_saved = self._stopped_at() not in (None, self._earlier_stop)
        goes_on = end in _STOPPED_BY_SLURM or (has_saved and end != "CANCELLED")
        if goes_on and self._attempts < _ATTEMPTS:
            note(f"{self._folder.path.name} was stopped by Slurm, and is submitted again.")
            self._submit()
            return True
        if end != "COMPLETED":  # or else the run has told its log why
            paths = self.handle.paths
            logs = [path for path in (paths.stderr, paths.stdout) if path.exists()]
            see = f" See {logs[0]}" if logs else ""
            self._task.job.log(f"\nerror: Slurm's job {self.handle.job_id} ended as {end}.{see}")
        return False
