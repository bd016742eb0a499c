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
    """k₁ v₁ k₂ v₂ … k₂ → v₂: multi-query associative recall. Arora et al., arXiv 2312.04927.

    Any token may be a key in one sequence and a value in the next. If each has one role, as in the
    paper, a short run seldom learns more than to guess among the values that it has seen.
    """

    settings: ClassVar[dict[str, Any]] = {
        "layers": 2,
        "heads": 4,
        "width": 64,
        "context": 32,
        "vocab_size": 64,
        "init_std": 0.1,
        "batch_size": 32,
        "steps": 1000,
        "optimizer": "muon",
        "muon_momentum": 0.85,
        "schedule": "wsd",
        "lr": 0.01,
        "min_lr": 0,
        "warmup": "5%",
    }

    def __init__(self, spec: TaskSpec, options: Options) -> None:
        super().__init__(spec)
        self.pairs = options.pairs or 1
        needs = f"mqar with {self.pairs} pairs needs a"
        if 4 * self.pairs > spec.context:
            raise GptlabError(f"{needs} --context of at least {4 * self.pairs}.")
        if 2 * self.pairs > spec.vocab_size:
            raise GptlabError(
                f"{needs} --vocab-size of at least {2 * self.pairs}. Or lower --mqar-pairs."
            )

    def batch(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        context, pairs = self.spec.context, self.pairs
        distinct = torch.rand(count, self.spec.vocab_size, generator=generator).argsort()
        listed = distinct[:, : 2 * pairs].view(count, pairs, 2)
        # With replacement, or the last answers could be found by elimination.
        asked = torch.randint(pairs, (count, context // 2 + 1 - pairs, 1), generator=generator)
        ids = torch.cat([listed, listed.take_along_dim(asked, dim=1)], dim=1).flatten(1)
        positions = torch.arange(context).expand(count, -1)
        is_query = (positions >= 2 * pairs) & (positions % 2 == 0)
        return ids[:, :context], ids[:, 1 : context + 1], is_query


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("task", "mqar", AssociativeRecall, Options)]
