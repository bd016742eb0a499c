"""The `--sampler` slot: which sequences each step trains on, from the seed and the step alone."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptlab.data.batches import count_sequences, read_sequences, shuffled_index
from gptlab.data.corpus import Tokens
from gptlab.support.errors import GptlabError
from gptlab.support.seeds import generator_for

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True, kw_only=True)
class SamplerSpec:
    """What a sampler's builder receives: the run's settings, and its training split."""

    seed: int
    steps: int
    sequences: int
    """--batch-size times --grad-accum."""
    context: int
    stride: int
    texts: Sequence[range]
    """The offsets in the training split of each --data path that has text there."""
    mix: Sequence[float] | None
    """The weight that --mix gives each of `texts`."""
    vocab_size: int
    end_of_text: int | None
    _tokens: Tokens = field(repr=False)

    def read(self, starts: Sequence[int], length: int) -> Tensor:
        """Return the `length` tokens from each of these offsets, as (sequence, token)."""
        starts = [int(start) for start in starts]
        if outside := [start for start in starts if not 0 <= start <= len(self._tokens) - length]:
            raise GptlabError(
                f"The sampler asks for {length} tokens from offset {outside[0]}, but the training "
                f"split has {len(self._tokens)}. A sequence needs one more than its length."
            )
        return read_sequences(self._tokens, starts, length)

    def generator(self, *key: object) -> torch.Generator:
        """Return a random generator that depends only on the seed and `key`, such as the step."""
        return generator_for("sampler", self.seed, *key)


class Sampler:
    """Each sequence once an epoch, in a random order.

    Each method builds on those above it. It must give the same for a step whenever it is asked.
    """

    def __init__(self, spec: SamplerSpec) -> None:
        self.spec = spec

    def shape(self, step: int) -> tuple[int, int]:
        """Return a step's number of sequences, and their length, which is at most the context."""
        return self.spec.sequences, self.spec.context

    def mix(self, step: int) -> Sequence[float] | None:
        """Return each text's share of a step's sequences, or None to read them as one text."""
        return self.spec.mix

    def starts(self, step: int) -> Sequence[int]:
        """Return the offset in the training split at which each of a step's sequences begins."""
        spec, (count, length) = self.spec, self.shape(step)
        by_place = []
        for index, text in enumerate(self._texts):
            first, last = self._windows_taken[step - 1 : step + 1, index].tolist()
            available = count_sequences(len(text), spec.context, spec.stride)
            key = spec.seed if len(text) == len(spec._tokens) else (spec.seed, index)
            for number in range(first, last):
                start = text.start + shuffled_index(number, available, key) * spec.stride
                by_place.append(((number - first + 0.5) / (last - first), start))
        # The texts are interleaved, so that every micro-batch has the mix.
        windows = [start for _, start in sorted(by_place)]
        # Short sequences are cut from the same windows of --context tokens, so no text is skipped.
        pieces = range(0, spec.context - length + 1, length)
        return [start + piece for start in windows for piece in pieces][:count]

    def sequences(self, step: int) -> Tensor:
        """Return a step's tokens, as (sequence, length + 1): the last is only a target."""
        return self.spec.read(self.starts(step), self.shape(step)[1] + 1)

    @property
    def _texts(self) -> list[range]:
        """The spec's texts, and then the whole split as one."""
        return [*self.spec.texts, range(len(self.spec._tokens))]

    @functools.cached_property
    def _windows_taken(self) -> NDArray[np.int64]:
        """(step, text): how many windows of --context tokens the steps so far take from each."""
        steps = np.arange(1, self.spec.steps + 1)
        counts, lengths = np.array([self.shape(step) for step in steps.tolist()], int).T
        windows = -(-counts // (self.spec.context // lengths))
        shares = np.array([self._shares(step) for step in steps.tolist()]).cumsum(1)
        # An offset that varies evenly from step to step, so that rounding favours no text.
        offsets = steps * _GOLDEN_RATIO % 1
        ends = np.floor(shares / shares[:, -1:] * windows[:, None] + offsets[:, None]).astype(int)
        taken = np.pad(np.diff(ends, prepend=0).cumsum(0), [(1, 0), (0, 0)])
        for index, text in enumerate(self._texts):
            if taken[-1, index] and len(text) <= self.spec.context:
                raise GptlabError(
                    f"Text {index + 1} of the mix has {len(text)} tokens to train on, fewer than "
                    "one sequence needs. Give it the weight 0, or lower --context."
                )
        return taken

    def _shares(self, step: int) -> list[float]:
        """Return a step's weight for each of `_texts`, and raise if its mix is not valid."""
        mix, texts = self.mix(step), len(self.spec.texts)
        if mix is None:
            return [0.0] * texts + [1.0]
        weights = [float(weight) for weight in mix]
        if len(weights) != texts or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise GptlabError(
                f"The mix at step {step} is {weights}, but it needs a weight for each of the "
                f"{texts} --data paths with training text, none negative and not all 0."
            )
        return [*weights, 0]
