"""What a model will cost, found without training it."""

from gptlab.tools.bench import precompile, step_seconds, time_training
from gptlab.tools.inspection import inspect_model
