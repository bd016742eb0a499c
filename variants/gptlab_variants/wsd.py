"""Warm-up, stable, decay: the learning rate holds its peak, and falls only at the end."""

from collections.abc import Callable
from dataclasses import dataclass

from gptlab import ScheduleSpec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    decay: float = option(0.2, "Fraction of the steps in the final decay.", above=0, at_most=1)


def warmup_stable_decay(spec: ScheduleSpec, options: Options) -> Callable[[int], float]:
    """A linear rise, a plateau and a linear fall. Hägele et al., arXiv 2405.18392.

    It ends at --min-lr, as the cosine does. Theirs ends at zero, which is --min-lr 0.
    """
    decay_steps = max(1, min(round(options.decay * spec.steps), spec.steps - spec.warmup))

    def lr_scale(step: int) -> float:
        """Return the learning rate at `step`, as a fraction of the peak."""
        if step <= spec.warmup:
            return step / spec.warmup
        return spec.floor + (1 - spec.floor) * min(1, (spec.steps - step) / decay_steps)

    return lr_scale


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("schedule", "wsd", warmup_stable_decay, Options)]
