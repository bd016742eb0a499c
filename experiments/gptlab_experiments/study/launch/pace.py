"""Estimating how long a trial will take on this machine."""

import functools
from collections.abc import Iterable

from gptlab.support import fingerprint
from gptlab.tools import step_seconds
from gptlab.training import EVAL_SPEEDUP
from gptlab_experiments.study.launch.exclusive import call_on_device, needs_child
from gptlab_experiments.study.launch.worker import CAN_FORK
from gptlab_experiments.study.trials import Trial

_STARTUP_SECONDS = 1 if CAN_FORK else 6
_SAME_SPEED = ("seed", "fold", "steps", "tokens", "epochs", "eval_every", "lr", "min_lr", "warmup")
"""Settings in which an arm's trials differ, and which leave the time of a step alone."""


class DurationEstimator:
    """Estimates trials' durations by timing a training step of each arm once."""

    def __init__(self, is_local: bool, trials: Iterable[Trial] = ()) -> None:
        self._is_local, self._untimed = is_local, list(trials)
        self._step_seconds: dict[str, float | None] = {}

    def seconds(self, trial: Trial) -> float | None:
        """Return the trial's expected duration, or None on a cluster or if it cannot be timed."""
        if not self._is_local:
            return None
        run, key = trial.prepared, _speed_key(trial)
        if needs_child(run.config):
            self._time_all_arms()
        elif key not in self._step_seconds:
            (self._step_seconds[key],) = step_seconds([run], rounds=1)
        seconds_per_step = self._step_seconds.get(key)
        if seconds_per_step is None:
            return None
        validation_factor = 1 + run.validation_tokens / EVAL_SPEEDUP / run.tokens
        return _STARTUP_SECONDS + seconds_per_step * run.sampler.steps * validation_factor

    def _time_all_arms(self) -> None:
        """Time every arm in one go, since an exclusive card is not free once runs have begun."""
        trials, self._untimed = self._untimed, []
        runs = [trial.prepared for trial in trials]
        timings = call_on_device(functools.partial(step_seconds, rounds=1), runs)
        self._step_seconds |= zip(map(_speed_key, trials), timings, strict=True)


def _speed_key(trial: Trial) -> str:
    """Return a key that trials share if their steps take the same time."""
    return fingerprint({k: v for k, v in trial.run_settings.items() if k not in _SAME_SPEED})
