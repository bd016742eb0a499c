"""GPT-2's embedding, norm, feed-forward network and head, and the layers that variants share."""

from typing import Any

from torch import Tensor, nn

from gptlab.model import fast
from gptlab.model.context import Context
from gptlab.model.roles import declare
from gptlab.model.slots import Spec


class Embedding(nn.Embedding):
    """The token embedding, plus whatever the position scheme adds to it."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.vocab_size, spec.width)
        self.weight = spec.shared("token table", lambda: self.weight)

    def forward(self, ids: Tensor, context: Context | None = None) -> Any:
        """Return the embeddings of `ids`, with their positions added if `context` is given."""
        x = super().forward(ids)
        return x if context is None else context.position.embed(x, context.positions)


class Head(nn.Linear):
    """The output layer: logits = x Wᵀ, where W is the token embedding unless it is untied."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.width, spec.vocab_size, bias=False)
        if spec.tie_embeddings:
            self.weight = spec.shared("token table", lambda: self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return fast.logits(input, self.weight) if self.bias is None else super().forward(input)


def layer_norm(spec: Spec) -> nn.Module:
    """y = gain · (x − mean) / √(variance + ε) + bias. Ba et al., arXiv 1607.06450."""
    return nn.LayerNorm(spec.width, eps=spec.norm_eps, bias=spec.bias)


class FeedForward(nn.Module):
    """y = down(gelu(up(x))), four times as wide inside. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden = spec.ffn_width or 4 * spec.width
        self.up = nn.Linear(spec.width, hidden, bias=spec.bias)
        self.down = declare(nn.Linear(hidden, spec.width, bias=spec.bias), writes_residual=True)

    def activate(self, hidden: Tensor) -> Tensor:
        """Apply the nonlinearity, which a subclass may replace."""
        return fast.gelu(hidden)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(self.activate(self.up(x)))
        return y


class Dropout(nn.Dropout):
    """`nn.Dropout`, with a faster implementation on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        return fast.dropout(input, self.p) if self.training and self.p else input
