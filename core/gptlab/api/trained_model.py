"""A trained model in memory, which can be sampled from and scored."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch

from gptlab.api.notices import print_corpus_warnings
from gptlab.checks.device import require_correct_device
from gptlab.config.options import flag, keys_of, parse_into
from gptlab.config.registry import Registry
from gptlab.config.resolve import parse_overrides
from gptlab.config.schema import DataConfig, MachineConfig, ReadingConfig
from gptlab.data.corpus import Corpus, Split, longest_copy
from gptlab.data.task import MEAN_LOSS
from gptlab.data.task_batches import TaskData
from gptlab.data.token_cache import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.build import with_longer_context
from gptlab.model.generate import Sampling, generate, stream_text
from gptlab.model.roles import mark_borrowed
from gptlab.plugins.load import Plugin, load_registry
from gptlab.storage.sources import (
    RunSource,
    load_model,
    no_tokenizer_error,
    note_code_changes,
    open_source,
)
from gptlab.support.console import note, show_progress
from gptlab.support.errors import GptlabError, unknown_name_error
from gptlab.support.seeds import generator_for
from gptlab.training import memory
from gptlab.training.continuations import Ids, log_likelihoods
from gptlab.training.evaluate import Evaluator, Score
from gptlab.training.machine import Machine
from gptlab.training.task_scores import by_name, score_task

_COSTLY_OVERLAP = 8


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
        return self._on_machine(
            stream_text(self._model, self._require_tokenizer(), prompt, settings)
        )

    def _on_machine(self, pieces: Iterator[str]) -> Iterator[str]:
        """Yield each of `pieces`, which is generated with the model's threads and precision."""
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
        stride: int | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """Score the run's `val` (the default) or `test` split, or all of other text, `data=...`.

        With both `on` and `data`, the data is the run's own corpus in a new place. With a
        `stride`, a sequence starts every so many tokens, and only its new tokens are scored.
        """
        config = self._source.config
        context = self._parse_context(context)
        given = parse_overrides(reading | {"stride": stride}, self._registry)
        if (stride := given.pop("stride")) and stride > context:
            raise GptlabError(
                f"--stride {stride} would skip tokens, since --context is {context}. Lower it."
            )
        if unknown := set(given) - set(keys_of(ReadingConfig)):
            raise unknown_name_error("setting", unknown.pop(), keys_of(ReadingConfig))
        evaluator = self._evaluator(context)
        if config.data.task:
            for_text = given | {"on": on == "test", "by_position": by_position, "stride": stride}
            return self._evaluate_task(context, [key for key in for_text if for_text[key]])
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
        if stride and len(split.tokens) > context >= _COSTLY_OVERLAP * stride:
            note(
                f"At --context {context}, each token is read up to {context // stride} times. A "
                "lower --context or a higher --stride is quicker."
            )
        with self._scoring(evaluator, len(split.tokens)) as evaluator:
            score = evaluator.score(split, self._tokenizer, max_tokens, by_position, stride)
        return _describe_score(score, context) | ({"stride": stride} if stride else {})

    def _parse_context(self, context: int | None) -> int:
        """Return the sequence length to score with: `context`, or else the model's own."""
        own = self._source.config.model.context
        return int(self._registry.options["context"].parse(own if context is None else context))

    def _evaluator(self, context: int) -> Evaluator:
        """Return an evaluator for sequences of `context` tokens. Raise if the model has too few."""
        config = self._source.config
        if isinstance(self._source, RunSource) and (leaks := self._source.record.leaks):
            note(f"warning: {leaks[0]} lets a token see its target, so this loss means nothing.")
        model = with_longer_context(self._model, config, context)
        if model is None:
            raise GptlabError(
                f"With --pos {config.model.pos}, this model has weights for only "
                f"{config.model.context} positions. Use a --context up to that."
            )
        trained_context = self._source.defaults.get("context", config.model.context)
        batch_size = max(1, config.training.batch_size * trained_context // context)
        return Evaluator(model, self._machine, context, batch_size)

    @contextmanager
    def _scoring(self, evaluator: Evaluator, tokens: int) -> Iterator[Evaluator]:
        """Use the model's machine, and yield `evaluator` with a progress bar up to `tokens`."""
        with (
            self._machine.active(),
            memory.explain_out_of_memory(self._source.config, self._machine),
            show_progress("Scoring", tokens) as advance,
        ):
            yield dataclasses.replace(evaluator, after_batch=advance)

    def _require_tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer, and raise if it has none."""
        if self._tokenizer is None:
            raise no_tokenizer_error(self._source)
        return self._tokenizer

    def _evaluate_task(self, context: int, unused: Sequence[str]) -> dict[str, Any]:
        """Score the run's task, with sequences of `context` tokens. `unused` flags are refused."""
        config = self._source.config
        if unused:
            raise GptlabError(f"{flag(unused[0])} applies to text, and this run trained on a task.")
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


class TokenModel:
    """A trained model as downstream tasks need it: token ids in and out, within one `context`."""

    def __init__(self, model: TrainedModel, context: int | None) -> None:
        self._model, self.tokenizer = model, model._require_tokenizer()
        self.context = model._parse_context(context)
        self._evaluator = model._evaluator(self.context)

    def log_likelihoods(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[tuple[float, bool]]:
        """Return the log-likelihood of each (prompt, continuation), and whether it is greedy."""
        tokens = sum(len(continuation) for _, continuation in pairs)
        with self._model._scoring(self._evaluator, tokens) as evaluator:
            return log_likelihoods(evaluator, pairs)

    def generate(self, prompt: Ids, sampling: Sampling, until: Sequence[str]) -> str:
        """Return the text that follows `prompt`, up to end-of-text or the first of `until`."""
        tokenizer, machine, text = self.tokenizer, self._evaluator.machine, ""
        banned = torch.tensor(tokenizer.textless_ids, dtype=torch.long)
        generator = generator_for("downstream", sampling.seed, *prompt)
        ids = generate(self._evaluator.model, prompt, sampling, generator, banned)
        with machine.active(), machine.autocast():
            for piece in tokenizer.stream(takewhile(lambda id: id != tokenizer.end_of_text, ids)):
                text += piece
                if ends := [text.index(stop) for stop in until if stop and stop in text]:
                    return text[: min(ends)]
        return text
