"""Warm-up, stable, decay: the rate holds its peak, and falls only at the end."""

from collections.abc import Callable
from dataclasses import dataclass

from gptlab import ScheduleSpec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    decay: float = option(0.2, "Share of the steps in the final fall.", above=0, at_most=1)


def warmup_stable_decay(spec: ScheduleSpec, options: Options) -> Callable[[int], float]:
    """A linear rise, a plateau and a linear fall. Hägele et al., arXiv 2405.18392.

    It ends at --min-lr, as the cosine does. Theirs ends at zero, which is --min-lr 0.
    """
    falling = max(1, min(round(options.decay * spec.steps), spec.steps - spec.warmup))

    def share(step: int) -> float:
        if step <= spec.warmup:
            return step / spec.warmup
        return spec.floor + (1 - spec.floor) * min(1, (spec.steps - step) / falling)

    return share


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("schedule", "wsd", warmup_stable_decay, Options)]
