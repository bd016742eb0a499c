"""How long trials should take here."""

from gptlab.tools import step_seconds
from gptlab.training import EVAL_SPEEDUP
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.launch.worker import CAN_FORK
from gptlab_experiments.study.trials import Trial

_START_SECONDS = 1 if CAN_FORK else 6


class Pace:
    def __init__(self, is_here: bool) -> None:
        self._is_here = is_here
        self._steps: dict[Arm, float | None] = {}

    def seconds(self, trial: Trial) -> float | None:
        """None on a cluster, and for an arm that fails to train."""
        run = trial.prepared
        if self._is_here and trial.arm not in self._steps:
            (self._steps[trial.arm],) = step_seconds([run], rounds=1)
        if (step := self._steps.get(trial.arm)) is None:
            return None
        with_validation = 1 + run.validation_tokens / EVAL_SPEEDUP / run.tokens
        return _START_SECONDS + step * run.sampler.steps * with_validation
