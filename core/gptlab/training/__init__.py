"""The one training loop, and what it needs from the machine."""

from gptlab.training.evaluate import EVAL_SPEEDUP
from gptlab.training.machine import (
    Machine,
    host_memory_limit,
    is_available,
    resolve_device,
    usable_cores,
)
from gptlab.training.memory import check_training_fits
from gptlab.training.optim import lr_multipliers
from gptlab.training.prepared import PreparedRun
from gptlab.training.step import with_gradients
