"""Batches: which sequences of the text each step trains on, and which ones evaluation scores."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptlab.config.resolve import Config
from gptlab.data.corpus import Corpus, Tokens
from gptlab.support.seeds import seed_for

_SHUFFLE_BLOCK = 4096


class Batch(NamedTuple):
    """Token ids with their targets and a loss mask. Each tensor is (batch, time)."""

    inputs: Tensor
    targets: Tensor
    mask: Tensor | None = None
    """True for the targets that count in the loss. None if all do."""

    @classmethod
    def from_sequences(cls, sequences: Tensor) -> "Batch":
        """Make a batch for next-token prediction from sequences of time + 1 tokens each."""
        # Copies, so that a plugin that edits its inputs in place cannot change its targets.
        inputs = sequences[:, :-1].clone(memory_format=torch.contiguous_format)
        targets = sequences[:, 1:].clone(memory_format=torch.contiguous_format)
        return cls(inputs, targets)

    @property
    def args(self) -> tuple[Tensor, ...]:
        """The arguments for the model's `forward`: the inputs, the targets and any mask."""
        return tuple(tensor for tensor in self if tensor is not None)

    @property
    def target_count(self) -> int:
        """The number of targets that count in the loss."""
        return self.targets.numel() if self.mask is None else int(self.mask.sum())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `function` applied to each of its tensors."""
        mask = None if self.mask is None else function(self.mask)
        return Batch(function(self.inputs), function(self.targets), mask)

    def split(self, size: int) -> list["Batch"]:
        """Split into batches of at most `size` sequences."""
        inputs, targets = self.inputs.split(size), self.targets.split(size)
        masks = [None] * len(inputs) if self.mask is None else self.mask.split(size)
        return [Batch(*parts) for parts in zip(inputs, targets, masks, strict=True)]


class Batches:
    """A run's batches: its text, shuffled. A sampler's and a task's are subclasses."""

    shapes: Sequence[tuple[int, int]] = ()
    """Each step's number of sequences and their length, if a sampler chooses those."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self._config, self._corpus = config, corpus
        self._order = BatchOrder.plan(config, len(corpus.train.tokens))
        self.context, self.steps = self._order.context, self._order.steps

    def tokens_seen(self, step: int) -> int:
        """Return how many tokens the first `step` steps train on."""
        return self._order.sequences_seen(step) * self.context

    def epoch(self, step: int) -> float:
        """Return how many passes over the training sequences those tokens amount to."""
        return self.tokens_seen(step) / (self._order.count * self.context)

    def read(self, step: int, rank: int, ranks: int) -> tuple[Batch, int]:
        """Return a rank's batch for `step`, and the number of targets in the step over all ranks.

        A rank that gets no sequence must still join the others' backward pass. It is given the
        first with a count of 0, so that it adds nothing to the gradient.
        """
        starts = self._order.starts(step)
        own = shard(starts, rank, ranks) or starts[:1]
        batch = read_batch(self._corpus.train.tokens, own, self.context)
        return batch, len(starts) * self.context if rank < len(starts) else 0

    def check(self) -> None:
        """Raise if a plugin gives batches that cannot be counted or repeated."""

    def tokens_by_text(self) -> list[tuple[str, int, int]]:
        """Return each --data path's name, its tokens, and how many a mix takes from it."""
        return []


@dataclass(frozen=True)
class BatchOrder:
    """Which sequences of a text each step takes. That depends on the seed and the step alone."""

    count: int
    """The number of sequences in one epoch."""
    stride: int
    context: int
    sequences_per_step: int
    seed: int
    whole_epochs: bool
    """Whether an epoch ends with a smaller batch. Otherwise a batch runs on into the next epoch."""
    steps: int

    @classmethod
    def plan(cls, config: Config, train_tokens: int) -> "BatchOrder":
        """Plan a run's batches, turning its budget of epochs or tokens into steps."""
        training, context = config.training, config.model.context
        stride, per_step = config.data.stride or context, training.sequences_per_step
        count = count_sequences(train_tokens, context, stride)
        if training.epochs:
            steps = training.epochs * _ceil_div(count, per_step)
        else:
            steps = training.steps or _ceil_div(training.tokens or 0, per_step * context)
        return cls(count, stride, context, per_step, training.seed, bool(training.epochs), steps)

    def sequences_seen(self, step: int) -> int:
        """Return how many sequences the first `step` steps train on."""
        if not self.whole_epochs:
            return step * self.sequences_per_step
        epochs, steps = divmod(step, _ceil_div(self.count, self.sequences_per_step))
        return epochs * self.count + steps * self.sequences_per_step

    def starts(self, step: int) -> list[int]:
        """Return the offset in the text of each of a step's sequences. Steps count from 1."""
        numbers = range(self.sequences_seen(step - 1), self.sequences_seen(step))
        return [shuffled_index(number, self.count, self.seed) * self.stride for number in numbers]


