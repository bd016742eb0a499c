"""The main program of a worker process. Each line of its standard input names a job's folder.

Importing takes seconds, so it is done once, and each job runs in a fork of this process. Whatever a
plugin does to its process then ends with its own trial. When the input closes, on request or
because the study has died, the job saves a checkpoint and the worker exits.
"""

import _thread
import ctypes
import faulthandler
import gc
import importlib
import importlib.metadata
import json
import math
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from gptlab.data import hash_tokenizing_code
from gptlab.plugins import core_origin, library_versions, load_registry
from gptlab.support import read_dataclass
from gptlab_experiments.collector import quick_start_and_exit
from gptlab_experiments.study.launch.job import LOG, Job, work
from gptlab_experiments.study.plan import JOB

_IMPORTED_LATE = ("torch._dynamo", "einops._torch_specific")
_PR_SET_PDEATHSIG = 1
_STD_INPUT_HANDLE = -10
_IGNORED_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
"""The first two are for the job, which must save. With the others, Slurm warns the parent."""


def serve(replies: int | None) -> int:
    """Run each job that standard input names in a fork, and write its exit status to `replies`.

    `replies` is a file descriptor. If it is None, one job is run without forking. Returns the exit
    status of the process.
    """
    for number in signal.Signals:
        if number.name in _IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    requests = _detach_stdin()
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    # Unbuffered, so that the end of the input is all that is ever left to read.
    for line in open(requests, "rb", buffering=0, closefd=False):  # noqa: SIM115
        job = read_dataclass(Job, Path(json.loads(line), JOB))
        if replies is None:
            return _run_with_log(job, requests)
        _preload(job)
        child = os.fork()
        if child == 0:
            os.close(replies)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            return _run_with_log(job, requests)
        status = _wait_for_child(child, job, requests)
        with suppress(BrokenPipeError):
            os.write(replies, b"%d" % status)
    return 0


def _detach_stdin() -> int:
    """Move standard input to a new file descriptor, return that, and leave the null device."""
    # On Windows, a DLL or a child that touches stdin would wait behind a thread that reads it.
    private = os.dup(0)
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    if sys.platform == "win32":  # dup2 does this in python.exe, but not in pythonw.exe
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(0))
        ctypes.windll.kernel32.SetStdHandle(_STD_INPUT_HANDLE, handle)
    return private


def _preload(job: Job) -> None:
    """Import and cache what the job will need before forking, so that later jobs find it done."""
    # Nothing here may compute: neither OpenMP's threads nor a GPU would survive a fork.
    if "disabled" not in (job.settings["wandb"], os.environ.get("WANDB_MODE")):
        importlib.import_module("wandb")
    core_origin()
    library_versions()
    installed = importlib.metadata.entry_points(group="gptlab")
    # Importing another package's plugin might compute.
    if all(entry.dist and entry.dist.name == "gptlab" for entry in installed):
        hash_tokenizing_code(load_registry())
    gc.freeze()


def _wait_for_child(child: int, job: Job, requests: int) -> int:
    """Wait for the forked `child` and return its exit status.

    Once the `requests` pipe closes, the child has the job's time to save, and is then killed.
    """
    deadline = math.inf
    while True:
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.02)
        if select.select([requests], [], [], 0)[0]:
            deadline = min(deadline, time.monotonic() + job.seconds_to_save)
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)


def _run_with_log(job: Job, requests: int) -> int:
    """Run the job with its output in its log, and stop it if the `requests` pipe closes."""

    def stop_when_input_closes() -> None:
        """Block until the pipe closes, and then ask the main thread to save and exit."""
        os.read(requests, 1)
        faulthandler.dump_traceback_later(job.seconds_to_save, exit=True)
        _thread.interrupt_main(signal.SIGTERM)  # a SIGINT would cut short a save that has begun

    with (job.folder.path / LOG).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    faulthandler.enable(2)
    if sys.platform != "win32":
        # The study sends this to log where the job was. It must also end the job, since a handled
        # signal wakes a blocked call. Unlike SIGQUIT, it does that without a core dump.
        faulthandler.register(signal.SIGVTALRM, 2, chain=True)
    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    return work(job)


if __name__ == "__main__":
    with quick_start_and_exit():
        sys.exit(serve(json.loads(sys.argv[1])))
