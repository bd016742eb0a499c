"""Does this change to GPT-2 help, and how sure can you be?

The names in `__all__` are the public API. Every module beneath this one is private, except
`gptlab.events`.
"""

from gptlab import events
from gptlab.api import Experiment, Run, TrainedModel, load, resume
from gptlab.api.train import train
from gptlab.checks import Finding, check
from gptlab.config import Variant, option
from gptlab.model import (
    Attention,
    Block,
    Context,
    Extras,
    FeedForward,
    FusedLinear,
    Output,
    Position,
    Spec,
    declare,
    gelu,
)
from gptlab.plugins import hookimpl
from gptlab.support import GptlabError
from gptlab.training import OptimizerSpec, ScheduleSpec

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
