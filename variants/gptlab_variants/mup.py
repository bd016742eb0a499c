"""μP: scales and rates under which the best --lr stays the same as the model widens."""

from dataclasses import dataclass

from torch import Tensor

from gptlab import Context, Init, Modifier, Spec, Variant, Weight, hookimpl, option


@dataclass(frozen=True)
class Options:
    base_width: int = option(128, "The width at which nothing is divided.", above=0)


HIDDEN = "hidden", "residual"


class MuP(Init):
    """With m = width / base: hidden variance and rate ÷ m, logits ÷ m, and scores ÷ head size.

    The rules for Adam. Yang et al., arXiv 2203.03466.
    """

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.m = spec.width / options.base_width

    def fill(self, weight: Weight) -> None:
        super().fill(weight)
        if weight.role in HIDDEN:
            weight.values.mul_(self.m**-0.5)

    def rate(self, weight: Weight) -> float:
        return 1 / self.m if weight.role in HIDDEN else 1

    def modifier(self, slot: str, spec: Spec) -> Modifier | None:
        if slot == "attn":  # which already divides by the root of the head size
            return ScaledQueries(spec, spec.head_size**-0.5)
        return ScaledInput(spec, 1 / self.m) if slot == "lm_head" else None


class Scaled(Modifier):
    def __init__(self, spec: Spec, scale: float) -> None:
        super().__init__(spec)
        self.scale = scale


class ScaledInput(Scaled):
    def on_input(self, x: Tensor, context: None) -> Tensor:
        return self.scale * x


class ScaledQueries(Scaled):
    def on_qkv(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.scale * q, k, v


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("init", "mup", MuP, Options)]
