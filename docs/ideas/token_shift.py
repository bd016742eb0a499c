"""A feed-forward with a state of its own: `--ffn token-shift`."""

import torch

from gptlab import FeedForward, Variant, hookimpl


class TokenShift(FeedForward):
    """ffn((x + the token before) / 2), after RWKV's channel mixing."""

    def forward(self, x, context):
        state = context.state(self)
        before = torch.cat([state.get("last", torch.zeros_like(x[:, :1])), x[:, :-1]], dim=1)
        state["last"] = x[:, -1:]
        return super().forward((x + before) / 2)


@hookimpl
def gptlab_variants():
    return [Variant("ffn", "token-shift", TokenShift)]
