"""What runs in a worker's process. Each line of its standard input names a job's folder.

Importing takes seconds, so it is done once, and each job runs in a fork of the result. Whatever a
plugin does to its process then ends with its own trial. When the input closes, on request or
because the study has died, the job saves and everything ends.
"""

import _thread
import ctypes
import faulthandler
import gc
import importlib
import json
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gptlab.plugins import core_origin, library_versions
from gptlab.support import read_dataclass
from gptlab_experiments.collector import quick_start_and_exit
from gptlab_experiments.study.launch.job import LOG, Job, work
from gptlab_experiments.study.plan import JOB

_IMPORTED_LATE = ("torch._dynamo", "einops._torch_specific")
_PR_SET_PDEATHSIG = 1
_STD_INPUT_HANDLE = -10
_FOR_OTHERS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
"""Two for the job, which must save, and two with which Slurm warns this process's starter."""


def serve(replies: int | None, plugins: Sequence[Path]) -> int:
    """Writes each job's exit status to `replies`. With none, it runs one job, and never forks."""
    for number in signal.Signals:
        if number.name in _FOR_OTHERS:
            signal.signal(number, signal.SIG_IGN)
    requests = _take_input()
    # Unbuffered, so that the end of the input is all that is ever left to read.
    for line in open(requests, "rb", buffering=0, closefd=False):  # noqa: SIM115
        job = read_dataclass(Job, Path(json.loads(line), JOB))
        if replies is None:
            return _run(job, plugins, requests)
        _warm_up(job)
        if not (child := os.fork()):
            os.close(replies)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            return _run(job, plugins, requests)
        status = _wait(child, job, requests)
        with suppress(BrokenPipeError):
            os.write(replies, b"%d" % status)
    return 0


def _take_input() -> int:
    """On Windows, a DLL or a child that touches stdin would wait behind a thread that reads it."""
    private, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    if sys.platform == "win32":  # dup2 does this in python.exe, but not in pythonw.exe
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(0))
        ctypes.windll.kernel32.SetStdHandle(_STD_INPUT_HANDLE, handle)
    return private


def _warm_up(job: Job) -> None:
    """Nothing here may compute: neither OpenMP's threads nor a GPU would survive a fork."""
    logs = "disabled" not in (job.settings["wandb"], os.environ.get("WANDB_MODE"))
    for name in (*_IMPORTED_LATE, *["wandb"] * logs):
        importlib.import_module(name)
    core_origin()
    library_versions()
    gc.freeze()


def _wait(child: int, job: Job, requests: int) -> int:
    deadline = math.inf
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        time.sleep(0.02)
        if select.select([requests], [], [], 0)[0]:
            deadline = min(deadline, time.monotonic() + job.seconds_to_save)
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])


def _run(job: Job, plugins: Sequence[Path], requests: int) -> int:
    def stop_when_input_closes() -> None:
        os.read(requests, 1)
        faulthandler.dump_traceback_later(job.seconds_to_save, exit=True)
        _thread.interrupt_main(signal.SIGTERM)  # a SIGINT would cut short a save that has begun

    with (job.folder.path / LOG).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    return work(job, plugins)


if __name__ == "__main__":
    with quick_start_and_exit():
        sys.exit(serve(json.loads(sys.argv[1]), [*map(Path, sys.argv[2:])]))
