"""Measuring a model's size, memory and speed without training it."""

from gptlab.tools.bench import precompile, step_seconds, time_training
from gptlab.tools.inspection import inspect_model
