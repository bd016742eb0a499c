"""Soft-capped logits: none can grow past a bound."""

from dataclasses import dataclass

from torch import Tensor

from gptlab import Modifier, Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    cap: float = option(30.0, "The bound on the logits.", above=0)


class SoftCap(Modifier):
    """logits = cap · tanh(logits / cap). As in Gemma 2, arXiv 2408.00118."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.cap = options.cap

    def on_output(self, y: Tensor, x: Tensor, context: None) -> Tensor:
        return self.cap * (y.float() / self.cap).tanh()


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("lm-head", "softcap", SoftCap, Options)]
