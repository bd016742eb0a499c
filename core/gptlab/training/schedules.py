"""What a schedule's builder is told, and GPT-2's cosine."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gptlab.config import Config
from gptlab.registry import Registry

Schedule = Callable[[int], float]
"""From an update's number, counting from 1, to its share of the peak rate."""


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec:
    steps: int
    warmup: int
    """Always fewer than `steps`."""
    floor: float
    """The last update's share of the peak rate."""


def cosine(spec: ScheduleSpec) -> Schedule:
    """A linear warm-up, then half a cosine. Loshchilov and Hutter, arXiv 1608.03983."""

    def share(step: int) -> float:
        if step <= spec.warmup:
            return step / spec.warmup
        progress = (step - spec.warmup) / (spec.steps - spec.warmup)
        return spec.floor + (1 - spec.floor) * (1 + math.cos(math.pi * progress)) / 2

    return share


def build_schedule(config: Config, registry: Registry, steps: int) -> Schedule:
    training = config.training
    floor = (training.min_lr or 0) / training.lr
    spec = ScheduleSpec(steps=steps, warmup=training.warmup_steps(steps), floor=floor)
    built: Schedule = registry.build("schedule", training.schedule, spec, config.variant_options)
    return built
