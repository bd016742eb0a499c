"""Scoring a model on fixed windows, with dropout off."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from gptlab.data.batches import scoring_batches
from gptlab.data.corpus import Split
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.gpt import GPT
from gptlab.training.machine import ALONE, Machine, World


@dataclass(frozen=True)
class Score:
    loss: float
    """Nats for each token."""
    tokens: int
    bytes: float | None

    @property
    def bpb(self) -> float | None:
        """Bits for each UTF-8 byte. End-of-text adds nats but no bytes."""
        return self.loss * self.tokens / (math.log(2) * self.bytes) if self.bytes else None

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf

    def metrics(self, prefix: str) -> dict[str, float]:
        values = {"loss": self.loss, "perplexity": self.perplexity, "bpb": self.bpb}
        return {prefix + name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Evaluator:
    model: GPT
    machine: Machine
    context: int
    batch_size: int
    world: World = ALONE
    after_batch: Callable[[int], None] = lambda tokens: None

    def score(self, split: Split, tokenizer: Tokenizer | None, limit: int | None = None) -> Score:
        """Over the whole split, or its first `limit` tokens."""
        length, text_bytes = len(split.tokens), split.bytes
        if limit is not None and limit < length:
            length, ids = limit, split.tokens.read(0, limit).tolist()
            text_bytes = sum(len(tokenizer.tokens[id]) for id in ids) if tokenizer else None
        end_of_text = tokenizer.end_of_text if tokenizer else None
        batches = scoring_batches(split.tokens, length, self.context, self.batch_size, end_of_text)
        return Score(*self.mean_loss(batches), text_bytes)

    @torch.no_grad()
    def mean_loss(self, batches: Iterable[Tensor]) -> tuple[float, int]:
        """With the number of tokens scored. Each batch goes to exactly one rank."""
        self.model.eval()
        losses, sizes = [], []
        for batch in itertools.islice(batches, self.world.rank, None, self.world.size):
            windows = self.machine.upload(batch)
            with self.machine.autocast():
                losses.append(self.model(windows[:, :-1], windows[:, 1:]).value)
            sizes.append(windows[:, 1:].numel())
            self.after_batch(sizes[-1])
        means = torch.stack(losses).tolist() if losses else []
        own = sum(mean * size for mean, size in zip(means, sizes, strict=True))
        nats, tokens = self.world.sum([own, sum(sizes)])
        return nats / tokens, int(tokens)
