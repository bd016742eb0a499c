"""Evaluation: scoring a model on fixed sequences, with dropout off."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlab.data.batches import Batch, eval_batches, overlapping_batches
from gptlab.data.corpus import Split
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.gpt import GPT
from gptlab.model.head import compute_logits
from gptlab.support.seeds import generator_for
from gptlab.training.machine import Machine

EVAL_SPEEDUP = 3
"""How many times faster a token is scored than trained on."""
_PROBE_TOKENS = 512
_MAX_LOGITS = 2**24


@dataclass(frozen=True)
class Score:
    """A model's loss on some text, with that text's size in tokens and bytes."""

    loss: float
    """The mean cross-entropy, in nats per token."""
    tokens: int
    bytes: float | None
    by_position: list[float] | None = None
    """The loss at each position in a sequence."""

    @property
    def bpb(self) -> float | None:
        """The loss in bits per UTF-8 byte. The end-of-text token adds loss but no bytes."""
        return self.loss * self.tokens / (math.log(2) * self.bytes) if self.bytes else None

    @property
    def perplexity(self) -> float:
        """The exponential of the loss, or infinity if that overflows."""
        return math.exp(self.loss) if self.loss < 700 else math.inf

    def metrics(self, prefix: str) -> dict[str, float]:
        """Return the loss, perplexity and bits per byte, under names that start with `prefix`."""
        values = {"loss": self.loss, "perplexity": self.perplexity, "bpb": self.bpb}
        return {prefix + name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Evaluator:
    """Scores a model on batches of `batch_size` sequences of `context` tokens."""

    model: GPT
    machine: Machine
    context: int
    batch_size: int
    after_batch: Callable[[int], None] = lambda tokens: None
    """Called with the number of tokens in each batch, once it is scored."""

    def score(
        self,
        split: Split,
        tokenizer: Tokenizer | None,
        limit: int | None = None,
        by_position: bool = False,
        stride: int | None = None,
    ) -> Score:
        """Score the whole split, or its first `limit` tokens, optionally at each position too.

        With a `stride`, the sequences overlap, so that each token has more before it.
        """
        length, text_bytes = len(split.tokens), split.bytes
        if limit is not None and limit < length:
            length, ids = limit, split.tokens.read(0, limit).tolist()
            text_bytes = sum(len(tokenizer.tokens[id]) for id in ids) if tokenizer else None
        end_of_text = tokenizer.end_of_text if tokenizer else None
        text = split.tokens, length, self.context, self.batch_size, end_of_text
        batches = overlapping_batches(*text, stride) if stride else eval_batches(*text)
        if not by_position:
            return Score(*self.mean_loss(batches), text_bytes)
        nats, counts = self._nats_by_position(batches)
        tokens = int(counts.sum())
        means = (nats / counts)[counts > 0].tolist()
        return Score(nats.sum().item() / tokens, tokens, text_bytes, means)

    def _nats_by_position(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        """Return the summed loss at each position in a sequence, and how many tokens are there."""
        nats, counts = torch.zeros(2, self.context, dtype=torch.float64)
        for batch in batches:
            mask = torch.ones_like(batch.targets).bool() if batch.mask is None else batch.mask
            losses, _ = self.token_losses(batch.inputs, mask.nonzero(), batch.targets[mask])
            positions = mask.nonzero()[:, 1]
            nats.index_add_(0, positions, losses.double())
            counts += positions.bincount(minlength=self.context)
            self.after_batch(len(losses))
        return nats, counts

    @torch.no_grad()
    def token_losses(
        self, inputs: Tensor, places: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss of each of `targets`, and whether it is the likeliest token.

        `places` has, for each, the sequence and the position in `inputs` that predicts it.
        """
        model, to_device = self.model.eval(), self.machine.to_device
        size = max(1, _MAX_LOGITS // model.spec.vocab_size)
        losses, is_likeliest = [], []
        with self.machine.autocast():
            hidden = model.features(to_device(inputs)).value[to_device(places).unbind(1)]
            for x, y in zip(hidden.split(size), to_device(targets).split(size), strict=True):
                logits = compute_logits(model.head, x).float()
                losses.append(F.cross_entropy(logits, y, reduction="none"))
                is_likeliest.append(logits.argmax(-1) == y)
        return torch.cat(losses).cpu(), torch.cat(is_likeliest).cpu()

    @torch.no_grad()
    def mean_loss(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """Return the mean loss over `batches` and their number of targets. Ranks split the work."""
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
        rank_nats = sum(mean * size for mean, size in zip(means, sizes, strict=True))
        nats, tokens = self.machine.sum([rank_nats, sum(sizes)])
        return nats / tokens, int(tokens)


@torch.no_grad()
def initial_loss(model: GPT) -> float:
    """Return the model's loss on random tokens, where ln(vocabulary) is the best possible."""
    length = min(model.spec.context, 128)
    shape = -(-_PROBE_TOKENS // length), length + 1
    ids = torch.randint(model.spec.vocab_size, shape, generator=generator_for("inspect"))
    return float(model.eval()(*Batch.from_sequences(ids).args).value)
