"""A gate around any attention: `--attn gated --gated-inner gqa`."""

from dataclasses import dataclass

from torch import Tensor, nn

from gptlab import Context, Extras, Output, Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    inner: str = option("mha", "The attention behind the gate.", slot="attn")


class GatedAttention(nn.Module):
    """y = 2 sigmoid(W x) · attention(x)."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__()
        self.inner = spec.build("attn", options.inner)
        self.gate = nn.Linear(spec.width, spec.width, bias=False)
        nn.init.zeros_(self.gate.weight)  # so that training starts from the plain attention

    def forward(self, x: Tensor, context: Context) -> Output[Tensor]:
        extras = Extras()
        y = extras.take(self.inner(x, context))
        gate = 2 * self.gate(x).sigmoid()
        return extras.attach(Output(gate * y, metrics={"gated/mean": gate.mean()}))


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "gated", GatedAttention, Options)]
