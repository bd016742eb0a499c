"""LoRA: each matrix stays as it is, and a correction of low rank is trained beside it."""

from dataclasses import dataclass

from torch import Tensor, nn

from gptlab import LinearSpec, Modifier, Variant, declare, hookimpl, option


@dataclass(frozen=True)
class Options:
    rank: int = option(8, "The rank of each correction.", above=0, at_most=2**16)
    alpha: float = option(16.0, "Each correction is multiplied by alpha / rank.", above=0)


class LowRankAdapter(Modifier):
    """y = W x + (α / r) B A x, with W frozen and B zero at first. Hu et al., arXiv 2106.09685."""

    freezes_layer = True

    def __init__(self, spec: LinearSpec, options: Options) -> None:
        super().__init__(spec)
        self.scale = options.alpha / options.rank
        # torch's own init, as in the paper's code, so that the usual learning rates apply.
        self.a = declare(nn.Linear(spec.inputs, options.rank, bias=False), keep_init=True)
        self.b = nn.Linear(options.rank, spec.outputs, bias=False)
        nn.init.zeros_(self.b.weight)

    def on_output(self, y: Tensor, x: Tensor, context: object) -> Tensor:
        correction: Tensor = self.b(self.a(x) * self.scale)
        return y + correction


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("linear", "lora", LowRankAdapter, Options)]
