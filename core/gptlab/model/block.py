"""One transformer block."""

from collections.abc import Callable

from torch import Tensor, nn

from gptlab.model.context import Context
from gptlab.model.layers import Dropout
from gptlab.model.output import Extras, Output
from gptlab.model.spec import Spec

Step = Callable[[Tensor], Tensor]


class Block(nn.Module):
    """x + branch(norm(x)), for attention and then the feed-forward. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.attn_norm = spec.build("norm")
        self.attn = spec.build("attn")
        self.ffn_norm = spec.build("norm")
        self.ffn = spec.build("ffn")
        self.dropout = Dropout(spec.dropout)

    def join(self, x: Tensor, norm: Step, branch: Step) -> Tensor:
        """How a branch and its norm meet the residual stream."""
        return x + branch(norm(x))

    def forward(self, x: Tensor, context: Context) -> Output[Tensor]:
        extras = Extras()
        x = self.join(
            x,
            norm=lambda x: extras.take(self.attn_norm(x)),
            branch=lambda x: self.dropout(extras.take(self.attn(x, context))),
        )
        x = self.join(
            x,
            norm=lambda x: extras.take(self.ffn_norm(x)),
            branch=lambda x: self.dropout(extras.take(self.ffn(x))),
        )
        return extras.attach(x)
