"""The one training loop, and what it needs from the machine."""

from gptlab.training.evaluate import SCORED_FOR_ONE_TRAINED
from gptlab.training.machine import Machine, target, usable_cores
from gptlab.training.memory import check_training_fits
from gptlab.training.optim import rates_of
from gptlab.training.progress import Prepared
