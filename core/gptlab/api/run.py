"""A run on disk, and a trained model in memory that can be sampled from and scored."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gptlab.api.prepare import print_corpus_warnings
from gptlab.checks.device import require_correct_device
from gptlab.config.options import flag, keys_of, parse_into
from gptlab.config.registry import Registry
from gptlab.config.resolve import parse_overrides
from gptlab.config.schema import DataConfig, MachineConfig, ReadingConfig
from gptlab.data.corpus import Corpus, Split, longest_copy
from gptlab.data.task_batches import MEAN_LOSS, TaskData
from gptlab.data.token_cache import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.build import with_longer_context
from gptlab.model.generate import Sampling, stream_text
from gptlab.model.roles import mark_borrowed
from gptlab.plugins.load import Plugin, load_registry
from gptlab.storage.folder import RunFolder
from gptlab.storage.sources import RunSource, load_model, note_code_changes, open_source
from gptlab.support.console import note, show_progress
from gptlab.support.errors import GptlabError, unknown_name_error
from gptlab.support.files import read_record
from gptlab.training import memory
from gptlab.training.evaluate import Evaluator, Score
from gptlab.training.machine import Machine
from gptlab.training.progress import Summary
from gptlab.training.task_scores import by_name, score_task


class Run:
    """A run's folder, with its settings, its results and its weights."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        plugins: Iterable[Plugin] = (),
        _registry: Registry | None = None,
    ) -> None:
        self.folder = RunFolder(folder).path
        self.files = RunFolder(self.folder.absolute())
        self.record = self.files.read_record()
        self._plugins, self._registry = plugins, _registry

    @property
    def settings(self) -> dict[str, Any]:
        """Every resolved option, keyed like the flags."""
        return dict(self.record.options)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json, or only the status `unfinished` if there is none yet."""
        path = self.files.summary
        status = self.files.status()  # raises if the file is damaged
        if not path.exists():
            return {"status": status}
        return self.files.migrate_summary(read_record(path))

    @functools.cached_property
    def outcome(self) -> Summary:
        """The summary as a dataclass. The run must have ended."""
        return self.files.read_summary()

    @property
    def has_diverged(self) -> bool:
        """Whether training stopped because the loss became NaN or exploded."""
        return self.outcome.status == "diverged"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, one for each logged step."""
        return self.files.read_metrics()

    def load(self, weights: str = "last", **machine: Any) -> "TrainedModel":
        """Load the model with its `last` or `best` weights. `machine` is as in `gptlab.load`."""
        registry = self._registry or load_registry(self._plugins)
        return TrainedModel(str(self.files.path), registry, weights, machine)

    def sample(self, prompt: str = "", **sampling: Any) -> str:
        """Load the model, and return `prompt` followed by the text that it generates."""
        return self.load().sample(prompt, **sampling)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"


def load(
    source: str | os.PathLike[str],
    weights: str = "last",
    *,
    plugins: Iterable[Plugin] = (),
    **machine: Any,
) -> "TrainedModel":
    """Load a trained model from a run's folder, a Hugging Face folder or hf:OWNER/NAME.

    `weights` is `last` or `best`. `machine` takes `device`, `precision` and `threads`.
    """
    return TrainedModel(os.fspath(source), load_registry(plugins), weights, machine)


