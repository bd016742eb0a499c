"""Outputs that start at zero, so that every block starts as the identity."""

from gptlab import Modifier, Variant, Weight, hookimpl


class ZeroOut(Modifier):
    """W = 0 in each branch's last layer and an untied head. Zhang et al., arXiv 1901.09321."""

    def on_weight(self, weight: Weight) -> None:
        if weight.role in ("residual", "head"):
            weight.values.zero_()


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("init", "zero-out", ZeroOut)]
