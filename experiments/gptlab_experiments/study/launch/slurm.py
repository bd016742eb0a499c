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
from gptlab.support import note
from gptlab_experiments.study.launch.job import Job
from gptlab_experiments.study.launch.slurm_settings import (
    LOCAL_WARNING_SECONDS,
    parse_settings,
    to_submitit_parameters,
    warning_seconds,
)
from gptlab_experiments.study.launch.worker import Worker

_MAX_ATTEMPTS = 20
_QUEUE_SECONDS = 30
"""The least time between two calls of squeue, which all of a cluster's users depend on."""
_STOPPED_BY_SLURM = ("PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL")
_ENDED = (*_STOPPED_BY_SLURM, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE")
_STUCK_REASONS = re.compile(r"Partition(Config|\w+Limit)|PerJob|Never|Invalid|BadConstraints")
"""Slurm's reasons for a pending job that will never start."""


class Task:
    """The callable that submitit runs on a node, which starts the same worker as a local study."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._worker: Worker | None = None

    def __call__(self) -> None:
        """Run the job in a worker process, and wait for it to end."""
        self._worker = Worker(forks=False)
        self._worker.start(self.job)
        while self._worker.is_running():
            time.sleep(0.2)

    def checkpoint(self) -> Any:
        """Save and stop the run, and return a task to requeue, or None if the run has ended.

        submitit calls this when the job is pre-empted or reaches its time limit.
        """
        from submitit.helpers import DelayedSubmission

        if self._worker:
            self._worker.close()
        if self.job.folder.has_ended():
            return None
        return DelayedSubmission(Task(self.job))


class SlurmLauncher:
    """Submits each job to Slurm, with the KEY=VALUE `settings` of --slurm."""

    poll_seconds = 0.5

    def __init__(self, folder: Path, settings: str, max_parallel: int | None) -> None:
        try:
            import submitit
        except ImportError:
            raise GptlabError("--slurm needs submitit: pip install submitit") from None

        self.max_parallel = max_parallel
        self._submitted: list[_SlurmJob] = []
        # submitit unpickles what it finds in its folder, so it gets a new one with a random name.
        scratch = folder.absolute() / "slurm" / secrets.token_hex(4)
        try:
            given = parse_settings(settings)
            cluster = given.pop("cluster", "slurm")
            self._queue = _Queue() if cluster == "slurm" else None
            self._warning_seconds = warning_seconds(given) if self._queue else LOCAL_WARNING_SECONDS
            self._executor = submitit.AutoExecutor(
                scratch, cluster, slurm_max_num_timeout=_MAX_ATTEMPTS
            )
            self._executor.update_parameters(**to_submitit_parameters(given, self._warning_seconds))
        except (RuntimeError, ValueError, NameError, AssertionError) as error:
            raise GptlabError(f"--slurm {settings}: {error}") from error
        self.wants_gpu = any(
            ("gpu" in key and value != 0) or (key == "gres" and "gpu" in value)
            for key, value in given.items()
        )
        self.threads: int = given.get("cpus_per_task", given.get("cpus_per_gpu", 1))

    def start(self, job: Job, slot: int) -> "_SlurmJob":
        """Submit `job` to the cluster. `slot` is ignored, since Slurm chooses the node."""
        job = dataclasses.replace(job, warning_seconds=self._warning_seconds)
        task = Task(job.but(out=str(job.folder.path.absolute())))
        self._submitted.append(_SlurmJob(self._executor, task, self._queue))
        return self._submitted[-1]

    def close(self) -> None:
        """Cancel every submitted job that has not ended."""
        handles = [job.handle for job in self._submitted if not job.final_state()]
        if not self._queue:
            for handle in handles:
                handle.cancel(check=False)
        elif handles:  # in one call, so that a second Ctrl-C leaves none behind
            command = ["scancel", "--quiet", *(handle.job_id for handle in handles)]
            if _run_slurm_command(command) is None:
                note(f"The study's jobs may still run. To stop them:\n  {shlex.join(command)}")


def _run_slurm_command(command: Sequence[str]) -> str | None:
    """Run a Slurm command such as squeue, and return its output, or None if it fails."""
    # A user's own defaults for these commands would hide jobs from them.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    if clusters := env.get("SBATCH_CLUSTERS"):  # which sbatch alone reads
        env["SLURM_CLUSTERS"] = clusters
    try:
        return subprocess.check_output(command, env=env, errors="replace")
    except (OSError, subprocess.CalledProcessError):
        return None


@contextmanager
def _hide_enclosing_job() -> Iterator[None]:
    """Hide the environment variables of the Slurm job that this process is in, if it is in one."""
    # Otherwise each run's srun would take the study's own memory and CPUs for the run's.
    is_inside = "SLURM_JOB_ID" in os.environ
    names = [name for name in os.environ if re.match(r"SLURM_(?!CONF|CLUSTERS|JWT)", name)]
    hidden = {name: os.environ.pop(name) for name in names if is_inside}
    try:
        yield
    finally:
        os.environ.update(hidden)


class _Queue:
    """The states of the study's Slurm jobs, read from squeue.

    submitit's own come from sacct, which needs accounting to be enabled. It also counts a suspended
    job as ended, and one that pre-emption has cancelled as alive.
    """

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._last_refresh = time.monotonic()
        self._printed: set[str] = set()

    def add(self, job_id: str) -> None:
        """Start tracking a job that has just been submitted."""
        self._states[job_id] = "PENDING"

    def final_state(self, job_id: str) -> str | None:
        """Return the state in which the job ended, such as "TIMEOUT", or None if it has not."""
        state = self._states.get(job_id, "UNKNOWN")  # Slurm forgets a job minutes after its end
        return state if state in (*_ENDED, "UNKNOWN") else None

    def refresh(self) -> None:
        """Read the jobs' states from squeue, unless that was done recently."""
        if time.monotonic() < self._last_refresh + _QUEUE_SECONDS:
            return
        flags = "--noheader", "--all", "--states=all", "--format=%i|%T|%r"
        output = _run_slurm_command(["squeue", f"--user={os.getuid()}", *flags])
        self._last_refresh = time.monotonic()
        if output is None:
            self._print_once("squeue failed. Until it works again, a job that dies goes unnoticed.")
            return
        rows = re.findall(r"^(\d+)\|(\w+)\|(.*)", output, re.MULTILINE)
        rows = [row for row in rows if row[0] in self._states]
        self._states = {job_id: state for job_id, state, _ in rows}
        for _, state, reason in rows:
            if state == "PENDING" and _STUCK_REASONS.search(reason):
                self._print_once(
                    f"Slurm will not start the runs ({reason}). Stop, and change --slurm."
                )

    def _print_once(self, message: str) -> None:
        """Print `message`, unless it has been printed before."""
        if message not in self._printed:
            self._printed.add(message)
            note(message)


class _SlurmJob:
    """One run's job on the cluster, which is submitted again whenever Slurm stops it."""

    def __init__(self, executor: Any, task: Task, queue: _Queue | None) -> None:
        self._executor, self._task, self._queue = executor, task, queue
        self._attempts = 0
        self._folder = task.job.folder
        self._submit()

    def _submit(self) -> None:
        """Submit the task to Slurm, and count the attempt."""
        from submitit.core.utils import FailedJobError

        self._attempts += 1
        self._earlier_interruption = self._interruption_time()
        try:
            with _hide_enclosing_job():
                self.handle = self._executor.submit(self._task)
        except (FailedJobError, ValueError) as error:
            raise GptlabError(f"Slurm rejected the job: {error}") from error
        if self._queue:
            self._queue.add(self.handle.job_id)

    def _interruption_time(self) -> int | None:
        """Return when the run saved on being interrupted, or None if it is not in that state."""
        is_stopped = self._folder.status() == "interrupted"
        return self._folder.summary.stat().st_mtime_ns if is_stopped else None

    def final_state(self) -> str | None:
        """Return the Slurm state in which the job ended, or None if it has not."""
        if not self._queue:
            return "COMPLETED" if self.handle.done() else None
        # A pre-empted job leaves a result too, although Slurm may yet requeue it.
        if self.handle.paths.result_pickle.exists() and self._folder.has_ended():
            return "COMPLETED"
        return self._queue.final_state(self.handle.job_id)

    def is_running(self) -> bool:
        """Return whether the job is queued or running, resubmitting it if Slurm stopped it."""
        if self._queue:
            self._queue.refresh()
        state = self.final_state()
        if not state:
            return True
        if self._folder.has_ended():
            return False
        # Slurm's SIGTERM can reach the run, which saves and ends, before any requeue.
        has_saved = self._interruption_time() not in (None, self._earlier_interruption)
        can_continue = state in _STOPPED_BY_SLURM or (has_saved and state != "CANCELLED")
        if can_continue and self._attempts < _MAX_ATTEMPTS:
            note(f"{self._folder.path.name} was stopped by Slurm, and is submitted again.")
            self._submit()
            return True
        if state != "COMPLETED":  # otherwise the run has logged its own error
            paths = self.handle.paths
            logs = [path for path in (paths.stderr, paths.stdout) if path.exists()]
            see = f" See {logs[0]}" if logs else ""
            self._task.job.log(f"\nerror: Slurm's job {self.handle.job_id} ended as {state}.{see}")
        return False