class TrainedModel:
    """A trained model with its tokenizer, as returned by `gptlab.load` or `Run.load`."""

    def __init__(
        self, source: str, registry: Registry, weights: str, machine: Mapping[str, Any]
    ) -> None:
        if weights not in ("last", "best"):
            raise unknown_name_error("--weights", weights, ("last", "best"))
        self._machine = Machine.choose(parse_into(MachineConfig, machine))
        self._registry = registry
        self._source = open_source(source, registry, weights)
        require_correct_device(self._machine, self._source.config, trains=False)
        note_code_changes(self._source)
        self._tokenizer = self._source.tokenizer()
        self._model = load_model(self._source).to(self._machine.device).eval()
        mark_borrowed(self._model)

    @property
    def module(self) -> torch.nn.Module:
        """The underlying PyTorch module."""
        return self._model

    def encode(self, text: str) -> list[int]:
        """Convert text to token ids with the model's tokenizer."""
        return self._require_tokenizer().encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Convert token ids to text with the model's tokenizer."""
        return self._require_tokenizer().decode(ids)

    def logits(self, ids: Sequence[int]) -> torch.Tensor:
        """Return the logits for the token after each of `ids`, as (time, vocabulary)."""
        with torch.no_grad(), self._machine.autocast():
            return self._model.logits(torch.tensor([ids], device=self._machine.device))[0]

    def sample(self, prompt: str = "", **sampling: Any) -> str:
        """Return `prompt` followed by generated text. `sampling` takes `run-exp sample`'s flags."""
        return prompt + "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """Yield the text that continues `prompt`, piece by piece as it is generated."""
        settings = parse_into(Sampling, sampling)
        pieces = stream_text(self._model, self._require_tokenizer(), prompt, settings)
        while True:
            # These contexts are entered for each piece, so that the caller's code runs outside.
            with self._machine.active(), self._machine.autocast():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def longest_copy(self, text: str, data: Any = None) -> str:
        """Return the longest substring of `text` that occurs in the run's training split.

        `data` names the run's text if it has moved.
        """
        moved_to = parse_overrides({"data": data}, self._registry)["data"]
        return longest_copy(
            text, self._training_corpus(moved_to).train.tokens, self._require_tokenizer()
        )

    def evaluate(
        self,
        on: str | None = None,
        *,
        context: int | None = None,
        by_position: bool = False,
        **reading: Any,
    ) -> dict[str, Any]:
        """Score the run's `val` (the default) or `test` split, or all of other text, `data=...`.

        With both `on` and `data`, the data is the run's own corpus in a new place.
        """
        config = self._source.config
        given = parse_overrides(
            reading | ({} if context is None else {"context": context}), self._registry
        )
        context = given.pop("context", config.model.context)
        if unknown := set(given) - set(keys_of(ReadingConfig)):
            raise unknown_name_error("setting", unknown.pop(), keys_of(ReadingConfig))
        assert context is not None
        if isinstance(self._source, RunSource) and (leaks := self._source.record.leaks):
            note(f"Warning: {leaks[0]} lets a token see its target, so this loss means nothing.")
        model = with_longer_context(self._model, config, context)
        if model is None:
            raise GptlabError(
                f"With --pos {config.model.pos}, this model has weights for only "
                f"{config.model.context} positions. Use a --context up to that."
            )
        if config.data.task:
            for_text = given | {"on": on == "test", "by_position": by_position}
            return self._evaluate_task(context, filter(for_text.get, for_text))
        if on is None and given.get("data"):
            split = self._read_as_one_split(given)
            max_tokens = None
        else:
            if unused := [flag(key) for key in given if key != "data"]:
                raise GptlabError(
                    f"{unused[0]} applies to other text, named by --data without --on."
                )
            split = self._held_out_split(on or "val", given.get("data"))
            max_tokens = None if on == "test" else config.training.eval_tokens
        batch_size = max(1, config.training.batch_size * config.model.context // context)
        with (
            self._machine.active(),
            memory.explain_out_of_memory(config, self._machine),
            show_progress("Scoring", len(split.tokens)) as advance,
        ):
            evaluator = Evaluator(model, self._machine, context, batch_size, after_batch=advance)
            score = evaluator.score(split, self._tokenizer, max_tokens, by_position)
        return _describe_score(score, context)

    def _require_tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer, and raise if it has none."""
        if self._tokenizer is None:
            why = "Training on .bin files keeps one only if --tokenizer names it."
            raise GptlabError(
                f"{self._source.name} has no tokenizer, so it cannot read or write text. "
                + ("It trained on a task." if self._source.config.data.task else why)
            )
        return self._tokenizer

    def _evaluate_task(self, context: int, unused: Iterable[str]) -> dict[str, Any]:
        """Score the run's task, with sequences of `context` tokens. `unused` flags are refused."""
        config = self._source.config
        for key in unused:
            raise GptlabError(f"{flag(key)} applies to text, and this run trained on a task.")
        data = TaskData(config.but(context=context))
        with self._machine.active():
            metrics = score_task(self._model, config, data, self._machine)
        scores = {name: each for name, each in by_name(data, metrics).items() if name != MEAN_LOSS}
        score = Score(metrics["val/loss"], data.validation[""].target_count, None)
        return _describe_score(score, context) | {"task_scores": scores}

    def _training_corpus(self, moved_to: Sequence[str] | None) -> Corpus:
        """Load the corpus that the model was trained on, from `moved_to` if it has moved."""
        source = self._source
        if not isinstance(source, RunSource):
            raise GptlabError(
                f"{source.name} comes with no text of its own. To score it, pass --data alone."
            )
        return source.corpus(moved_to)

    def _held_out_split(self, on: str, moved_to: Sequence[str] | None) -> Split:
        """Return the `val` or `test` split of the model's own corpus, and raise if it is empty."""
        if on not in ("val", "test"):
            raise unknown_name_error("--on", on, ("val", "test"))
        split = self._training_corpus(moved_to).splits[on]
        if not split.tokens:
            raise GptlabError(
                f"This run has no {on} split. Score other text with --data, or train with a "
                "--split such as 80/10/10."
            )
        return split

    def _read_as_one_split(self, reading: Mapping[str, Any]) -> Split:
        """Tokenize all of the text that the settings in `reading` name, as one split to score."""
        config = DataConfig(**reading, split="100/0/0", vocab_size=self._source.vocab_size)
        corpus = load_corpus(config, self._registry, self._tokenizer)
        if corpus.tokenizer:
            self._require_tokenizer()  # or the text's ids would mean nothing to this model
        print_corpus_warnings(corpus)
        non_empty = [split for split in corpus.splits.values() if len(split.tokens)]
        if len(non_empty) != 1:
            raise GptlabError("Name the token files of one split, such as --data val.bin.")
        return non_empty[0]


def _describe_score(score: Score, context: int) -> dict[str, Any]:
    """Return a score as `evaluate` gives it."""
    sizes = {"bpb": score.bpb, "tokens": score.tokens, "bytes": score.bytes, "context": context}
    by_position = {} if score.by_position is None else {"by_position": score.by_position}
    return score.metrics("") | sizes | by_position
