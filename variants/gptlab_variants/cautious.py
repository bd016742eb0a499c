"""Cautious updates: a weight does not move where its momentum and its gradient disagree."""

from torch import Tensor

from gptlab import OptimizerModifier, Variant, WeightUpdate, hookimpl


class Cautious(OptimizerModifier):
    """W += u · m / mean(m), where m is 1 if u goes downhill. Liang et al., arXiv 2411.16085."""

    def on_change(self, change: Tensor, update: WeightUpdate) -> Tensor:
        # By signs, since the product of two tiny numbers would round to zero.
        mask = (change.sign() * update.gradient < 0).to(change.dtype)
        return change * mask / mask.mean().clamp(min=1e-3)


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("optimizer", "cautious", Cautious)]
