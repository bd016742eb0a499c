"""Estimating how long a trial will take on this machine."""

from gptlab.tools import step_seconds
from gptlab.training import EVAL_SPEEDUP
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.launch.worker import CAN_FORK
from gptlab_experiments.study.trials import Trial

_STARTUP_SECONDS = 1 if CAN_FORK else 6


class DurationEstimator:
    """Estimates trials' durations by timing a training step of each arm once."""

    def __init__(self, is_local: bool) -> None:
        self._is_local = is_local
        self._step_seconds: dict[Arm, float | None] = {}

    def seconds(self, trial: Trial) -> float | None:
        """Return the trial's expected duration, or None on a cluster or if it fails to train."""
        if not self._is_local:
            return None
        run = trial.prepared
        if trial.arm not in self._step_seconds:
            (self._step_seconds[trial.arm],) = step_seconds([run], rounds=1)
        seconds_per_step = self._step_seconds[trial.arm]
        if seconds_per_step is None:
            return None
        validation_factor = 1 + run.validation_tokens / EVAL_SPEEDUP / run.tokens
        return _STARTUP_SECONDS + seconds_per_step * run.sampler.steps * validation_factor
