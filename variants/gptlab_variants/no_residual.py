"""A block with no residual connection, to see what one is worth."""

from collections.abc import Callable

from torch import Tensor

from gptlab import Block, Variant, hookimpl

Step = Callable[[Tensor], Tensor]


class NoResidual(Block):
    """branch(norm(x)), with no x added back. Compare He et al., arXiv 1512.03385."""

    def join(self, x: Tensor, norm: Step, branch: Step) -> Tensor:
        return branch(norm(x))


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("block", "no-residual", NoResidual)]
