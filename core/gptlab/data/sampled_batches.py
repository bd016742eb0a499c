"""A run's batches under --sampler or --mix: counting them, and holding the sampler to its word."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable
from pathlib import PurePath

import torch

from gptlab.config.resolve import Config
from gptlab.config.schema import CORE_OPTIONS
from gptlab.data.batches import Batch, Batches, shard
from gptlab.data.corpus import Corpus
from gptlab.data.sampler import Sampler, SamplerSpec
from gptlab.support.errors import GptlabError, short_list

_MAX_STEPS = 10**7
"""Every step's shape is listed before training, which past this would take minutes."""


def is_sampled(config: Config) -> bool:
    """Return whether a run needs `SampledBatches`. Otherwise `Batches` gives the same."""
    training = config.training
    return bool(training.mix) or training.sampler != CORE_OPTIONS["sampler"].default


class SampledBatches(Batches):
    """The batches that a run's sampler gives."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        super().__init__(config, corpus)
        if not config.training.steps:  # a budget of tokens, whatever size the steps are
            budget = config.training.tokens or super().tokens_seen(self.steps)
            self.steps = _fewest_steps(self._tokens_in, budget, guess=self.steps)
        self._sampler = self._build(self.steps)
        self.shapes = _shapes_of(self._sampler)
        self._tokens_seen = [0, *itertools.accumulate(map(math.prod, self.shapes))]

    def _build(self, steps: int) -> Sampler:
        """Build the sampler for a run of `steps` steps."""
        config, corpus, order = self._config, self._corpus, self._order
        if steps > _MAX_STEPS:
            raise GptlabError(
                f"With --sampler or --mix a run has at most {_MAX_STEPS:,} steps, not {steps:,}."
            )
        ends = [0, *itertools.accumulate(corpus.tokens_by_path["train"])]
        spec = SamplerSpec(
            seed=order.seed,
            steps=steps,
            sequences=order.sequences_per_step,
            context=order.context,
            stride=order.stride,
            texts=[range(start, end) for start, end in itertools.pairwise(ends) if end > start],
            mix=_weights_of_texts(config, corpus),
            vocab_size=corpus.vocab_size,
            end_of_text=corpus.end_of_text,
            _tokens=corpus.train.tokens,
        )
        sampler = config.build("sampler", spec)
        if not isinstance(sampler, Sampler):
            raise GptlabError(f"--sampler {config.training.sampler} must build a Sampler.")
        return sampler

    def _tokens_in(self, steps: int) -> int:
        """Return how many tokens a run of `steps` steps would train on."""
        return sum(map(math.prod, _shapes_of(self._build(steps))))

    def tokens_seen(self, step: int) -> int:
        return self._tokens_seen[step]

    def read(self, step: int, rank: int, ranks: int) -> tuple[Batch, int]:
        count, length = self.shapes[step - 1]
        sequences = self._sequences(step, shard(list(range(count)), rank, ranks) or [0])
        return Batch.from_sequences(sequences), count * length if rank < count else 0

    def _sequences(self, step: int, own: list[int]) -> torch.Tensor:
        """Return those of a step's sequences that have the indices `own`."""
        sampler, (_, length) = self._sampler, self.shapes[step - 1]
        if type(sampler).sequences is Sampler.sequences:  # so a rank need read only its own
            starts = sampler.starts(step)
            self._check_shape(step, (len(starts), length + 1))
            return sampler.spec.read([starts[index] for index in own], length + 1)
        sequences = torch.as_tensor(sampler.sequences(step))
        self._check_shape(step, tuple(sequences.shape))
        if not 0 <= sequences.min() <= sequences.max() < self._corpus.vocab_size:
            raise GptlabError(
                f"--sampler {self._config.training.sampler} gives ids from {int(sequences.min())} "
                f"to {int(sequences.max())} at step {step}, and spec.vocab_size is "
                f"{self._corpus.vocab_size}."
            )
        return sequences[own].long()

    def _check_shape(self, step: int, found: tuple[int, ...]) -> None:
        """Raise unless a step's tokens are as many as were counted for it."""
        count, length = self.shapes[step - 1]
        if found != (count, length + 1):
            raise GptlabError(
                f"--sampler {self._config.training.sampler} gives tokens of shape {list(found)} at "
                f"step {step}, where its `shape` means {[count, length + 1]}. Tokens and FLOPs are "
                "counted from `shape`, so override that too."
            )

    def check(self) -> None:
        """Raise if the batches depend on more than the seed and the step, or ignore --mix."""
        name, mix = self._config.training.sampler, self._sampler.spec.mix or ()
        steps = sorted({1, min(2, self.steps), (self.steps + 1) // 2, self.steps})

        def outcome(config: Config, steps: list[int]) -> object:
            """Build the sampler anew, ask for `steps` in that order, and return what it gives."""
            batches = SampledBatches(config, self._corpus)
            return batches.shapes, {s: batches.read(s, 0, 1)[0].inputs.tolist() for s in steps}

        expected = outcome(self._config, steps)
        if outcome(self._config, steps[::-1]) != expected:
            raise GptlabError(
                f"--sampler {name} gives other sequences when it is asked for the same step again, "
                "so a resumed run or a second rank would get other text. Keep no state in it, and "
                "draw from spec.generator(step)."
            )
        if len(mix) < 2 or type(self._sampler) is Sampler:
            return
        only_rarest = [float(index == mix.index(min(mix))) for index in range(len(mix))]
        try:
            is_ignored = outcome(self._config.but(mix=only_rarest), steps) == expected
        except GptlabError:  # that path is too short to train on, so the mix was heeded
            return
        if is_ignored:
            raise GptlabError(
                f"--sampler {name} ignores --mix. Drop that, or have it read spec.mix."
            )

    def tokens_by_text(self) -> list[tuple[str, int, int]]:
        sampler = self._sampler
        if type(sampler).starts is not Sampler.starts:  # whose mix cannot be known
            return []
        *taken, unmixed = (sampler._windows_taken[-1] * self.context).tolist()
        sizes = zip(path_names(self._config), self._corpus.tokens_by_path["train"], strict=True)
        named = [(name, size) for name, size in sizes if size]
        whole = len(self._corpus.train.tokens)
        return [
            (name, size, own + unmixed * size // whole)
            for (name, size), own in zip(named, taken, strict=True)
            if any(taken)
        ]


def _shapes_of(sampler: Sampler) -> list[tuple[int, int]]:
    """Return the number of sequences and their length at each step, and raise if one is invalid."""
    shapes = []
    for step in range(1, sampler.spec.steps + 1):
        shape = sampler.shape(step)
        try:
            count, length = map(operator.index, shape)
        except (TypeError, ValueError):
            count = length = 0
        if count < 1 or not 1 <= length <= sampler.spec.context:
            raise GptlabError(
                f"The sampler's shape at step {step} is {shape!r}. It must be two whole numbers "
                f"above 0: the sequences, and a length of at most --context {sampler.spec.context}."
            )
        shapes.append((count, length))
    return shapes


def _fewest_steps(tokens_in: Callable[[int], int], budget: int, guess: int) -> int:
    """Return the fewest steps whose tokens reach `budget`. A ramp stretches with the steps."""
    tokens_in = functools.cache(tokens_in)
    low = high = math.ceil(guess * budget / tokens_in(guess))
    gap = 1
    while tokens_in(high) < budget:
        low, high, gap = high, high + gap, 2 * gap
    while low and tokens_in(low) >= budget:
        low, high, gap = max(0, low - gap), low, 2 * gap
    return bisect.bisect_left(range(high), budget, low + 1, key=tokens_in)


def path_names(config: Config) -> list[str]:
    """Return the last part of each --data path."""
    return [PurePath(path).name for path in config.data.data or ()]


def _weights_of_texts(config: Config, corpus: Corpus) -> list[float] | None:
    """Return the weights of --mix for the paths that have training text, or raise."""
    mix, names, sizes = config.training.mix, path_names(config), corpus.tokens_by_path["train"]
    if not mix:
        return None
    if len(mix) == sum(map(bool, sizes)):
        return list(mix)
    if len(mix) != len(names):
        raise GptlabError(
            f"--mix has {len(mix)} weight{'s' * (len(mix) > 1)}, but --data has {len(names)} "
            f"path{'s' * (len(names) > 1)}: {short_list(names)}. Give one weight for each. A "
            "folder or a quoted pattern is one path."
        )
    for name, weight, size in zip(names, mix, sizes, strict=True):
        if weight and not size:
            raise GptlabError(
                f"--mix gives {name} a weight, but none of its text is in the training split. The "
                "validation split is the end of the last path, unless a file is named val. Put a "
                "longer text last, or give this one the weight 0."
            )
    return [weight for weight, size in zip(mix, sizes, strict=True) if size]
