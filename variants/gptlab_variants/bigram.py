"""A second embedding, for each token together with the one before it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from gptlab import Context, Modifier, Spec, Variant, hookimpl, option

PRIME = 2**31 - 1


@dataclass(frozen=True)
class Options:
    rows: int = option(8, "Rows of the bigram embedding, per token of the vocabulary.", above=0)


class Bigram(Modifier):
    """x + embedding[hash(token, previous token)]. After Huang et al., arXiv 2501.16975.

    A lookup costs no FLOPs, so a model that is short of compute learns pairs for free. It learns
    them by heart, though, and gains nothing on text that it reads many times.
    """

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        self.table = nn.Embedding(options.rows * spec.vocab_size, spec.width)

    def on_output(self, y: Tensor, x: Tensor, context: Context) -> Tensor:
        ids = context.ids
        (recent,) = context.remember(self, ids[..., None], last=1)
        # From 1, so that 0 stands for the start of the sequence.
        before = F.pad(recent[..., 0] + 1, (1, 0))[:, -ids.shape[1] - 1 : -1]
        hashed = (ids * 1_000_003 + before * 36_313) % PRIME
        rows: Tensor = self.table(hashed % self.table.num_embeddings)
        return y + rows

    def start_as_identity(self, module: nn.Module) -> None:
        self.table.weight.zero_()


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("embed", "bigram", Bigram, Options)]
