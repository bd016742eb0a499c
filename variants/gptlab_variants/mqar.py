"""Associative recall: key-value pairs, and then the keys again, each asking for its value."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from gptlab import GptlabError, Task, TaskSpec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    pairs: int | None = option(
        None,
        "Key-value pairs in a sequence; a quarter of --context.",
        above=0,
        derive=lambda model: max(1, model.context // 4),
    )


class AssociativeRecall(Task):
    """k₁ v₁ k₂ v₂ … k₂ k₁ → v₂ v₁: multi-query associative recall. Arora et al., arXiv 2312.04927.

    The lower half of the vocabulary are keys, and the upper half values. A query's value is only a
    target, so no earlier answer helps with a later one.
    """

    settings: ClassVar[dict[str, Any]] = {
        "layers": 2,
        "heads": 4,
        "width": 64,
        "context": 64,
        "vocab_size": 128,
        "batch_size": 32,
        "steps": 600,
        "lr": 0.003,
    }

    def __init__(self, spec: TaskSpec, options: Options) -> None:
        super().__init__(spec)
        self.pairs, self.keys = options.pairs or 1, spec.vocab_size // 2
        if 3 * self.pairs > spec.context or self.pairs > self.keys:
            raise GptlabError(
                f"--mqar-pairs {self.pairs} needs a --context of at least {3 * self.pairs}, and a "
                f"--vocab-size of at least {2 * self.pairs}."
            )

    def batch(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        pairs, queries = self.pairs, self.spec.context - 2 * self.pairs
        keys = torch.rand(count, self.keys, generator=generator).argsort()[:, :pairs]  # distinct
        values = torch.randint(self.keys, self.spec.vocab_size, keys.shape, generator=generator)
        asked = torch.rand(count, queries, generator=generator).argsort() % pairs
        listed = torch.stack([keys, values], dim=-1).flatten(1)
        inputs = torch.cat([listed, keys.gather(1, asked)], dim=1)
        targets = torch.cat([listed, values.gather(1, asked)], dim=1)
        return inputs, targets, (torch.arange(self.spec.context) >= 2 * pairs).expand(count, -1)


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("task", "mqar", AssociativeRecall, Options)]
