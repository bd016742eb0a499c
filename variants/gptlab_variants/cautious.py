"""Cautious updates: a weight does not move where its momentum and its gradient disagree."""

from torch import Tensor

from gptlab import OptimizerModifier, Variant, WeightUpdate, hookimpl


class Cautious(OptimizerModifier):
    """W += u · m / mean(m), where m is 1 if u goes downhill. Liang et al., arXiv 2411.16085."""

    def on_change(self, change: Tensor, update: WeightUpdate) -> Tensor:
        # A change that was too small to move its weight is 0 here, and is not taken for uphill.
        is_uphill = change.sign() == update.gradient.sign()
        mask = ((update.gradient != 0) & ~is_uphill).to(change.dtype)
        return change * mask / mask.mean().clamp(min=1e-3)


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("optimizer", "cautious", Cautious)]
