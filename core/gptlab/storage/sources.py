"""Opening a trained model on disk: a gptlab run, or a model in Hugging Face's format."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from gptlab.config.registry import Registry
from gptlab.config.resolve import Config, Overrides
from gptlab.config.schema import HUB
from gptlab.data.corpus import Corpus
from gptlab.data.task_batches import TaskData
from gptlab.data.token_cache import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.build import build_meta_model, build_uninitialised
from gptlab.model.cost import count_params
from gptlab.model.gpt import GPT
from gptlab.plugins.load import resolve_all
from gptlab.plugins.provenance import code_fingerprints
from gptlab.plugins.records import changed_plugins, registry_for
from gptlab.storage.checkpoint import load_weights, read_step, read_weights
from gptlab.storage.folder import RunFolder
from gptlab.storage.huggingface import HuggingFaceSource
from gptlab.storage.migrations import load_as_each_release
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, short_list
from gptlab.support.files import read_errors
from gptlab.training.machine import host_memory_limit
from gptlab.training.memory import check_weights_fit

_IDENTITY = ("fingerprint", "train", "val", "test")
_HUB_NAME = r"(?!runs/)[\w-][\w.-]*(/[\w.-]+)?"
_WELL_KNOWN = {"distilgpt2": "distilbert/distilgpt2"} | {
    f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")
}


class ModelSource(Protocol):
    """A trained model on disk, which can be sampled from, scored or fine-tuned."""

    name: str
    config: Config
    vocab_size: int
    defaults: Overrides
    """Default settings for fine-tuning it."""

    def tokenizer(self) -> Tokenizer | None:
        """Load the model's tokenizer. A model trained on bare token ids has none."""

    def weight_files(self) -> list[Path]:
        """Return the safetensors files that hold the model's weights."""

    def weights(self) -> dict[str, Tensor]:
        """Read the model's weights, named as in gptlab's GPT."""

    def progress(self) -> tuple[int, int] | None:
        """Return the step that the weights are from and their run's steps, if those are known."""


class RunSource:
    """The `ModelSource` for a gptlab run's folder, with its `last` or `best` weights."""

    def __init__(self, name: str, registry: Registry, weights: str = "last") -> None:
        self.name, self.folder, self._weights = name, RunFolder(name), weights
        self.defaults: Overrides = {}
        self.record = self.folder.read_record()
        self.vocab_size = self.record.data.vocab_size
        providers = [plugin for plugin in self.record.plugins if plugin.variants]
        registry = registry_for(self.folder.path, providers, registry)
        try:
            settings = self.record.options | {"out": None}
            self.config = resolve_all([settings], registry, vocab_size=self.vocab_size)
        except GptlabError as error:
            raise GptlabError(f"{self.folder.config}: {error}") from error

    def tokenizer(self) -> Tokenizer | None:
        """Load the run's tokenizer if it has one, and raise if the file is another run's."""
        if not self.record.data.tokenizer_fingerprint:
            return None
        loaded = Tokenizer.load(self.folder.vocabulary)
        if loaded.fingerprint != self.record.data.tokenizer_fingerprint:
            raise GptlabError(f"{self.folder.vocabulary} is not the vocabulary of this run.")
        return loaded

    def weight_files(self) -> list[Path]:
        """Return the one file that holds the chosen weights."""
        return [self.folder.weights(self._weights)]

    def weights(self) -> dict[str, Tensor]:
        """Read the chosen weights."""
        return read_weights(*self.weight_files())

    def progress(self) -> tuple[int, int]:
        """Return the step that the chosen weights are from, and the run's number of steps."""
        return read_step(*self.weight_files()), self.record.steps

    def code_changes(self, only_variants: bool = False) -> list[str]:
        """Return a sentence for each plugin, or file that one reads, that is not as it was.

        With `only_variants`, a file that was imported just for its side effects is left out.
        """
        sentences = []
        plugins = (each for each in self.record.plugins if each.variants or not only_variants)
        for plugin in changed_plugins(plugins, self.config.registry):
            is_loaded = plugin.name in (file.name for file in self.config.registry.files)
            problem = "is not the code that began this run"
            if not (plugin.variants or is_loaded):
                problem = "ran its own statements before this run, and is not loaded (--plugin)"
            copy = self.folder.find_plugin_source(plugin)
            where = f" The run's copy is {copy}." if copy else ""
            sentences.append(f"{plugin.label} {problem}, so results may differ.{where}")
        for name, now in code_fingerprints(self.config).items():
            if name.startswith("file ") and self.record.inputs.get(name, now) != now:
                sentences.append(f"The {name} has changed since this run, so results may differ.")
        return sentences

    def corpus(self, moved_to: Sequence[str] | None = None) -> Corpus:
        """Load the corpus that the run was trained on, from `moved_to` if it has moved.

        Raise if the text differs by even a byte from what the run read.
        """
        if self.config.data.task:
            if moved_to:
                raise GptlabError(f"{self.name} trained on a task, and has no text. Drop --data.")
            return TaskData(self.config).corpus()
        config = dataclasses.replace(
            self.config.data, data=tuple(moved_to or self.config.data.data or ())
        )
        tokenizer, expected = self.tokenizer(), self.record.data

        def is_unchanged(corpus: Corpus) -> bool:
            """Return whether `corpus` has the text and the splits that the run recorded."""
            found = corpus.describe()
            return all(getattr(found, key) == getattr(expected, key) for key in _IDENTITY)

        failure, corpus = None, None
        try:
            corpus = load_corpus(config, self.config.registry, tokenizer)
            if is_unchanged(corpus):
                return corpus
        except GptlabError as error:
            failure = error
        for legacy_corpus in load_as_each_release(config, self.config.registry, tokenizer):
            if is_unchanged(legacy_corpus):
                return legacy_corpus
        stored = self.folder.read_data_files()
        remedy = "If the run's text has moved, point to it with --data."
        for name in stored.readers:
            remedy += f" The plugin {name} read it, and must be loaded (--plugin)."
        if not corpus:
            raise GptlabError(f"{failure}\n{remedy}") from failure
        raise GptlabError(
            f"The data at {short_list(config.data or ())} has changed since {self.folder.path} was "
            f"trained on it (fingerprint {corpus.fingerprint}, not {expected.fingerprint})."
            f"{_describe_changed_files(stored.files, corpus.files)}\n{remedy}"
        )


