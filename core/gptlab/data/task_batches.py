"""A run's data under --task: its batches, its validation sets, and holding the task to its word."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from gptlab.config.registry import Variant
from gptlab.config.resolve import Config
from gptlab.data.batches import Batch, Batches, shard
from gptlab.data.corpus import Corpus, Split, Tokens
from gptlab.data.task import MEAN_LOSS, Task, TaskSpec
from gptlab.support.errors import GptlabError, unknown_name_error
from gptlab.support.files import fingerprint
from gptlab.support.seeds import generator_for

_VALIDATION_TOKENS = 4096
_SAMPLE_SEQUENCES = 16


@dataclass(frozen=True)
class TaskMetric:
    """The score that a task is judged by, as a run stores it."""

    name: str
    higher_is_better: bool
    margin: float


def task_settings(task: Variant) -> dict[str, Any]:
    """Return the defaults that a task brings."""
    return {"data": None, "vocab_size": 64, **getattr(task.build, "settings", {})}


class TaskData:
    """A config's task, with the sequences that it is validated on, which no seed changes."""

    def __init__(self, config: Config) -> None:
        self.name, self._config = config.data.task, config
        if not config.data.vocab_size:
            raise GptlabError(f"--task {self.name} needs a --vocab-size.")
        self._spec = TaskSpec(context=config.model.context, vocab_size=config.data.vocab_size)
        self.task = config.build("task", self._spec)
        if not isinstance(self.task, Task) or type(self.task).batch is Task.batch:
            raise GptlabError(f"--task {self.name} must build a Task that defines `batch`.")

    def draw(self, count: int, *key: object) -> Batch:
        """Return `count` sequences of the kind that is trained on. They depend on `key` alone."""
        sequences = self.task.batch(count, generator_for("task", *key))
        return self._checked(sequences, count, self._spec.context)

    def _checked(self, sequences: Any, count: int, length: int | None = None) -> Batch:
        """Return what the task gave as a Batch, and raise if it is malformed."""
        parts = sequences if isinstance(sequences, tuple | list) else [sequences]
        shapes = [list(getattr(part, "shape", ())) for part in parts]
        if shapes != [[count, length or (shapes[0] or [0])[-1]]] * 3:
            raise GptlabError(
                f"--task {self.name} gives tensors of shapes {shapes}. It must give inputs, "
                f"targets and a mask, each of shape [{count}, {length or 'time'}]."
            )
        inputs, targets, mask = map(torch.as_tensor, parts)
        mask = mask.bool()
        if not mask.any(1).all():
            raise GptlabError(f"--task {self.name} gives a sequence whose mask hides every target.")
        batch = Batch(inputs.long().contiguous(), targets.long().masked_fill(~mask, 0), mask)
        low, high = torch.cat(batch.args[:2]).aminmax()
        if low < 0 or high >= self._spec.vocab_size:
            raise GptlabError(
                f"--task {self.name} gives ids from {int(low)} to {int(high)}, and "
                f"spec.vocab_size is {self._spec.vocab_size}."
            )
        return batch

    @functools.cached_property
    def validation(self) -> dict[str, Batch]:
        """Each validation set, by the suffix of its scores. The one under "" is like training."""
        tokens = self._config.training.eval_tokens or _VALIDATION_TOKENS
        count = math.ceil(tokens / self._spec.context)
        tests = self.task.tests(count, generator_for("task", "tests"))
        checked = {f"_{name}": self._checked(each, count) for name, each in tests.items()}
        return {"": self.draw(count, "validation"), **checked}

    @functools.cached_property
    def score_names(self) -> list[str]:
        """The names of all the scores that a validation gives."""
        _, targets, mask = self.validation[""].split(2)[0]
        logits = torch.zeros(*targets.shape, self._spec.vocab_size)
        metrics = self.task.metrics(logits, targets, mask)
        for name, values in metrics.items():
            if values.shape != (len(targets),):
                raise GptlabError(f"--task {self.name} must give one {name} for each sequence.")
        own = [name + suffix for suffix in self.validation for name in ("loss", *metrics)]
        return [MEAN_LOSS, *own]

    @property
    def metric(self) -> TaskMetric:
        """The score that the task is judged by."""
        task = self.task
        if task.metric not in self.score_names:
            raise unknown_name_error(f"metric of --task {self.name}", task.metric, self.score_names)
        return TaskMetric(task.metric, bool(task.higher_is_better), float(task.margin))

    def corpus(self) -> Corpus:
        """Return a corpus that stands for the task, with a sample as its training split."""

        def split(*batches: Batch) -> Split:
            """Return the first batch's inputs as a split, with a hash of all the batches."""
            ids = [tensor.tolist() for batch in batches for tensor in batch.args]
            return Split(Tokens([batches[0].inputs.flatten().numpy()]), fingerprint(ids))

        splits = {
            "train": split(self.draw(_SAMPLE_SEQUENCES, "sample")),
            "val": split(*self.validation.values()),
        }
        splits["test"] = Split(Tokens(), fingerprint())
        return Corpus(splits, None, self._spec.vocab_size, fingerprint(self.name), {}, [])


class TaskBatches(Batches):
    """The batches that a run's task generates, which are new at every step."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        super().__init__(config, corpus)
        self.data = TaskData(config)

    def epoch(self, step: int) -> float:
        return step / self.steps

    def read(self, step: int, rank: int, ranks: int) -> tuple[Batch, int]:
        count = self._order.sequences_per_step
        batch = self.data.draw(count, self._order.seed, step)
        own = shard(list(range(count)), rank, ranks)
        return batch.map(lambda tensor: tensor[own or [0]]), batch.target_count if own else 0

    def check(self) -> None:
        first, second, again = (self.data.draw(_SAMPLE_SEQUENCES, key).args for key in (1, 2, 1))
        if not all(map(torch.equal, first, again)):
            raise GptlabError(
                f"--task {self.data.name} gives other sequences when it is asked for the same step "
                "again, so two arms would get other ones. Keep no state in it, and pass "
                "`generator` to each random draw."
            )
        if all(map(torch.equal, first, second)):
            raise GptlabError(
                f"--task {self.data.name} gives the same sequences at every step, so a model could "
                "learn them by heart. Draw them from `generator`."
            )
        self.data.metric  # noqa: B018 (for its errors)
