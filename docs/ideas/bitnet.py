"""Ternary weights and 8-bit inputs (Ma et al., arXiv 2402.17764): `--linear bitnet`."""

from gptlab import Modifier, Variant, hookimpl


def rounded(x, unit, largest):
    """Round `x` to a multiple of `unit`, but pass its gradient straight through."""
    unit = unit.clamp(min=1e-5)
    return x + ((x / unit).round().clamp(-largest, largest) * unit - x).detach()


class BitNet(Modifier):
    """Each weight is −1, 0 or 1 times its matrix's mean magnitude."""

    def on_matrix(self, weight):
        return rounded(weight, weight.abs().mean(), 1)

    def on_input(self, x, context):
        return rounded(x, x.abs().amax(-1, keepdim=True) / 127, 127)


@hookimpl
def gptlab_variants():
    return [Variant("linear", "bitnet", BitNet)]
