"""Weight averaging in place of a decay: `--optimizer schedule-free --schedule flat`."""

import schedulefree

from gptlab import Variant, hookimpl


def schedule_free(spec):
    """Build the schedulefree package's AdamW. gptlab calls its train() and eval()."""
    groups = [
        {"params": [*spec.matrices, *spec.tables], "weight_decay": spec.weight_decay},
        {"params": spec.vectors, "weight_decay": 0.0},
    ]
    return schedulefree.AdamWScheduleFree(groups, lr=spec.lr, betas=spec.betas)


def flat(spec):
    """A warm-up, and then a constant learning rate."""
    return lambda step: min(1, step / max(1, spec.warmup))


@hookimpl
def gptlab_variants():
    return [Variant("optimizer", "schedule-free", schedule_free), Variant("schedule", "flat", flat)]
