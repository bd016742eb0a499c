"""gptlab trains GPT-2 with swappable parts, to measure whether a change to it helps.

The names in `__all__` are the public API. Every module beneath this one is private, except
`gptlab.events`.
"""

from gptlab import events
from gptlab.api.run import Run
from gptlab.api.train import Experiment, resume, train
from gptlab.api.trained_model import TrainedModel, load
from gptlab.checks.runner import Finding, check
from gptlab.config.formats import Format
from gptlab.config.options import option
from gptlab.config.registry import Variant
from gptlab.data.sampler import Sampler, SamplerSpec
from gptlab.data.task import Task, TaskSpec
from gptlab.ingest.decoding import DataFile
from gptlab.model.attention import Attention
from gptlab.model.context import Context, Position
from gptlab.model.execution import Branch
from gptlab.model.fast import gelu
from gptlab.model.gpt import Block, Stack
from gptlab.model.head import Prediction
from gptlab.model.init import Init
from gptlab.model.layers import Embedding, FeedForward, Head
from gptlab.model.linear import LinearSpec
from gptlab.model.modifier import Modifier
from gptlab.model.roles import FusedLinear, Weight, declare
from gptlab.model.slots import Extras, Output, Spec
from gptlab.plugins.hooks import hookimpl
from gptlab.support.errors import GptlabError
from gptlab.training.optim import OptimizerSpec, ScheduleSpec
from gptlab.training.optimizer_modifiers import OptimizerModifier, WeightUpdate
from gptlab.training.update import Update

__all__ = [
    "Attention",
    "Block",
    "Branch",
    "Context",
    "DataFile",
    "Embedding",
    "Experiment",
    "Extras",
    "FeedForward",
    "Finding",
    "Format",
    "FusedLinear",
    "GptlabError",
    "Head",
    "Init",
    "LinearSpec",
    "Modifier",
    "OptimizerModifier",
    "OptimizerSpec",
    "Output",
    "Position",
    "Prediction",
    "Run",
    "Sampler",
    "SamplerSpec",
    "ScheduleSpec",
    "Spec",
    "Stack",
    "Task",
    "TaskSpec",
    "TrainedModel",
    "Update",
    "Variant",
    "Weight",
    "WeightUpdate",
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
