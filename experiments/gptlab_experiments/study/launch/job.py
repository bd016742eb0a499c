"""One trial as plain data, and running it in this process."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.api import RunOptions, resume_run, start_run
from gptlab.config import Labels, Registry
from gptlab.plugins import load_registry, resolve_all
from gptlab.storage import RunFolder
from gptlab.support import lock_folder, note, write_errors
from gptlab_experiments.study.trials import keyed_settings

LOG = "log.txt"
NEW_ATTEMPT = "--- started ---"
"""In a log, what follows the last of these is the news."""


@dataclass(frozen=True)
class Job:
    """job.json: all that another process needs to run a trial."""

    settings: dict[str, Any]
    labels: Labels
    inputs: dict[str, str]
    seconds: float | None = None
    """How long it should take, if that is known."""
    warning_seconds: float | None = None
    """How long before killing it a cluster asks it to stop."""
    save_best: bool = True
    """Whether to write best.safetensors even if the only validation is at the last step."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.settings["out"])

    @property
    def seconds_to_save(self) -> float:
        """How long it may take to stop, once it is asked to."""
        if self.warning_seconds:
            return 0.8 * self.warning_seconds  # the rest is for queueing it again
        return 120 if self.seconds is None else min(120, 10 + self.seconds)

    def but(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, settings=self.settings | changes)

    def log(self, line: str) -> None:
        with write_errors(path := self.folder.path / LOG):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as log:
                log.write(f"{line}\n")


def run_job(job: Job, registry: Registry) -> None:
    # A stored study may use one of gptlab's variants whose name a plugin has taken since.
    registry = registry.with_builtins(
        variant
        for variant, origin in registry.overridable.items()
        if job.inputs.get(f"{variant.slot}={variant.name}") == origin.source
    )
    config = resolve_all([job.settings], registry)
    config.labels = job.labels
    options = RunOptions(job.inputs, screened=True, show_text=False, save_best=job.save_best)
    if job.folder.config.exists():
        with lock_folder(job.folder.path, patience=job.seconds_to_save):
            pass  # the worker of a study that was killed a moment ago may still be saving
        # What is not in its key may have changed since the run began.
        free = config.settings.keys() - keyed_settings(config)
        movable = {key: config.settings[key] for key in free if registry.options[key].resumable}
        resume_run(job.folder, movable, registry, options)
    else:
        start_run(config, options)


def work(job: Job, plugins: Sequence[Path]) -> int:
    """Returns an exit status."""
    try:
        run_job(job, load_registry(plugins))
    except (GptlabError, KeyboardInterrupt) as error:
        cause = "" if isinstance(error, GptlabError) else "It was stopped or killed by a signal. "
        note(f"error: {cause}{error}")
        return 1
    return 0
