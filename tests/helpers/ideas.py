"""Ideas whose effect on a run of a moment is known."""

from pathlib import Path

BOOST = """import torch

from gptlab import Experiment, Modifier, Variant


class Boost(Modifier):
    def on_output(self, logits, x, context):
        bias = torch.zeros(logits.shape[-1])
        bias[list({letters!r})] = {amount}
        return logits + bias


variant = Variant("lm-head", {variant!r}, Boost)
experiment = Experiment({name!r}, lm_head=variant.name, plugins=[variant])
"""
ACTIVATION = """import os, sys, time
import torch
import torch.nn.functional as F
from gptlab import Experiment, FeedForward, Variant
{top}
class Mine(FeedForward):
    def activate(self, hidden):
        {body}
        return F.gelu(hidden)
experiment = Experiment({name!r}, ffn="mine", plugins=[Variant("ffn", "mine", Mine)])
"""
TOP_LINE, CLASS_LINE, BODY_LINE = 5, 6, 8
SETTINGS = {"layers": 1, "width": 16, "heads": 2, "context": 8, "batch_size": 8, "steps": 1}
SETTINGS |= {"tokenizer": "byte", "lr": 1e-30, "device": "cpu", "protocol": "None"}
"""A model that learns nothing at any nearby learning rate, and so gains from any prior."""


def write(name, text):
    path = Path("ideas", f"{name}.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return str(path)


def boost(name, letters, amount=2.0, variant=None):
    """An idea that raises the logits of some bytes, which helps if those are common."""
    return write(
        name, BOOST.format(name=name, letters=letters, amount=amount, variant=variant or name)
    )


def activation(name, body="pass", top=""):
    return write(name, ACTIVATION.format(name=name, body=body, top=top))


def decisions(answer):
    return {idea["arm"]: idea["decision"] for idea in answer["ideas"]}


def history(board="runs/board"):
    """The bytes of every file that records an entry, a champion or a finished run."""
    files = (path for path in Path(board).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name != ".lock"}
