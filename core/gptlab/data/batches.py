"""Which windows of the text each update trains on, and which ones evaluation scores."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptlab.config.resolve import Config
from gptlab.data.corpus import Tokens
from gptlab.support.seeds import seed_for

_SHUFFLE_BLOCK = 4096


@dataclass(frozen=True)
class BatchSampler:
    """A pure function of the step, so a resume at any world size needs only that."""

    count: int
    stride: int
    context: int
    sequences_per_step: int
    seed: int
    whole_epochs: bool
    """Whether an epoch ends with a short update. Otherwise updates run on into the next epoch."""
    steps: int

    @classmethod
    def plan(cls, config: Config, train_tokens: int) -> "BatchSampler":
        training, context = config.training, config.model.context
        stride, per_update = config.data.stride or context, training.sequences_per_step
        count = (train_tokens - context - 1) // stride + 1
        if training.epochs:
            steps = training.epochs * -(-count // per_update)
        else:
            steps = training.steps or -(-(training.tokens or 0) // (per_update * context))
        return cls(count, stride, context, per_update, training.seed, bool(training.epochs), steps)

    def seen(self, step: int) -> int:
        """How many windows the first `step` updates train on."""
        if not self.whole_epochs:
            return step * self.sequences_per_step
        epochs, updates = divmod(step, -(-self.count // self.sequences_per_step))
        return epochs * self.count + updates * self.sequences_per_step

    def tokens_seen(self, step: int) -> int:
        return self.seen(step) * self.context

    def starts(self, step: int) -> list[int]:
        """Where the windows of update `step` begin. Updates count from 1."""
        starts = []
        for number in range(self.seen(step - 1), self.seen(step)):
            epoch, index = divmod(number, self.count)
            block, offset = divmod(index, _SHUFFLE_BLOCK)
            starts.append(_shuffled(self.count, self.seed, epoch, block)[offset] * self.stride)
        return starts


@functools.lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int, block: int) -> list[int]:
    """One block of a permutation of range(count), made without holding the rest.

    A Feistel network permutes all numbers of some width; applying it again to those that land
    past `count` leaves a permutation of the ones below.
    """
    half = max(4, (count.bit_length() + 1) // 2)
    keys = [np.uint64(seed_for("windows", seed, epoch, turn)) for turn in range(6)]

    def permute(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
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


def share_of(starts: list[int], rank: int, ranks: int) -> list[int]:
    """Ranks share an update's windows. They never multiply them."""
    return starts[rank::ranks]


def gather(tokens: Tokens, starts: Sequence[int], context: int) -> Tensor:
    """(window, context + 1): inputs, and the targets one to their right."""
    return torch.from_numpy(np.stack([tokens.read(start, start + context + 1) for start in starts]))


def scoring_batches(
    tokens: Tokens, length: int, context: int, batch_size: int, end_of_text: int | None
) -> Iterator[Tensor]:
    """Windows that predict each of the first `length` tokens once, the short last one included.

    The first is predicted from end-of-text, or left out if the vocabulary has no known one.
    """
    first = 1 if end_of_text is None else 0
    for start in range(first, length, context * batch_size):
        end = min(length, start + context * batch_size)
        ids = torch.from_numpy(tokens.read(max(0, start - 1), end))
        if start == 0:
            ids = torch.cat((torch.tensor([end_of_text]), ids))
        full, tail = divmod(end - start, context)
        if full:
            yield ids.unfold(0, context + 1, context)
        if tail:
            yield ids[None, -tail - 1 :]
