"""The z-loss: a push that keeps the softmax's denominator near 1."""

from dataclasses import dataclass

from torch import Tensor

from gptlab import Modifier, Output, Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    weight: float = option(1e-4, "The z-loss's weight in the training loss.", at_least=0)


class ZLoss(Modifier):
    """loss + weight · (ln Σ exp logits)². Chowdhery et al., arXiv 2204.02311."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.weight = options.weight

    def on_output(self, losses: Tensor, logits: Tensor, targets: Tensor) -> Output[Tensor]:
        return Output(losses, {"zloss/loss": self.weight * logits.logsumexp(-1).square().mean()})


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("loss", "zloss", ZLoss, Options)]
