"""No position scheme at all."""

from gptlab import Position, Variant, hookimpl


class NoPosition(Position):
    """Only the causal mask carries order. Haviv et al., arXiv 2203.16634."""


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("pos", "none", NoPosition)]
