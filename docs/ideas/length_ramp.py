"""Short sequences first (Press et al., arXiv 2012.15832): `--sampler length-ramp`."""

from gptlab import Sampler, Variant, hookimpl


class LengthRamp(Sampler):
    """A quarter of the context, then a half, then all of it, at the same tokens in each step."""

    def shape(self, step):
        done = step / self.spec.steps
        pieces = 4 if done <= 0.2 else 2 if done <= 0.4 else 1
        return pieces * self.spec.sequences, max(1, self.spec.context // pieces)


@hookimpl
def gptlab_variants():
    return [Variant("sampler", "length-ramp", LengthRamp)]
