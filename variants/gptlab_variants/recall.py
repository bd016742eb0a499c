"""Recall: what followed the same few tokens earlier in the sequence is likely to follow again."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlab import Context, GptlabError, Modifier, Spec, Variant, hookimpl

LONGEST, MATCHES = 3, 3


class Recall(Modifier):
    """norm(y) + Σ gate · norm(head[follower]). After Akyürek et al.'s n-gram heads, 2024.

    The followers came after the latest MATCHES copies of the last 1 to LONGEST tokens. Adding a
    token's row of the head raises its logit. A large model learns such copying as induction heads;
    a small one has no time to, and gains most on names and in a long --context.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.vocab_size = spec.vocab_size
        self.gate = nn.Linear(spec.width, LONGEST * MATCHES, bias=False)
        self.offset = nn.Parameter(torch.ones(LONGEST * MATCHES))

    def on_output(self, y: Tensor, x: Tensor, context: Context) -> Tensor:
        """Add to the final hidden states the head's rows for the tokens that may recur."""
        _, time, width = y.shape
        head = getattr(context.head, "weight", None)
        if head is None or head.shape != (self.vocab_size, width):
            raise GptlabError("recall needs a head whose weight has a row for each token.")
        ids = context.remember(self, context.ids[..., None])[0][..., 0]
        positions = followers(ids, self.vocab_size)[:, -time:]
        tokens = ids.gather(1, positions.flatten(1)).view_as(positions)
        # A gradient into the head from here would cost a tenth more time and gain nothing.
        rows = F.embedding(tokens, F.rms_norm(head.detach(), (width,)))
        y = F.rms_norm(y, (width,))
        gates: Tensor = (self.gate(y) + self.offset) * (positions > 0) / LONGEST
        return y + (gates[..., None, :] @ rows).squeeze(-2)

    def start_as_identity(self, module: nn.Module) -> None:
        """Close the gates. What is left, a rescaling, is undone by the final norm."""
        self.gate.weight.zero_()
        self.offset.zero_()


def followers(ids: Tensor, vocab_size: int) -> Tensor:
    """Return the positions of the tokens that followed earlier copies of each token's n-grams.

    The result is (batch, time, LONGEST · MATCHES). Position 0 follows nothing, so it means no
    match.
    """
    keys, matches = torch.zeros_like(ids), []
    for _ in range(LONGEST):
        keys = F.pad(keys[:, :-1], (1, 0)) * (vocab_size + 1) + ids + 1
        # A stable sort puts each n-gram right after its latest copy, without comparing all pairs.
        ordered, order = keys.sort(stable=True)
        after_copy = (order[:, :-1] + 1) * (ordered[:, :-1] == ordered[:, 1:])
        latest = torch.zeros_like(ids).scatter(1, order[:, 1:], after_copy)
        matches.append(latest)
        for _ in range(MATCHES - 1):
            matches.append(F.pad(latest, (1, 0)).gather(1, matches[-1]))
    return torch.stack(matches, dim=-1)


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("stack", "recall", Recall)]
