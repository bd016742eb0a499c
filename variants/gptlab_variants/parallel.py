"""A block whose attention and feed-forward read the same input, side by side."""

from torch import Tensor, nn

from gptlab import Context, Extras, Output, Spec, Variant, hookimpl


class Parallel(nn.Module):
    """x + attn(norm(x)) + ffn(norm(x)), with one norm. Chowdhery et al., arXiv 2204.02311."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.norm = spec.build("norm")
        self.attn = spec.build("attn")
        self.ffn = spec.build("ffn")
        self.dropout = nn.Dropout(spec.dropout)

    def forward(self, x: Tensor, context: Context) -> Output[Tensor]:
        extras = Extras()
        normed = extras.take(self.norm(x))
        attended = extras.take(self.attn(normed, context))
        fed = extras.take(context.call(self.ffn, normed))
        return extras.attach(x + self.dropout(attended) + self.dropout(fed))


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("block", "parallel", Parallel)]
