"""The executor that sends a study's runs to a Slurm cluster, through submitit."""

import secrets
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config.variants import Registry
from gptlab.support.console import note
from gptlab_experiments.study.design import parse_pairs
from gptlab_experiments.study.jobs import Job
from gptlab_experiments.study.worker import Worker

_ATTEMPTS = 20
_COMMON = ("timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node", "name")
"""submitit's names for every kind of cluster. Any other setting is Slurm's own."""


class Task:
    """What runs on the node: the same worker as at home."""

    def __init__(self, job: Mapping[str, Any], plugins: Sequence[Path]) -> None:
        self._job, self._plugins = job, plugins
        self._worker: Worker | None = None

    def __call__(self) -> None:
        self._worker = Worker(self._job, self._plugins)
        while self._worker.is_running():
            time.sleep(0.2)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or a time-out, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self._worker:
            self._worker.close()
        return DelayedSubmission(Task(self._job, self._plugins))


class SlurmExecutor:
    def __init__(
        self, folder: Path, settings: str, registry: Registry, at_once: int | None
    ) -> None:
        try:
            import submitit
        except ImportError:
            raise GptlabError("--slurm needs submitit: pip install submitit") from None

        self._registry, self._at_once = registry, at_once
        given = {k: int(v) if v.isdigit() else v for k, v in parse_pairs(settings).items()}
        cluster = str(given.pop("cluster", "slurm"))
        parameters = {
            key if key in _COMMON or key.startswith("slurm_") else f"slurm_{key}": value
            for key, value in ({"timeout_min": 60, "name": "gptlab"} | given).items()
        }
        self.wants_gpu = any(
            ("gpu" in key and value != 0) or (key.endswith("gres") and "gpu" in str(value))
            for key, value in given.items()
        )
        self.threads = int(given.get("cpus_per_task", 1))
        # submitit unpickles what it finds in its folder, so it gets one that nobody has seen.
        own = folder.absolute() / "slurm" / secrets.token_hex(4)
        try:
            self._executor = submitit.AutoExecutor(own, cluster, slurm_max_num_timeout=_ATTEMPTS)
            self._executor.update_parameters(**parameters)
        except (RuntimeError, ValueError, NameError, AssertionError) as error:
            raise GptlabError(f"--slurm {settings}: {error}") from error

    def run(self, jobs: Sequence[Job]) -> Generator[Job, None, None]:
        waiting = [(job, 1) for job in jobs]
        running: list[tuple[Job, int, Any]] = []
        try:
            while waiting or running:
                while waiting and len(running) < (self._at_once or len(jobs)):
                    job, attempt = waiting.pop(0)
                    running.append((job, attempt, self._submit(job)))
                time.sleep(0.5)
                for entry in [entry for entry in running if entry[2].done()]:
                    running.remove(entry)
                    job, attempt, _ = entry
                    # Slurm's SIGTERM can reach the run, which saves and ends, before any requeue.
                    if job.status() == "interrupted" and attempt < _ATTEMPTS:
                        note(f"{job.label} was pre-empted, and is submitted again.")
                        waiting.append((job, attempt + 1))
                    else:
                        yield job
        finally:
            for _, _, submitted in running:
                submitted.cancel(check=False)

    def _submit(self, job: Job) -> Any:
        from submitit.core.utils import FailedJobError

        described = job.describe()
        described["config"]["out"] = str(job.folder.absolute())
        try:
            return self._executor.submit(Task(described, self._registry.files))
        except (FailedJobError, ValueError) as error:
            raise GptlabError(f"Slurm refused the job: {error}") from error
