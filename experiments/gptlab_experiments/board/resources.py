"""Where a board's ideas are checked and trained, and how much time and memory each may take."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from gptlab.config import Labels
from gptlab.training import (
    Machine,
    check_training_fits,
    host_memory_limit,
    resolve_device,
    usable_cores,
)
from gptlab_experiments.board.rules import MIN_BATCH
from gptlab_experiments.study.launch.job import Job
from gptlab_experiments.study.launch.pace import DurationEstimator
from gptlab_experiments.study.launch.resources import (
    allocate_resources,
    decide_compilation,
    prefer_cpu_on_a_mac,
)
from gptlab_experiments.study.launch.scheduler import LocalLauncher, Scheduler
from gptlab_experiments.study.metrics import DEFAULT_METRIC
from gptlab_experiments.study.plan import MAX_SEEDS, Seeding, StudyOptions
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial

_MAX_CHECKS_ON_A_LOGIN_NODE = 4
_STEPS_IN_A_CHECK = 10
"""A check is expected to take about as long as this many of the champion's training steps."""
_PROCESS_BYTES = 4 * 10**9
"""What a worker may hold besides its tensors, with room for the libraries of a GPU."""


class Resources:
    """A launcher and its limits. The champion alone decides them, so no idea affects another's."""

    def __init__(
        self, champion: Trial, options: StudyOptions, store: StudyStore, deadline: float
    ) -> None:
        self._store, self._deadline, self.is_local = store, deadline, not options.slurm
        groups = prefer_cpu_on_a_mac([[champion]], store) if self.is_local else [[champion]]
        # Planning for many runs gives each as many threads in every command, however few its ideas.
        many = Seeding(MAX_SEEDS, sequential=False)
        self.launcher, groups = allocate_resources(groups, options, many, store)
        ((self.champion,),) = decide_compilation(groups, MIN_BATCH, self.is_local, store, deadline)
        before, after = vars(champion.config.machine), vars(self.champion.config.machine)
        self.flags = {key: value for key, value in after.items() if value != before[key]}
        """The settings, such as the device, that the champion was given and the ideas need too."""
        self.durations = DurationEstimator(self.is_local, [self.champion])
        self._champion_bytes = _host_bytes(self.champion) if self.is_local else 0

    @contextmanager
    def for_checks(self, folder: Path, count: int) -> Iterator[tuple[LocalLauncher, Job]]:
        """Yield a launcher on this machine, and a job in `folder` with the limits of a check."""
        machine, run = self.champion.config.machine, self.champion.prepared
        if isinstance(self.launcher, LocalLauncher):
            launcher = self.launcher
            launcher.prestart([self.champion], 1 + count)
        else:
            launcher = LocalLauncher(min(usable_cores(), _MAX_CHECKS_ON_A_LOGIN_NODE))
            machine = dataclasses.replace(machine, device="cpu", precision="fp32", threads=1)
        step_seconds = (self.durations.seconds(self.champion) or 0) / run.batches.steps
        settings = vars(machine) | {"out": str(folder), "wandb": "disabled"}
        limits = _STEPS_IN_A_CHECK * step_seconds, self._memory_limit(launcher.max_parallel)
        job = Job(settings, Labels(), {}, seconds=limits[0], memory_limit=limits[1])
        with closing(launcher) if launcher is not self.launcher else nullcontext():
            yield launcher, job

    def scheduler(self) -> Scheduler:
        """Return a scheduler that trains on the launcher, within the limits."""
        limit = self._memory_limit(self.launcher.max_parallel) if self.is_local else None
        return Scheduler(
            self.launcher,
            self._store,
            self.durations.seconds,
            DEFAULT_METRIC,
            self._deadline,
            limit,
        )

    def _memory_limit(self, workers: int | None) -> int:
        """Return the bytes that one worker may hold, so that the others and this process fit."""
        share = host_memory_limit() // (1 + (workers or 1))
        return max(share, _PROCESS_BYTES + 2 * self._champion_bytes)


def _host_bytes(trial: Trial) -> int:
    """Estimate how much of this machine's own memory the trial's tensors take."""
    config, run = trial.config, trial.prepared
    if resolve_device(config.machine)[0] == "cuda":
        return 0
    machine = Machine.choose(config.machine)
    return check_training_fits(config, run.cost, run.corpus.vocab_size, machine)
