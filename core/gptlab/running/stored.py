"""A trained model as it lies on disk: one of our runs, or a GPT-2 in Hugging Face's format."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gptlab.config import HUB, Config
from gptlab.data.tokenizer import Tokenizer
from gptlab.errors import GptlabError
from gptlab.files import file_hash, fingerprint, reading
from gptlab.model.build import assemble, outline
from gptlab.model.cost import cost_of
from gptlab.model.gpt import GPT
from gptlab.options import flag
from gptlab.registry import Registry
from gptlab.resolve import resolve
from gptlab.running import huggingface
from gptlab.tracking.run_folder import RunFolder
from gptlab.training import checkpoints, memory
from gptlab.training.devices import host_memory_limit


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
        checkpoints.load_weights(model, self.read_weights(), self.name)
        return model

    def fingerprint(self) -> str:
        return fingerprint([file_hash(path) for path in self.weight_files()])


def open_stored(name: str, registry: Registry, weights: str = "last") -> Stored:
    folder = RunFolder(name)
    if name.startswith(HUB) or _is_huggingface(folder.path):
        if weights != "last":
            raise GptlabError(f"{name} has one set of weights. Drop --weights.")
        gpt2 = huggingface.Gpt2Folder(name if name.startswith(HUB) else str(folder.path))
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
        lambda: checkpoints.read_weights(folder.weights(weights)),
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
