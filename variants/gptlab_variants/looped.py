"""Shared layers: fewer blocks, run several times over, at the same depth and cost."""

from dataclasses import dataclass

from torch import nn

from gptlab import Spec, Stack, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    times: int = option(2, "How often each block runs; --layers stays the depth.", above=1)


class Looped(Stack):
    """Layer i runs block i mod ⌈layers / times⌉. After Dehghani et al., arXiv 1807.03819."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.period = -(-spec.layers // options.times)

    def build_block(self, spec: Spec) -> nn.Module:
        """Return the block that this layer shares with every `period`-th layer."""
        first = spec.layer % self.period
        return spec.shared(("looped", first), lambda: spec.build("block", layer=first))


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("stack", "looped", Looped, Options)]
