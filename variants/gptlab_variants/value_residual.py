"""Value residual: later layers mix the first layer's values into their own."""

import torch
from torch import Tensor, nn

from gptlab import Context, GptlabError, Modifier, Spec, Variant, hookimpl


class ValueResidual(Modifier):
    """v = (1 − λ) v + λ v₁, with λ learnt in each layer, from ½. Zhou et al., arXiv 2410.17897."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        is_first = spec.shared("value-residual", lambda: spec.layer) == spec.layer
        self.share = None if is_first else nn.Parameter(torch.tensor(0.5))

    def on_qkv(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        first = context.shared.setdefault("value-residual", v)
        if first.shape != v.shape:
            raise GptlabError(
                "Value residual needs as many K/V heads in every layer as in the first."
            )
        return q, k, v if self.share is None else v + self.share * (first - v)

    def start_as_identity(self, module: nn.Module) -> None:
        if self.share is not None:
            self.share.zero_()


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "value-residual", ValueResidual)]
