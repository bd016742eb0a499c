"""A run that is ready to train, with the tokens and FLOPs that its steps will take."""

import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

from gptlab.config.resolve import Config
from gptlab.data.batches import Batches
from gptlab.data.corpus import Corpus
from gptlab.data.sampled_batches import SampledBatches, is_sampled
from gptlab.data.task_batches import TaskBatches, TaskData
from gptlab.model.build import build_meta_model
from gptlab.model.cost import Cost, training_flops

_TRAIN_SAMPLE_TOKENS = 8192


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready to train: its config, its tokenized corpus and its model's cost."""

    config: Config
    corpus: Corpus
    cost: Cost
    """The model's size, and its FLOPs per token in sequences of the full context."""

    @functools.cached_property
    def batches(self) -> Batches:
        """The number of steps, and the sequences that each trains on."""
        if self.config.data.task:
            return TaskBatches(self.config, self.corpus)
        return (SampledBatches if is_sampled(self.config) else Batches)(self.config, self.corpus)

    @property
    def task(self) -> TaskData | None:
        """The run's task and its validation sets, if it has one in place of text."""
        return self.batches.data if isinstance(self.batches, TaskBatches) else None

    def epochs(self, step: int | None = None) -> float:
        """Return how often the first `step` steps, or all, read the text. A task never repeats."""
        step = self.batches.steps if step is None else step
        text_tokens = self.tokens if self.task else len(self.corpus.train.tokens)
        return self.batches.tokens_seen(step) / text_tokens

    @property
    def tokens(self) -> int:
        """The number of tokens that the whole run trains on."""
        return self.batches.tokens_seen(self.batches.steps)

    @property
    def flops(self) -> int:
        """The FLOPs that the whole run's training takes."""
        return self.flops_spent(self.batches.steps)

    def flops_spent(self, step: int) -> int:
        """Return the FLOPs that the first `step` steps take."""
        if self._flops_by_step:
            return self._flops_by_step[step]
        return self.cost.flops_per_token * self.batches.tokens_seen(step)

    @functools.cached_property
    def _flops_by_step(self) -> list[int]:
        """The FLOPs up to each step, if some sequences are shorter and so cost less per token."""
        shapes = self.batches.shapes
        lengths = {length for _, length in shapes}
        if lengths <= {self.batches.context}:
            return []
        model = build_meta_model(self.config, self.corpus.vocab_size)
        per_token = {length: training_flops(model, length) for length in lengths}
        return [0, *itertools.accumulate(n * length * per_token[length] for n, length in shapes)]

    def mean_cost(self, step: int | None = None) -> Cost:
        """Return the cost with the mean FLOPs per token of the first `step` steps, or of all."""
        step = step or self.batches.steps
        mean = round(self.flops_spent(step) / self.batches.tokens_seen(step))
        return dataclasses.replace(self.cost, flops_per_token=mean)

    @property
    def has_full_batches(self) -> bool:
        """Whether no sampler changes the number of sequences in a step, or their length."""
        full = self.config.training.sequences_per_step, self.batches.context
        return {*self.batches.shapes} <= {full}

    @property
    def validation_tokens(self) -> float:
        """The number of tokens that one validation scores, in both splits together."""
        limit = self.config.training.eval_tokens or math.inf
        return min(len(self.corpus.val.tokens), limit) + self.train_sample_tokens

    @property
    def train_sample_tokens(self) -> int:
        """How much of the training split is scored, with dropout off, at each validation."""
        return min(_TRAIN_SAMPLE_TOKENS, self.config.training.eval_tokens or _TRAIN_SAMPLE_TOKENS)

    def but(self, **changes: Any) -> "PreparedRun":
        """Return a copy with changed settings, which must not affect the corpus or the model."""
        return dataclasses.replace(self, config=self.config.but(**changes))
