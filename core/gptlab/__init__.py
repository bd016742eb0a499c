"""Does this change to GPT-2 help, and how sure can you be?

The names in `__all__` are the public API. Every module beneath this one is private, except
`gptlab.events`.
"""

from gptlab import events
from gptlab.checks.runner import Finding, check
from gptlab.errors import GptlabError
from gptlab.hooks import hookimpl
from gptlab.model.attention import Attention
from gptlab.model.block import Block
from gptlab.model.context import Context
from gptlab.model.kernels import gelu
from gptlab.model.layers import FeedForward, FusedLinear
from gptlab.model.output import Extras, Output
from gptlab.model.position import Position
from gptlab.model.roles import declare
from gptlab.model.spec import Spec
from gptlab.options import option
from gptlab.registry import Variant
from gptlab.running.experiment import Experiment, train
from gptlab.running.run import Run
from gptlab.running.train import resume
from gptlab.running.trained import TrainedModel, load
from gptlab.training.optimizers import OptimizerSpec
from gptlab.training.schedules import ScheduleSpec

__all__ = [
    "Attention",
    "Block",
    "Context",
    "Experiment",
    "Extras",
    "FeedForward",
    "Finding",
    "FusedLinear",
    "GptlabError",
    "OptimizerSpec",
    "Output",
    "Position",
    "Run",
    "ScheduleSpec",
    "Spec",
    "TrainedModel",
    "Variant",
    "check",
    "declare",
    "events",
    "gelu",
    "hookimpl",
    "load",
    "option",
    "resume",
    "train",
]