def count_sequences(tokens: int, context: int, stride: int) -> int:
    """Return how many sequences, each with one more token as its last target, a text holds."""
    return (tokens - context - 1) // stride + 1


def shuffled_index(number: int, count: int, seed: Hashable) -> int:
    """Return which of `count` sequences comes in place `number`, with a new order in each epoch."""
    epoch, index = divmod(number, count)
    block, offset = divmod(index, _SHUFFLE_BLOCK)
    return _shuffled(count, seed, epoch, block)[offset]


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


@functools.lru_cache(maxsize=64)  # a block for each text of a mix
def _shuffled(count: int, seed: Hashable, epoch: int, block: int) -> list[int]:
    """Return one block of an epoch's random permutation of range(count), without making the rest.

    A Feistel network permutes all numbers of some bit width. Applying it again to those that land
    past `count` leaves a permutation of the ones below.
    """
    half = max(4, (count.bit_length() + 1) // 2)
    keys = [np.uint64(seed_for("windows", seed, epoch, turn)) for turn in range(6)]

    def permute(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Apply a keyed Feistel network, a one-to-one map of the integers below 4 ** half."""
        left, right = values >> half, values & (2**half - 1)
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (64 - half))
        return np.asarray((left << half) | right)

    first = block * _SHUFFLE_BLOCK
    order = permute(np.arange(first, min(count, first + _SHUFFLE_BLOCK), dtype=np.uint64))
    while (outside := order >= count).any():
        order[outside] = permute(order[outside])
    shuffled: list[int] = order.tolist()
    return shuffled


def shard(starts: list[int], rank: int, ranks: int) -> list[int]:
    """Return one rank's part of a step's sequences. More ranks never make the step larger."""
    return starts[rank::ranks]


def read_batch(tokens: Tokens, starts: Sequence[int], context: int) -> Batch:
    """Read the sequences of `context` tokens that begin at `starts`, with their targets."""
    return Batch.from_sequences(read_sequences(tokens, starts, context + 1))


def read_sequences(tokens: Tokens, starts: Sequence[int], length: int) -> Tensor:
    """Return the `length` tokens from each of `starts`, as (sequence, token)."""
    return torch.from_numpy(np.stack([tokens.read(start, start + length) for start in starts]))


def eval_batches(
    tokens: Tokens, length: int, context: int, batch_size: int, end_of_text: int | None
) -> Iterator[Batch]:
    """Yield batches in which each of the first `length` tokens is a target exactly once.

    The first token is predicted from `end_of_text`, or left out if that is None.
    """
    first = 1 if end_of_text is None else 0
    for start in range(first, length, context * batch_size):
        end = min(length, start + context * batch_size)
        ids = torch.from_numpy(tokens.read(max(0, start - 1), end))
        if start == 0:
            ids = torch.cat((torch.tensor([end_of_text]), ids))
        full_sequences, tail = divmod(end - start, context)
        if full_sequences:
            yield Batch.from_sequences(ids.unfold(0, context + 1, context))
        if tail:
            yield Batch.from_sequences(ids[None, -tail - 1 :])


def overlapping_batches(
    tokens: Tokens, length: int, context: int, batch_size: int, end_of_text: int | None, stride: int
) -> Iterator[Batch]:
    """Like `eval_batches`, but a sequence starts every `stride` tokens.

    Its mask leaves out the targets that the sequence before it has scored.
    """
    prefix = [] if end_of_text is None else [end_of_text]
    ids = Tokens([np.array(prefix, np.int64), *tokens.slice(0, length).shards])
    starts = range(0, max(1, len(ids) - 1 - context + stride), stride)
    whole = starts if starts[-1] + context < len(ids) else starts[:-1]
    groups = [whole[first : first + batch_size] for first in range(0, len(whole), batch_size)]
    for group in filter(None, [*groups, starts[len(whole) :]]):
        batch = read_batch(ids, group, context)
        seen = torch.tensor([context - stride if start else 0 for start in group])
        yield batch._replace(mask=torch.arange(batch.targets.shape[1]) >= seen[:, None])
