"""μP: scaling rules under which the best --lr stays the same as the model widens."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from gptlab import Context, GptlabError, Init, Modifier, Spec, Variant, Weight, hookimpl, option


@dataclass(frozen=True)
class Options:
    base_width: int = option(128, "The width at which the model is GPT-2's own.", above=0)
    base_heads: int | None = option(
        None,
        "The number of heads at the base width. The default is --heads.",
        above=0,
        derive=lambda model: model.heads,
    )
    rules: Literal["adamw", "muon", "legacy"] | None = option(
        None,
        "The optimizer whose scaling rules apply. The default is --optimizer. legacy is for runs "
        "that earlier releases stored.",
    )


class MuP(Init):
    """With m = width / base: hidden variances ÷ m, their learning rates ÷ m, and logits ÷ m.

    Muon's learning rates are divided by √m instead. Attention scores are multiplied by
    √(base head size) / head size. Yang et al., arXiv 2203.03466.
    """

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.rules = options.rules or spec.optimizer
        if not options.rules and self.rules not in ("adamw", "muon"):
            raise GptlabError(
                f"--init mup has no scaling rules for --optimizer {spec.optimizer}. Use adamw or "
                "muon. For an optimizer that normalises each entry's update as Adam does, add "
                "--mup-rules adamw."
            )
        self.m = spec.width / options.base_width
        base_heads = options.base_heads or spec.heads
        self.base_head_size = 1 if self.rules == "legacy" else options.base_width / base_heads

    def is_hidden(self, weight: Weight) -> bool:
        """Return whether a weight's inputs and its outputs both grow with the width."""
        is_depthwise = weight.values.ndim == 3 and weight.values.shape[1] == 1
        if is_depthwise and self.rules != "legacy":
            return False  # each output reads one channel, so it scales as a vector of gains does
        return weight.role in ("hidden", "residual")

    def fill(self, weight: Weight) -> None:
        """Initialise a weight as GPT-2 does, and divide a hidden one by √m."""
        super().fill(weight)
        if self.is_hidden(weight):
            weight.values.mul_(self.m**-0.5)

    def rate(self, weight: Weight) -> float:
        """Return the learning rate multiplier that keeps the spectral norm of a weight's update."""
        if not self.is_hidden(weight):
            return 1
        # That norm grows as m under Adam, and as √m under Muon, which leaves convolutions to Adam.
        is_orthogonalised = self.rules == "muon" and weight.values.ndim == 2
        return 1 / math.sqrt(self.m) if is_orthogonalised else 1 / self.m

    def modifier(self, slot: str, spec: Spec) -> Modifier | None:
        """Return the modifier that scales the attention's queries or the head's input."""
        if slot == "attn":  # which already divides by the root of the head size
            return ScaledQueries(spec, (spec.head_size / self.base_head_size) ** -0.5)
        # A modified head rounds differently, so at the base width it is left as the baseline's.
        if slot == "lm_head" and (self.m != 1 or self.rules == "legacy"):
            return ScaledInput(spec, 1 / self.m)
        return None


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
