"""A norm between the embeddings and the first block."""

from torch import Tensor

from gptlab import Context, Modifier, Output, Spec, Variant, hookimpl


class Normed(Modifier):
    """x = norm(token + position), with the run's --norm. As in BLOOM, arXiv 2211.05100."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.norm = spec.build("norm")

    def on_output(self, y: Tensor, x: Tensor, context: Context) -> Tensor | Output[Tensor]:
        normed: Tensor | Output[Tensor] = self.norm(y)
        return normed


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("embed", "normed", Normed)]
