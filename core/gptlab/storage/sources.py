"""A trained model as it lies on disk: one of our runs, or a GPT-2 in Hugging Face's format."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Protocol

from torch import Tensor

from gptlab.config.registry import Registry
from gptlab.config.resolve import Config, Overrides
from gptlab.config.schema import HUB
from gptlab.data.corpus import Corpus
from gptlab.data.token_cache import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.build import build_meta_model, build_uninitialised
from gptlab.model.cost import cost_of
from gptlab.model.gpt import GPT
from gptlab.plugins.load import resolve_all
from gptlab.plugins.provenance import registry_for
from gptlab.storage.checkpoint import load_weights, read_weights
from gptlab.storage.folder import RunFolder
from gptlab.storage.huggingface import Gpt2Folder
from gptlab.storage.migrations import select_files_as_first_release
from gptlab.support.errors import GptlabError, short_list
from gptlab.support.files import read_errors
from gptlab.training.machine import host_memory_limit
from gptlab.training.memory import check_weights_fit

_IDENTITY = ("fingerprint", "train", "val", "test")


class ModelSource(Protocol):
    name: str
    config: Config
    vocab_size: int
    defaults: ClassVar[Overrides]
    """For fine-tuning it."""

    def tokenizer(self) -> Tokenizer | None: ...
    def weight_files(self) -> list[Path]: ...
    def weights(self) -> dict[str, Tensor]: ...


class RunSource:
    defaults: ClassVar[Overrides] = {}

    def __init__(self, name: str, registry: Registry, weights: str = "last") -> None:
        self.name, self.folder, self._weights = name, RunFolder(name), weights
        self.record = self.folder.read_record()
        self.vocab_size = self.record.data.vocab_size
        registry = registry_for(self.folder.path, self.record.plugins, registry)
        try:
            self.config = resolve_all([self.record.options | {"out": None}], registry)
        except GptlabError as error:
            raise GptlabError(f"{self.folder.config}: {error}") from error

    def tokenizer(self) -> Tokenizer | None:
        if not self.record.data.tokenizer_fingerprint:
            return None
        loaded = Tokenizer.load(self.folder.vocabulary)
        if loaded.fingerprint != self.record.data.tokenizer_fingerprint:
            raise GptlabError(f"{self.folder.vocabulary} is not the vocabulary of this run.")
        return loaded

    def weight_files(self) -> list[Path]:
        return [self.folder.weights(self._weights)]

    def weights(self) -> dict[str, Tensor]:
        return read_weights(*self.weight_files())

    def corpus(self, moved_to: Sequence[str] | None = None) -> Corpus:
        """Refuses text that is not, to the byte, what the run first read."""
        config = dataclasses.replace(
            self.config.data, data=tuple(moved_to or self.config.data.data or ())
        )
        tokenizer, expected = self.tokenizer(), self.record.data
        load = functools.partial(load_corpus, config, self.config.registry, tokenizer)

        def is_own(corpus: Corpus) -> bool:
            found = corpus.describe()
            return all(getattr(found, key) == getattr(expected, key) for key in _IDENTITY)

        failure, corpus = None, None
        try:
            if is_own(corpus := load()):
                return corpus
        except GptlabError as error:
            failure = error
        with suppress(GptlabError):
            if is_own(as_then := load(select_files_as_first_release(config))):
                return as_then
        stored = self.folder.read_data_files()
        before = stored.files
        remedy = "If the run's text has moved, point to it with --data."
        for name in stored.readers:
            remedy += f" The plugin {name} read it, and must be loaded (--plugin)."
        if not corpus:
            raise GptlabError(f"{failure}\n{remedy}") from failure
        now = corpus.files
        kinds = {
            "changed": [name for name in before if now.get(name, before[name]) != before[name]],
            "missing": [name for name in before if name not in now],
            "new": [name for name in now if name not in before],
        }
        details = "".join(
            f"\n  {kind}: {short_list(names)}" for kind, names in kinds.items() if names
        )
        raise GptlabError(
            f"The data at {short_list(config.data or ())} has changed since {self.folder.path} was "
            f"trained on it (fingerprint {corpus.fingerprint}, not {expected.fingerprint})."
            f"{details}\n{remedy}"
        )


def open_source(name: str, registry: Registry, weights: str = "last") -> ModelSource:
    path = RunFolder(name).config
    with read_errors(path):
        is_ours = not (path.is_file() and "model_type" in json.loads(path.read_bytes()))
    if is_ours and not name.startswith(HUB):
        return RunSource(name, registry, weights)
    if weights != "last":
        raise GptlabError(f"{name} has one set of weights. Drop --weights.")
    return Gpt2Folder(name if name.startswith(HUB) else str(path.parent), registry)


def load_model(source: ModelSource, config: Config | None = None) -> GPT:
    config = config or source.config
    check_weights_fit(
        cost_of(build_meta_model(config, source.vocab_size)).params, 4, host_memory_limit()
    )
    model = build_uninitialised(config, source.vocab_size)
    load_weights(model, source.weights(), source.name)
    return model
