"""Estimating how long a trial will take on this machine."""

import functools
from collections.abc import Iterable, Sequence

from gptlab.support import fingerprint
from gptlab.tools import step_seconds
from gptlab.training import EVAL_SPEEDUP
from gptlab_experiments.study.launch.exclusive import call_on_device, needs_child
from gptlab_experiments.study.launch.worker import CAN_FORK
from gptlab_experiments.study.trials import Trial

_STARTUP_SECONDS = 1 if CAN_FORK else 6
_SAME_SPEED = (
    *("seed", "fold", "val_half", "steps", "tokens", "epochs", "eval_every"),
    *("lr", "min_lr", "warmup"),
)
"""Settings in which an arm's trials differ, and which leave the time of a step alone."""
_SET_BY_REGIMES = ("layers", "heads", "width", "context", "stride", "batch_size", "init_std")


class DurationEstimator:
    """Estimates trials' durations by timing a training step of each arm once.

    In its other regimes, an arm is taken to need the same time for each FLOP.
    """

    def __init__(self, is_local: bool, trials: Iterable[Trial] = ()) -> None:
        self._is_local, self._untimed = is_local, list(trials)
        self._seconds_per_flop: dict[str, float | None] = {}

    def seconds(self, trial: Trial) -> float | None:
        """Return the trial's expected duration, or None on a cluster or if it cannot be timed."""
        if not self._is_local:
            return None
        run, key = trial.prepared, _speed_key(trial)
        if needs_child(run.config):
            self._time_all_arms()
        elif key not in self._seconds_per_flop:
            self.record([trial], step_seconds([run], rounds=1))
        seconds_per_flop = self._seconds_per_flop.get(key)
        if seconds_per_flop is None:
            return None
        validation_factor = 1 + run.validation_tokens / EVAL_SPEEDUP / run.tokens
        return _STARTUP_SECONDS + seconds_per_flop * run.flops * validation_factor

    def _time_all_arms(self) -> None:
        """Time every arm in one go, since an exclusive card is not free once runs have begun."""
        trials, self._untimed = self._untimed, []
        runs = [trial.prepared for trial in trials]
        self.record(trials, call_on_device(functools.partial(step_seconds, rounds=1), runs))

    def record(self, trials: Sequence[Trial], timings: Sequence[float | None]) -> None:
        """Keep the time of each trial's step, or None if it could not be timed."""
        for trial, seconds in zip(trials, timings, strict=True):
            run = trial.prepared
            self._seconds_per_flop[_speed_key(trial)] = (
                seconds and seconds * run.batches.steps / run.flops
            )


def _speed_key(trial: Trial) -> str:
    """Return a key that trials share if one timing serves for all of them."""
    derived = (key for key, option in trial.config.registry.options.items() if option.derive)
    ignored = {*_SAME_SPEED, *((*_SET_BY_REGIMES, *derived) if trial.arm.regimes else ())}
    settings = {key: value for key, value in trial.run_settings.items() if key not in ignored}
    return fingerprint(settings, [*map(str, trial.plugins)])
