"""One run of a study in a process of its own, and the handle that its starter keeps."""

import _thread
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.api.request import Request
from gptlab.api.train import resume_run, start_run
from gptlab.config.resolve import resolve
from gptlab.config.variants import Registry
from gptlab.plugins.load import load_registry
from gptlab.plugins.provenance import all_sources
from gptlab.storage.folder import RunFolder
from gptlab.support.console import note
from gptlab.support.files import read_record, write_record, writing
from gptlab_experiments.collector import quick_start_and_exit

LOG = "log.txt"
_SECONDS_TO_SAVE = 120
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
"""Variables that would make a run look for other ranks."""


def run_job(job: Mapping[str, Any], registry: Registry) -> None:
    settings, now = job["config"], all_sources(registry)
    if edited := [name for name, source in job["code"].items() if now.get(name) != source]:
        raise GptlabError(f"The code of {edited[0]} changed while the study ran. Run it again.")
    folder = RunFolder(settings["out"])
    if folder.config.exists():
        movable = ("data", "device", "wandb", "wandb_project", "wandb_text")
        resume_run(folder, {key: settings[key] for key in movable}, registry)
    else:
        names = {key: value for key, value in job.items() if key not in ("config", "code")}
        start_run(Request(resolve([settings], registry), **names), registry)


class Worker:
    """It saves and stops when its standard input closes: on request, or if its starter dies."""

    def __init__(self, job: Mapping[str, Any], plugins: Sequence[Path]) -> None:
        folder = Path(job["config"]["out"])
        # Not an argument: a glob of thousands of files would pass the system's limit on those.
        write_record(folder / "job.json", {"job": job})
        command = [sys.executable, "-P", "-m", __name__, folder / "job.json", *plugins]
        env = {name: value for name, value in os.environ.items() if name not in _LAUNCHERS}
        env |= {"PYTHONUTF8": "1", "OMP_NUM_THREADS": str(job["config"]["threads"])}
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


def main(job: str, *plugins: str) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    try:
        run_job(read_record(Path(job))["job"], load_registry(plugins))
    except (GptlabError, KeyboardInterrupt) as error:
        note(f"error: {error}")
        return 1
    return 0


if __name__ == "__main__":
    with quick_start_and_exit():
        sys.exit(main(*sys.argv[1:]))
