"""Gated attention: each token decides how much of what its heads gathered to keep."""

from einops import rearrange
from torch import Tensor, nn

from gptlab import Attention, Context, Modifier, Spec, Variant, hookimpl


class Gated(Modifier):
    """heads · sigmoid(W x), before the output projection. Qiu et al., arXiv 2505.06708."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        # One gate for each head, which costs almost nothing, so that budgets stay equal.
        self.gate = nn.Linear(spec.width, spec.heads, bias=False)

    def on_heads(self, y: Tensor, x: Tensor, context: Context) -> Tensor:
        gates: Tensor = self.gate(x).sigmoid()
        return y * rearrange(gates, "batch time head -> batch head time 1")

    def start_as_identity(self, module: nn.Module) -> None:
        """Open every gate halfway, and double the output projection to make up for that."""
        layers = [each.out for each in module.modules() if isinstance(each, Attention)]
        if layers and all(layer.weight is not None for layer in layers):
            self.gate.weight.zero_()
            for layer in layers:
                layer.weight.mul_(2)


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "gated", Gated)]
