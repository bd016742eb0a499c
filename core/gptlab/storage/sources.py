"""A trained model as it lies on disk: one of our runs, or a GPT-2 in Hugging Face's format."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gptlab.config.options import flag
from gptlab.config.resolve import resolve
from gptlab.config.schema import HUB, Config, DataConfig
from gptlab.config.variants import Registry
from gptlab.data.corpus import Corpus
from gptlab.data.store import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.build import assemble, outline
from gptlab.model.cost import cost_of
from gptlab.model.gpt import GPT
from gptlab.storage.checkpoint import load_weights, read_weights
from gptlab.storage.folder import RunFolder
from gptlab.storage.huggingface import Gpt2Folder
from gptlab.support.errors import GptlabError, some
from gptlab.support.files import file_hash, fingerprint, read_record, reading
from gptlab.training import memory
from gptlab.training.machine import host_memory_limit


@dataclass(frozen=True)
class Stored:
    name: str
    config: Config
    vocab_size: int
    tokenizer: Callable[[], Tokenizer | None]
    weight_files: Callable[[], list[Path]]
    read_weights: Callable[[], dict[str, Tensor]]
    folder: RunFolder | None = None

    def model(self, registry: Registry, config: Config | None = None) -> GPT:
        config = config or self.config
        params = cost_of(outline(config, registry, self.vocab_size)).params
        memory.check_weights_fit(params, 4, host_memory_limit())
        model = assemble(config, registry, self.vocab_size)
        load_weights(model, self.read_weights(), self.name)
        return model

    def fingerprint(self) -> str:
        return fingerprint([file_hash(path) for path in self.weight_files()])


def open_stored(name: str, registry: Registry, weights: str = "last") -> Stored:
    folder = RunFolder(name)
    if name.startswith(HUB) or _is_huggingface(folder.path):
        if weights != "last":
            raise GptlabError(f"{name} has one set of weights. Drop --weights.")
        gpt2 = Gpt2Folder(name if name.startswith(HUB) else str(folder.path))
        config = resolve([gpt2.settings], registry)
        return Stored(
            name, config, gpt2.vocab_size, gpt2.tokenizer, gpt2.weight_files, gpt2.weights
        )
    record = folder.read_config()
    with reading(folder.config):
        vocab_size = int(record["data"]["vocab_size"])
        has_tokenizer = bool(record["data"]["tokenizer_fingerprint"])

    def tokenizer() -> Tokenizer | None:
        loaded = Tokenizer.load(folder.vocabulary) if has_tokenizer else None
        if loaded and loaded.size != vocab_size:
            raise GptlabError(f"{folder.vocabulary} is not the vocabulary of this run.")
        return loaded

    return Stored(
        name,
        stored_config(folder, record, registry),
        vocab_size,
        tokenizer,
        lambda: [folder.weights(weights)],
        lambda: read_weights(folder.weights(weights)),
        folder,
    )


def _is_huggingface(folder: Path) -> bool:
    path = folder / "config.json"
    with reading(path):
        return path.is_file() and "model_type" in json.loads(path.read_bytes())


def stored_config(folder: RunFolder, record: Mapping[str, Any], registry: Registry) -> Config:
    require_plugins(folder.config, record["plugins"], registry)
    try:
        return resolve([record["options"] | {"out": None}], registry)
    except GptlabError as error:
        raise GptlabError(f"{folder.config}: {error}") from error


def require_plugins(file: Path, plugins: Iterable[Mapping[str, Any]], registry: Registry) -> None:
    """A stored file only names its plugins. Running one always takes the user's own --plugin."""
    missing = []
    with reading(file):
        for plugin in plugins:
            absent = [f"{flag(s)} {n}" for s, n in plugin["variants"] if (s, n) not in registry]
            remedy = {
                "package": f"install the package {plugin['name']}, if you trust it",
                "file": f"pass --plugin with the path of {plugin['name']}, if you trust it",
                "memory": "it was defined in Python; pass it in plugins=[...] or with --plugin",
            }[plugin["kind"]]
            missing += [f"  {', '.join(absent)}: {remedy}."] if absent else []
    if missing:
        lines = [f"{file.parent} needs plugins that are not loaded:", *missing, *registry.failures]
        raise GptlabError("\n".join(lines))


def own_corpus(
    folder: RunFolder, config: DataConfig, tokenizer: Tokenizer | None, moved_to: Sequence[str] = ()
) -> Corpus:
    """Refuses text that is not, to the byte, what the run first read."""
    config = dataclasses.replace(config, data=tuple(moved_to) or config.data)
    remedy = "If the run's text has moved, point to it with --data."
    try:
        corpus = load_corpus(config, tokenizer)
    except GptlabError as error:
        raise GptlabError(f"{error}\n{remedy}") from error
    with reading(folder.config):
        expected = folder.read_config()["data"]["fingerprint"]
    if corpus.fingerprint == expected:
        return corpus
    with reading(folder.data_files):
        before = dict(read_record(folder.data_files)["files"])
    kinds = {
        "changed": [
            name for name in before if corpus.files.get(name, before[name]) != before[name]
        ],
        "missing": [name for name in before if name not in corpus.files],
        "new": [name for name in corpus.files if name not in before],
    }
    details = "".join(f"\n  {kind}: {some(names)}" for kind, names in kinds.items() if names)
    raise GptlabError(
        f"The data at {some(config.data or ())} has changed since {folder.path} was trained on it "
        f"(fingerprint {corpus.fingerprint}, not {expected}).{details}\n{remedy}"
    )
