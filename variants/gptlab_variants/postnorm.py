"""The first transformer's block, which normalises after the sum."""

from collections.abc import Callable

from torch import Tensor

from gptlab import Block, Variant, hookimpl

Step = Callable[[Tensor], Tensor]


class PostNorm(Block):
    """norm(x + branch(x)). Vaswani et al., arXiv 1706.03762."""

    def join(self, x: Tensor, norm: Step, branch: Step) -> Tensor:
        return norm(x + branch(x))


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("block", "postnorm", PostNorm)]
