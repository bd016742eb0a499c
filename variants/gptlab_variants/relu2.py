"""Squared ReLU in place of GELU."""

from torch import Tensor

from gptlab import FeedForward, Variant, hookimpl


class SquaredReLU(FeedForward):
    """y = down(max(0, up(x))²). So et al., arXiv 2109.08668."""

    def activate(self, hidden: Tensor) -> Tensor:
        positive = hidden.relu()
        return positive * positive  # not square(), which CUDA's autocast does in fp32


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("ffn", "relu2", SquaredReLU)]
