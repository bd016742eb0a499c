"""Starting, watching and stopping a worker process, which runs jobs one after another."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from gptlab.support import format_bytes, format_duration, write_errors, write_record
from gptlab_experiments.study.launch.job import ATTEMPT_MARKER, LOG, Job
from gptlab_experiments.study.plan import JOB

CAN_FORK = sys.platform == "linux"
"""Windows cannot fork, and on macOS it is unsafe. There each job starts a process of its own."""
HANG_SECONDS = 90
"""A job has hung if it logs no metric for this long, plus five times its expected duration."""
_MEMORY_POLL_SECONDS = 0.25
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
"""Environment variables that would make a run look for other ranks."""


class Worker:
    """The study's handle on a process that runs serve.py. One that has died is replaced."""

    def __init__(self, forks: bool = CAN_FORK) -> None:
        self._forks = forks
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: int | None = None
        self._job: Job | None = None

    def prestart(self, threads: int) -> None:
        """Start the process ahead of its first job, so that it imports during the checks."""
        # If it fails, `start` makes another, whose error reaches the job's log.
        self._process = self._spawn(threads, subprocess.DEVNULL)

    def start(self, job: Job) -> None:
        """Send `job` to the worker process, starting one if none is alive, and return at once."""
        # The job goes in a file, since a glob of thousands of paths would be too long an argument.
        write_record(job.folder.path / JOB, job)
        self._job = job
        self._hang_detector = _HangDetector(job)
        self._next_memory_poll = 0.0
        job.log(ATTEMPT_MARKER)
        if not self._process or self._process.poll() is not None:
            self.close()
            with write_errors(job.folder.path), (job.folder.path / LOG).open("ab") as log:
                self._process = self._spawn(job.settings["threads"], log.fileno())
        assert self._process.stdin
        with suppress(OSError):  # EPIPE, or on Windows EINVAL: `is_running` will say how it ended
            self._process.stdin.write(f"{json.dumps(str(job.folder.path))}\n".encode())

    def _spawn(self, threads: int, output: int) -> "subprocess.Popen[bytes]":
        """Start the worker process, with a pipe for its jobs' exit statuses if it forks."""
        write_end = None
        if self._forks:
            self._replies, write_end = os.pipe()
            os.set_blocking(self._replies, False)
        command = [sys.executable, "-P", "-m", f"{__package__}.serve", json.dumps(write_end)]
        env = {name: value for name, value in os.environ.items() if name not in _TORCHRUN_VARIABLES}
        env |= {"PYTHONUTF8": "1", "OMP_NUM_THREADS": str(threads)}
        env.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # mallopt has no such setting
        process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[write_end] if write_end else [],
            env=env,
        )
        if write_end:
            os.close(write_end)
        return process

    def is_running(self) -> bool:
        """Return whether the current job still runs. If it crashed or hung, its log says so.

        A job that has hung, or is over its memory limit, is killed.
        """
        assert self._process
        status = self._process.poll()
        with suppress(BlockingIOError):
            reply = os.read(self._replies, 16) if self._replies else b""
            if reply:
                status = int(reply)
        if status is None and (reason := self._why_to_kill()):
            self._kill_job()
            self._log_error(reason)
            return False
        if status is not None and status < 0:
            hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
            self._log_error(
                f"Its process was killed by signal {-status} ({signal.strsignal(-status)}){hint}."
            )
        elif status not in (None, 0, 1):
            code = f"0x{status:X}" if status > 255 else status  # as Windows lists its crashes
            self._log_error(f"Its process exited with status {code}.")
        return status is None

    def _why_to_kill(self) -> str | None:
        """Return how the current job has passed one of its limits, or None if it has not."""
        assert self._job and self._process
        if self._hang_detector.has_hung():
            silence = format_duration(self._hang_detector.silent_seconds)
            return f"It hung, and was killed after {silence} without progress."
        limit = self._job.memory_limit
        if limit and time.monotonic() > self._next_memory_poll:
            self._next_memory_poll = time.monotonic() + _MEMORY_POLL_SECONDS
            if _resident_bytes(self._process) > limit:
                return f"It exhausted its memory, and was killed at {format_bytes(limit)}."
        return None

    def _kill_job(self) -> None:
        """Kill the worker and all that it started, once the job has logged its Python stack."""
        assert self._process
        descendants = _descendants(self._process)  # now, since the job's end makes them orphans
        if sys.platform != "win32":
            with suppress(psutil.Error):
                worker = psutil.Process(self._process.pid)
                running_job = worker.children() if self._forks else [worker]
                for process in running_job:
                    process.send_signal(signal.SIGVTALRM)
                psutil.wait_procs(running_job, timeout=1)
        _kill_tree(self._process, descendants)
        self._process.wait()

    def _log_error(self, reason: str) -> None:
        """Append `reason` to the current job's log as an error."""
        assert self._job
        self._job.log(f"\nerror: {reason}")

    def ask_to_stop(self) -> None:
        """Close the worker's standard input, which makes its job save a checkpoint and exit."""
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def close(self) -> None:
        """Ask the worker to stop, give its job time to save, and then kill whatever is left."""
        if not self._process:
            return
        self.ask_to_stop()
        deadline = time.monotonic() + (self._job.seconds_to_save + 5 if self._job else 0)
        try:
            while self._process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)  # not wait(), which a signal handler must not enter twice
        finally:
            _kill_tree(self._process)
            if not self._job:
                self._process.wait()  # one that was only prestarted has not been waited for
            if self._replies:
                os.close(self._replies)
                self._replies = None


def _resident_bytes(process: "subprocess.Popen[bytes]") -> int:
    """Return the most memory that `process` or any one descendant holds, or 0 if one has ended."""
    # Not their sum, which would count the pages that a fork shares twice.
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        return max(int(each.memory_info().rss) for each in [root, *root.children(recursive=True)])
    return 0


def _descendants(process: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    """Return the descendants of `process`, or none if it has ended or they cannot be listed."""
    # A plugin may have started some, and on Windows a venv's Python is the child of a launcher.
    with suppress(psutil.Error):
        if process.poll() is None:
            return psutil.Process(process.pid).children(recursive=True)
    return []


def _kill_tree(process: "subprocess.Popen[bytes]", orphans: Sequence[psutil.Process] = ()) -> None:
    """Kill `process`, all its descendants, and the `orphans` that once were among them."""
    children = [*_descendants(process), *orphans]
    process.kill()
    for child in children:
        with suppress(psutil.Error):
            child.kill()


class _HangDetector:
    """Measures for how long a job has logged no metric. Printing does not count, as a loop may."""

    def __init__(self, job: Job) -> None:
        self._metrics = job.folder.metrics
        self._limit = math.inf if job.seconds is None else HANG_SECONDS + 5 * job.seconds
        self.silent_seconds = 0.0
        self._size = 0
        self._last_check = time.monotonic()

    def has_hung(self) -> bool:
        """Check the size of the job's metrics, and return whether it has stalled for too long."""
        now = time.monotonic()
        size = self._metrics.stat().st_size if self._metrics.exists() else 0
        if size == self._size:
            # A long gap between two checks means that this process was suspended, and the job too.
            self.silent_seconds += min(1, now - self._last_check)
        else:
            self.silent_seconds = 0
        self._size, self._last_check = size, now
        return self.silent_seconds > self._limit
