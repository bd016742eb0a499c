"""Copying: a string of letters, a separator, and the string again."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from gptlab import GptlabError, Task, TaskSpec, Variant, hookimpl

START, SEPARATOR, FIRST_LETTER = range(3)
SHORTEST = 4


class Copying(Task):
    """a b c | → a b c, and scored at twice the trained length. Jelassi et al., arXiv 2402.01032.

    Training strings have from SHORTEST letters to as many as fit into the context.
    """

    settings: ClassVar[dict[str, Any]] = {
        "layers": 2,
        "heads": 4,
        "width": 64,
        "context": 33,
        "vocab_size": 28,
        "batch_size": 32,
        "steps": 1000,
        "lr": 0.003,
    }
    metric = "accuracy_2x"
    higher_is_better = True

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self.longest = (spec.context - 1) // 2
        if self.longest < SHORTEST or spec.vocab_size < FIRST_LETTER + 2:
            raise GptlabError(
                f"--task copy needs a --context of at least {2 * SHORTEST + 1}, and a --vocab-size "
                f"of at least {FIRST_LETTER + 2}."
            )

    def batch(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        lengths = torch.randint(SHORTEST, self.longest + 1, (count, 1), generator=generator)
        return self._copies(lengths, self.spec.context, generator)

    def tests(
        self, count: int, generator: torch.Generator
    ) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
        length = 2 * self.longest
        return {"2x": self._copies(torch.full((count, 1), length), 2 * length + 1, generator)}

    def _copies(
        self, lengths: Tensor, time: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a sequence of `time` tokens for each of `lengths`, which is (sequence, 1)."""
        shape = len(lengths), time + 1
        letters = torch.randint(FIRST_LETTER, self.spec.vocab_size, shape, generator=generator)
        turn, index = (
            torch.arange(time + 1) // (lengths + 1),
            torch.arange(time + 1) % (lengths + 1),
        )
        ids = letters.gather(1, index).where(index > 0, SEPARATOR)
        ids[:, 0] = START
        return ids[:, :-1], ids[:, 1:], ((turn == 1) & (index > 0))[:, 1:]


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("task", "copy", Copying)]
