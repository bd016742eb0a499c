"""Validation under --task: the loss and the task's own metrics, on each of its sets."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlab.config.resolve import Config
from gptlab.data.batches import Batch
from gptlab.data.task import MEAN_LOSS, Task
from gptlab.data.task_batches import TaskData
from gptlab.model.build import with_longer_context
from gptlab.model.gpt import GPT
from gptlab.training.machine import Machine

MEAN_LOSS_KEY = f"val/{MEAN_LOSS}"
TaskScores = dict[str, float | Literal["cannot"]]
"""Each score by name. It is "cannot" if the model has no weights for so long a sequence."""


def score_task(model: GPT, config: Config, data: TaskData, machine: Machine) -> dict[str, float]:
    """Return the model's scores as metrics such as val/accuracy, without those that it cannot."""
    scores: dict[str, float] = {}
    for suffix, batch in data.validation.items():
        if scored := with_longer_context(model, config, batch.inputs.shape[1]):
            found = _score(scored, data.task, batch.split(config.training.batch_size), machine)
            scores |= {f"val/{name}{suffix}": value for name, value in found.items()}
    return scores


@torch.no_grad()
def _score(model: GPT, task: Task, batches: list[Batch], machine: Machine) -> dict[str, float]:
    """Return the mean loss of the targets that count, and each metric's mean over sequences."""
    values: dict[str, list[Tensor]] = defaultdict(list)
    for inputs, targets, mask in batches:
        assert mask is not None
        with machine.autocast():
            logits = model.eval().logits(machine.to_device(inputs.clone())).float().cpu()
        values["loss"].append(F.cross_entropy(logits[mask], targets[mask], reduction="none"))
        for name, metric in task.metrics(logits, targets.clone(), mask.clone()).items():
            values[name].append(metric)
    return {name: torch.cat(parts).double().mean().item() for name, parts in values.items()}


def by_name(data: TaskData, metrics: Mapping[str, float]) -> TaskScores:
    """Return every score of the task, from the metrics of one validation."""
    return {name: metrics.get(f"val/{name}", "cannot") for name in data.score_names}
