"""A job: one trial as plain data that any process can run."""

import dataclasses
import pkgutil
import traceback
from dataclasses import dataclass
from typing import Any

from gptlab import GptlabError
from gptlab.api import RunOptions, resume_run, start_run
from gptlab.config import Labels, Registry
from gptlab.plugins import load_registry, resolve_all
from gptlab.storage import RunFolder
from gptlab.support import lock_folder, write_errors
from gptlab_experiments.study.trials import keyed_settings

LOG = "log.txt"
ATTEMPT_MARKER = "--- started ---"
"""The line in a job's log that begins each attempt to run it."""


@dataclass(frozen=True)
class Job:
    """All that another process needs to run a trial. Its fields are the keys of job.json."""

    settings: dict[str, Any]
    labels: Labels
    inputs: dict[str, str]
    seconds: float | None = None
    """How long it should take, if that is known."""
    warning_seconds: float | None = None
    """On a cluster, the time between asking the job to stop and killing it."""
    save_best: bool = True
    """Whether to write best.safetensors even if the only validation is at the last step."""
    plugins: tuple[str, ...] = ()
    """The plugin files to import."""
    memory_limit: int | None = None
    """The bytes of resident memory past which it is killed."""
    task: str | None = None
    """A function to call with this job in place of training it, as MODULE:NAME."""

    @property
    def folder(self) -> RunFolder:
        """The folder that the job's run is written to."""
        return RunFolder(self.settings["out"])

    @property
    def seconds_to_save(self) -> float:
        """How long the job may take to save a checkpoint and exit, once it is asked to stop."""
        if self.warning_seconds:
            return 0.8 * self.warning_seconds  # the rest is for queueing it again
        return 120 if self.seconds is None else min(120, 10 + self.seconds)

    def but(self, **changes: Any) -> "Job":
        """Return a copy with the settings in `changes` replaced."""
        return dataclasses.replace(self, settings=self.settings | changes)

    def log(self, line: str) -> None:
        """Append `line` to the job's log.txt."""
        path = self.folder.path / LOG
        with write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8", errors="replace") as log:
                log.write(f"{line}\n")


def run_job(job: Job, registry: Registry) -> None:
    """Train the job's run in this process, resuming it if it has already started."""
    # A stored study may use one of gptlab's variants whose name a plugin has taken since.
    registry = registry.with_builtins(
        variant
        for variant, origin in registry.overridable.items()
        if job.inputs.get(f"{variant.slot}={variant.name}") == origin.source
    )
    config = resolve_all([job.settings], registry)
    config.labels = job.labels
    options = RunOptions(job.inputs, was_checked=True, show_text=False, save_best=job.save_best)
    if job.folder.config.exists():
        with lock_folder(job.folder.path, patience=job.seconds_to_save):
            pass  # the worker of a study that was killed a moment ago may still be saving
        # Settings that do not affect its numbers may have changed since the run began.
        unkeyed = config.settings.keys() - keyed_settings(config)
        changes = {key: config.settings[key] for key in unkeyed if registry.options[key].resumable}
        resume_run(job.folder, changes, registry, options)
    else:
        start_run(config, options)


def work(job: Job) -> int:
    """Import the job's plugins and run it. Return 0, or 1 after logging an error."""
    try:
        if job.task:
            pkgutil.resolve_name(job.task)(job)
        else:
            run_job(job, load_registry(job.plugins))
        return 0
    except KeyboardInterrupt as interruption:
        message = f"It was stopped or killed by a signal. {interruption}"
    except (Exception, SystemExit) as error:
        is_explained = isinstance(error, GptlabError)
        if job.plugins or job.task or not is_explained:
            job.log(traceback.format_exc())  # which has the plugin's line
        message = str(error) if is_explained else f"It raised {type(error).__name__}: {error}"
    job.log(f"\nerror: {' '.join(message.split())}")
    return 1
