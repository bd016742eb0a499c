"""One run of a study in a process of its own, and the handle that its starter keeps."""

import _thread
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.api import resume_run, start_run
from gptlab.config import Labels, Registry
from gptlab.plugins import load_registry, resolve_all
from gptlab.storage import RunFolder
from gptlab.support import note, read_as, write_record, writing
from gptlab_experiments.collector import quick_start_and_exit
from gptlab_experiments.study.trials import keyed_settings

LOG = "log.txt"
_SECONDS_TO_SAVE = 120
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
"""Variables that would make a run look for other ranks."""


@dataclass(frozen=True)
class Job:
    """job.json: all that another process needs to run a trial."""

    settings: dict[str, Any]
    labels: Labels
    inputs: dict[str, str]

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.settings["out"])

    def but(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, settings=self.settings | changes)


def run_job(job: Job, registry: Registry) -> None:
    config = resolve_all([job.settings], registry)
    config.labels = job.labels
    if job.folder.config.exists():
        # What is not in its key may have changed since the run began.
        free = config.settings.keys() - keyed_settings(config)
        movable = {key: config.settings[key] for key in free if registry.options[key].resumable}
        resume_run(job.folder, movable, registry, job.inputs)
    else:
        start_run(config, job.inputs)


class Worker:
    """It saves and stops when its standard input closes: on request, or if its starter dies."""

    def __init__(self, job: Job, plugins: Sequence[Path]) -> None:
        folder = job.folder.path
        # Not an argument: a glob of thousands of files would pass the system's limit on those.
        write_record(folder / "job.json", job)
        command = [sys.executable, "-P", "-m", __name__, folder / "job.json", *plugins]
        env = {name: value for name, value in os.environ.items() if name not in _LAUNCHERS}
        env |= {"PYTHONUTF8": "1", "OMP_NUM_THREADS": str(job.settings["threads"])}
        with writing(folder), (folder / LOG).open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=log, stderr=log, env=env
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask_to_stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        self.ask_to_stop()
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        try:
            while self.is_running() and time.monotonic() < deadline:
                time.sleep(0.05)  # not wait(), which a signal handler must not enter twice
        finally:
            self._process.kill()


def _stop_when_input_closes() -> None:
    os.read(0, 1)
    _thread.interrupt_main()


def work(job: Path, plugins: Sequence[Path]) -> int:
    try:
        run_job(read_as(Job, job), load_registry(plugins))
    except (GptlabError, KeyboardInterrupt) as error:
        note(f"error: {error}")
        return 1
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    with quick_start_and_exit():
        sys.exit(work(Path(sys.argv[1]), [*map(Path, sys.argv[2:])]))