def _describe_changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """List the changed, missing and new files, given two mappings from names to hashes."""
    kinds = {
        "changed": [name for name in before if name in now and now[name] != before[name]],
        "missing": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
    }
    return "".join(f"\n  {kind}: {short_list(names)}" for kind, names in kinds.items() if names)


def open_source(name: str, registry: Registry, weights: str = "last") -> ModelSource:
    """Open a run's folder, a Hugging Face folder or hf:OWNER/NAME, but not yet its weights."""
    path = RunFolder(name).config
    if not name.startswith(HUB) and (on_hub := _name_on_hub(path.parent)):
        raise GptlabError(
            f"{name} is not a run folder: there is no {path}. For a model on Hugging Face's hub, "
            f"write {HUB}{on_hub}."
        )
    with read_errors(path):
        is_ours = not (path.is_file() and "model_type" in json.loads(path.read_bytes()))
    if is_ours and not name.startswith(HUB):
        return RunSource(name, registry, weights)
    if weights != "last":
        raise GptlabError(f"{name} has one set of weights. Drop --weights.")
    return HuggingFaceSource(name if name.startswith(HUB) else str(path.parent), registry)


def _name_on_hub(folder: Path) -> str | None:
    """Return OWNER/NAME if `folder` is missing, and was typed as a model on the hub might be."""
    with suppress(ValueError, OSError, IndexError):
        typed = folder.absolute().relative_to(Path.cwd())
        if not Path(typed.parts[0]).exists() and re.fullmatch(_HUB_NAME, typed.as_posix()):
            name = typed.as_posix()
            return name if "/" in name else _WELL_KNOWN.get(name)
    return None


def no_tokenizer_error(source: ModelSource) -> GptlabError:
    """Return the error for a model that is given text, and knows only token ids."""
    why = "Training on .bin files keeps one only if --tokenizer names it, and a --task has none."
    if source.config.data.task:
        why = "It trained on a task."
    return GptlabError(f"{source.name} has no tokenizer, so it cannot read or write text. {why}")


def code_changes(source: ModelSource) -> list[str]:
    """Return a sentence for each way in which today's code is not what trained `source`."""
    return source.code_changes() if isinstance(source, RunSource) else []


def note_code_changes(source: ModelSource) -> None:
    """Tell the user if the weights of `source` are about to be run by other code than theirs."""
    for sentence in code_changes(source):
        note(f"warning: {source.name}: {sentence}")


def load_model(source: ModelSource) -> GPT:
    """Build the model of `source` on the CPU and load its weights."""
    tokenizer = source.tokenizer()
    end_of_text = tokenizer.end_of_text if tokenizer else None
    config = source.config.with_vocabulary(source.vocab_size, end_of_text)
    params = count_params(build_meta_model(config, source.vocab_size), None)
    check_weights_fit(params, torch.float32.itemsize, host_memory_limit())
    model = build_uninitialised(config, source.vocab_size)
    load_weights(model, source.weights(), source.name)
    if progress := source.progress():
        model.set_step(*progress)
    return model
