"""μP: scaling rules under which the best --lr stays the same as the model widens."""

from dataclasses import dataclass

from torch import Tensor

from gptlab import Context, Init, Modifier, Spec, Variant, Weight, hookimpl, option


@dataclass(frozen=True)
class Options:
    base_width: int = option(128, "The width at which nothing is divided.", above=0)


HIDDEN = "hidden", "residual"


class MuP(Init):
    """With m = width / base: hidden variances and learning rates ÷ m, and logits ÷ m.

    Attention scores are divided by the head size, not its root. These are the rules for Adam.
    Yang et al., arXiv 2203.03466.
    """

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.m = spec.width / options.base_width

    def fill(self, weight: Weight) -> None:
        """Initialise a weight as GPT-2 does, and divide a hidden one by √m."""
        super().fill(weight)
        if weight.role in HIDDEN:
            weight.values.mul_(self.m**-0.5)

    def rate(self, weight: Weight) -> float:
        """Return the weight's learning rate multiplier: 1 / m if it is hidden, and otherwise 1."""
        return 1 / self.m if weight.role in HIDDEN else 1

    def modifier(self, slot: str, spec: Spec) -> Modifier | None:
        """Return the modifier that scales the attention's queries or the head's input."""
        if slot == "attn":  # which already divides by the root of the head size
            return ScaledQueries(spec, spec.head_size**-0.5)
        return ScaledInput(spec, 1 / self.m) if slot == "lm_head" else None


class Scaled(Modifier):
    """A modifier that multiplies something by a constant."""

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
