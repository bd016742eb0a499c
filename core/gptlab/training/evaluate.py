"""Scoring a model on fixed windows, with dropout off."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlab.data.batches import Batch, eval_batches, read_batch
from gptlab.data.corpus import Corpus, Split
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.gpt import GPT
from gptlab.model.head import compute_logits
from gptlab.support.seeds import generator_for
from gptlab.training.machine import Machine

TRAIN_SAMPLE_TOKENS = 8192
"""How much of the training split is scored, with dropout off, at each validation."""
EVAL_SPEEDUP = 3
"""Tokens, in the same time."""
_PROBE_TOKENS = 512
_MOST_LOGITS = 2**24


@dataclass(frozen=True)
class Score:
    loss: float
    """Nats for each token."""
    tokens: int
    bytes: float | None
    by_position: list[float] | None = None
    """The loss at each place in a window."""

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
    after_batch: Callable[[int], None] = lambda tokens: None

    def validate(self, corpus: Corpus, limit: int | None) -> dict[str, float]:
        """A run's metrics: on a sample of the training split, and on the validation split."""
        # The same evenly spaced windows every time, so that the gap to validation means something.
        whole = (len(corpus.train.tokens) - 1) // self.context
        wanted = min(whole, math.ceil(TRAIN_SAMPLE_TOKENS / self.context))
        starts = [index * whole // wanted * self.context for index in range(wanted)]
        sample = read_batch(corpus.train.tokens, starts, self.context).split(self.batch_size)
        metrics = {"train/eval_loss": self.mean_loss(sample)[0]}
        if len(corpus.val.tokens) > (corpus.tokenizer is None):
            metrics |= self.score(corpus.val, corpus.tokenizer, limit).metrics("val/")
        return metrics

    def score(
        self,
        split: Split,
        tokenizer: Tokenizer | None,
        limit: int | None = None,
        by_position: bool = False,
    ) -> Score:
        """Over the whole split, or its first `limit` tokens."""
        length, text_bytes = len(split.tokens), split.bytes
        if limit is not None and limit < length:
            length, ids = limit, split.tokens.read(0, limit).tolist()
            text_bytes = sum(len(tokenizer.tokens[id]) for id in ids) if tokenizer else None
        end_of_text = tokenizer.end_of_text if tokenizer else None
        batches = eval_batches(split.tokens, length, self.context, self.batch_size, end_of_text)
        if not by_position:
            return Score(*self.mean_loss(batches), text_bytes)
        nats, counts = self._nats_by_position(batches)
        tokens, means = int(counts.sum()), (nats / counts)[counts > 0].tolist()
        return Score(nats.sum().item() / tokens, tokens, text_bytes, means)

    @torch.no_grad()
    def _nats_by_position(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        """Their sum, and how many windows reach that far."""
        model, rows = self.model.eval(), max(1, _MOST_LOGITS // self.model.spec.vocab_size)
        nats, counts = torch.zeros(2, self.context, dtype=torch.float64)
        for batch in batches:
            inputs, targets, _ = batch.map(self.machine.to_device)
            with self.machine.autocast():
                hidden = model.features(inputs).value.flatten(0, 1)
                losses = [
                    F.cross_entropy(compute_logits(model.head, x).float(), y, reduction="none")
                    for x, y in zip(hidden.split(rows), targets.flatten().split(rows), strict=True)
                ]
            nats[: targets.shape[1]] += torch.cat(losses).view_as(targets).sum(0).cpu()
            counts[: targets.shape[1]] += len(targets)
            self.after_batch(targets.numel())
        return nats, counts

    @torch.no_grad()
    def mean_loss(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """With the number of tokens scored. Each batch goes to exactly one rank."""
        self.model.eval()
        losses, sizes = [], []
        for batch in itertools.islice(batches, self.machine.rank, None, self.machine.ranks):
            if not batch.target_count:
                continue
            with self.machine.autocast():
                losses.append(self.model(*batch.map(self.machine.to_device).args).value)
            sizes.append(batch.target_count)
            self.after_batch(sizes[-1])
        means = torch.stack(losses).tolist() if losses else []
        own = sum(mean * size for mean, size in zip(means, sizes, strict=True))
        nats, tokens = self.machine.sum([own, sum(sizes)])
        return nats / tokens, int(tokens)


@torch.no_grad()
def initial_loss(model: GPT) -> float:
    """On random tokens, where ln(vocabulary) is the best that any model can do."""
    length = min(model.spec.context, 128)
    shape = -(-_PROBE_TOKENS // length), length + 1
    ids = torch.randint(model.spec.vocab_size, shape, generator=generator_for("inspect"))
    return float(model.eval()(*Batch.from_sequences(ids).args).value)
