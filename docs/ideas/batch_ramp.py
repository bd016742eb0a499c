"""Small batches first, while the gradient has little noise: `--sampler batch-ramp`."""

from gptlab import Sampler, Variant, hookimpl


class BatchRamp(Sampler):
    """The batch grows from a quarter of its size to all of it, over the first half of the steps."""

    def shape(self, step):
        fraction = min(1, 0.25 + 1.5 * step / self.spec.steps)
        return max(1, round(fraction * self.spec.sequences)), self.spec.context


@hookimpl
def gptlab_variants():
    return [Variant("sampler", "batch-ramp", BatchRamp)]
