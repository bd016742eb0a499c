"""A sliding window: each token attends only to the few before it."""

from dataclasses import dataclass

from torch import Tensor

from gptlab import Modifier, Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    size: int | None = option(
        None,
        "Tokens that each one sees, itself included; a quarter of --context.",
        above=0,
        derive=lambda model: max(2, model.context // 4),
    )


class Window(Modifier):
    """Query t sees the keys from t − size + 1 to t. Beltagy et al., arXiv 2004.05150."""

    reach: int

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.reach = options.size or spec.context

    def on_mask(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        if len(keys) <= self.reach:
            return None  # with no mask at all, the fastest kernel runs
        return keys > queries[:, None] - self.reach


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "window", Window, Options)]
