"""What a model will cost, found without training it."""

from gptlab.tools.bench import step_seconds, time_training, warm_compiler
from gptlab.tools.inspection import inspect_model
