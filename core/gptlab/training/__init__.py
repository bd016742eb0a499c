"""The one training loop, and what it needs from the machine."""

from gptlab.training.evaluate import TRAIN_SAMPLE_TOKENS, Evaluator, initial_loss
from gptlab.training.loop import Keep, Loop
from gptlab.training.machine import (
    DTYPES,
    Machine,
    host_memory_limit,
    is_available,
    target,
    usable_cores,
)
from gptlab.training.memory import check_training_fits, check_weights_fit, explaining_exhaustion
from gptlab.training.optim import OptimizerSpec, ScheduleSpec, adamw, build_schedule, cosine
from gptlab.training.progress import Prepared, Progress, Summary
from gptlab.training.step import Updater
