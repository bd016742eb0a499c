"""A process that runs a study's trials one after another, as its starter sees it."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from gptlab.support import format_duration, write_errors, write_record
from gptlab_experiments.study.launch.job import LOG, NEW_ATTEMPT, Job
from gptlab_experiments.study.plan import JOB

CAN_FORK = sys.platform == "linux"
"""Windows cannot, and on macOS it is unsafe. There each trial starts a process of its own."""
PATIENCE = 90
"""Seconds that a trial may write nothing, beyond five times what all of it should take."""
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
"""Variables that would make a run look for other ranks."""
_MALLOC = (f"trim_threshold={2**28}", f"mmap_threshold={2**25}", "hugetlb=1")
"""Keep freed memory for the next step's activations, and in huge pages. It saves about 5%."""


class Worker:
    """`serve.py` is the other side. A process that has died is replaced for the next job."""

    def __init__(self, plugins: Sequence[Path], forks: bool = CAN_FORK) -> None:
        self._plugins, self._forks = plugins, forks
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: int | None = None

    def start(self, job: Job) -> None:
        # Not an argument: a glob of thousands of files would pass the system's limit on those.
        write_record(job.folder.path / JOB, job)
        self._job, self._silence = job, _Silence(job)
        job.log(NEW_ATTEMPT)
        if not self._process or self._process.poll() is not None:
            self.close()
            self._process = self._spawn()
        assert self._process.stdin
        with suppress(OSError):  # EPIPE, or on Windows EINVAL: `is_running` will say how it ended
            self._process.stdin.write(f"{json.dumps(str(job.folder.path))}\n".encode())

    def _spawn(self) -> "subprocess.Popen[bytes]":
        folder, theirs = self._job.folder.path, None
        if self._forks:
            self._replies, theirs = os.pipe()
            os.set_blocking(self._replies, False)
        command = [sys.executable, "-P", "-m", f"{__package__}.serve", json.dumps(theirs)]
        env = {name: value for name, value in os.environ.items() if name not in _LAUNCHERS}
        env |= {"PYTHONUTF8": "1", "OMP_NUM_THREADS": str(self._job.settings["threads"])}
        env.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{each}" for each in _MALLOC))
        with write_errors(folder), (folder / LOG).open("ab") as log:
            process = subprocess.Popen(
                [*command, *map(str, self._plugins)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs] if theirs else [],
                env=env,
            )
        if theirs:
            os.close(theirs)
        return process

    def is_running(self) -> bool:
        """Whether the job is. The first time that it is not, its log is told what ended it."""
        assert self._process
        status = self._process.poll()
        with suppress(BlockingIOError):
            if self._replies and (reply := os.read(self._replies, 16)):
                status = int(reply)
        if status is None and self._silence.is_too_long():
            _kill(self._process)
            self._process.wait()
            self._explain(
                f"It hung, and was killed after {format_duration(self._silence.seconds)} of "
                "silence."
            )
            return False
        if status is not None and status < 0:
            hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
            self._explain(
                f"Its process was killed by signal {-status} ({signal.strsignal(-status)}){hint}."
            )
        elif status not in (None, 0, 1):
            shown = f"0x{status:X}" if status > 255 else status  # as Windows lists its crashes
            self._explain(f"Its process exited with status {shown}.")
        return status is None

    def _explain(self, reason: str) -> None:
        self._job.log(f"\nerror: {reason}")

    def ask_to_stop(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def close(self) -> None:
        if not self._process:
            return
        self.ask_to_stop()
        deadline = time.monotonic() + self._job.seconds_to_save + 5
        try:
            while self._process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)  # not wait(), which a signal handler must not enter twice
        finally:
            _kill(self._process)
            if self._replies:
                os.close(self._replies)
                self._replies = None


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With whatever a plugin has started, and the Python that a Windows venv's launcher has."""
    others = []
    with suppress(psutil.Error):
        if process.poll() is None:
            others = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for other in others:
        with suppress(psutil.Error):
            other.kill()


class _Silence:
    """For how long a job has written neither a metric nor a line of its log."""

    def __init__(self, job: Job) -> None:
        self._files = job.folder.metrics, job.folder.path / LOG
        self._limit = math.inf if job.seconds is None else PATIENCE + 5 * job.seconds
        self.seconds, self._written, self._asked = 0.0, 0, time.monotonic()

    def is_too_long(self) -> bool:
        now = time.monotonic()
        written = sum(file.stat().st_size for file in self._files if file.exists())
        # After a long gap between two looks, this process was suspended, and the job with it.
        self.seconds = self.seconds + min(1, now - self._asked) if written == self._written else 0
        self._written, self._asked = written, now
        return self.seconds > self._limit
