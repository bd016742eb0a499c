"""Reading a model from a Hugging Face folder, local or on the hub, without transformers."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlab.config.architecture import Architecture
from gptlab.config.registry import Registry
from gptlab.config.resolve import Overrides, resolve
from gptlab.config.schema import HUB
from gptlab.data import vocabularies
from gptlab.data.tokenizer import Tokenizer
from gptlab.ingest import hub
from gptlab.model.build import build_meta_model
from gptlab.storage.checkpoint import open_tensors, weights_of
from gptlab.storage.huggingface_tokenizer import read_tokenizer
from gptlab.support.errors import GptlabError, short_list
from gptlab.support.files import read_errors

HEAD = "lm_head"
_GPT2_VOCABULARY = 50257
_FINE_TUNING_CONTEXT = 1024


class HuggingFaceSource:
    """The `ModelSource` for a model in Hugging Face's format, in a folder or on the hub."""

    def __init__(self, name: str, registry: Registry) -> None:
        self.name = name
        path = self._require("config.json")
        with read_errors(path):
            stored = dict(json.loads(path.read_bytes()))
            self._architecture = self._choose_architecture(stored, registry)
            self._stored = {**self._architecture.defaults, **stored}
            self.vocab_size = self._stored["vocab_size"] = int(stored["vocab_size"])
            settings = self._read_settings()
        # gptlab's usual defaults suit a tiny model. They would wreck this one, or exhaust memory.
        self.defaults: Overrides = {"lr": 1e-4, "batch_size": 2}
        try:
            self.config = resolve([self.defaults, settings], registry)
            self._shapes = weights_of(build_meta_model(self.config, self.vocab_size))
        except GptlabError as error:
            raise GptlabError(f"The config.json of {name} does not fit gptlab: {error}") from None
        self.defaults |= {"context": min(self.config.model.context, _FINE_TUNING_CONTEXT)}

    def _choose_architecture(self, stored: dict[str, Any], registry: Registry) -> Architecture:
        """Return the architecture that a config.json names, and raise if gptlab has none such."""
        model_type = stored.get("model_type", "gpt2")
        if model_type not in registry.architectures:
            names = ", ".join(each.name for each in registry.architectures.values())
            raise GptlabError(
                f"{self.name} has model_type = {model_type!r}. Of Hugging Face's models, gptlab "
                f"reads these: {names}."
            )
        return registry.architectures[model_type]

    def _read_settings(self) -> dict[str, Any]:
        """Return the settings of the model, and raise, naming the key, if none describe it."""
        architecture, stored = self._architecture, self._stored
        try:
            for key, allowed in architecture.fixed.items():
                if stored.get(key, allowed[0]) not in allowed:
                    raise GptlabError(f"{key} = {stored[key]!r}, and gptlab has {allowed[0]!r}")
            if stored.get("quantization_config"):
                raise GptlabError("a quantization_config, and gptlab reads plain weights")
            own = architecture.read_config(stored)
        except GptlabError as error:
            raise GptlabError(f"{self.name} cannot be read: it has {error}.") from None
        return {
            **{key: values[0] for key, values in architecture.variants.items()},
            **{ours: stored[theirs] for ours, theirs in architecture.config_keys.items()},
            **own,
            "tokenizer": "gpt2" if self.vocab_size == _GPT2_VOCABULARY else None,
            "data": None,
        }

    def _find(self, file: str) -> Path | None:
        """Return the local path of one of the model's files, downloading it if needed, or None."""
        if self.name.startswith(HUB):
            return hub.model_file(self.name, file)
        path = Path(self.name, file)
        return path if path.is_file() else None

    def _require(self, file: str) -> Path:
        """Return the local path of one of the model's files, and raise if it has no such file."""
        if path := self._find(file):
            return path
        if file == "model.safetensors":
            raise GptlabError(f"{self.name} has no {file}. Pickled weights are never read.")
        raise GptlabError(f"{self.name} has no {file}.")

    def weight_files(self) -> list[Path]:
        """Return the model's safetensors file, or all of its shards."""
        if single_file := self._find("model.safetensors"):
            return [single_file]
        index = self._find("model.safetensors.index.json") or self._require("model.safetensors")
        with read_errors(index):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return [self._require(shard) for shard in shards]

    def weights(self) -> dict[str, Tensor]:
        """Read the weights, renamed, joined and transposed to fit gptlab's GPT."""
        architecture, stored = self._architecture, {}
        for path in self.weight_files():
            with open_tensors(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    stored[name.removeprefix(architecture.prefix)] = file.get_tensor(name)
        modules = architecture.module_names(self.config.settings) | {"head": [HEAD]}
        if self.config.model.tie_embeddings and f"{modules['embedding'][0]}.weight" not in stored:
            modules["embedding"] = [HEAD]  # either name may have been kept
        weights = {}
        for name, wanted in self._shapes.items():
            module, _, kind = name.rpartition(".")
            theirs = modules[module]
            if kind == "bias" and not architecture.has_bias(self._stored, theirs[0]):
                weights[name] = torch.zeros(wanted.shape)
            elif missing := [key for each in theirs if (key := f"{each}.{kind}") not in stored]:
                raise GptlabError(f"{self.name} lacks the weights {short_list(missing)}.")
            else:
                parts = [architecture.from_stored(m, stored.pop(f"{m}.{kind}")) for m in theirs]
                with read_errors(Path(self.name)):  # their shapes may not fit together
                    weights[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return weights

    def progress(self) -> None:
        """Return None, since nothing says how the model was trained."""

    def tokenizer(self) -> Tokenizer | None:
        """Load the folder's tokenizer, or GPT-2's if it has none and the vocabulary's size fits."""
        tokenizer = read_tokenizer(self.name, self._find, self._stored)
        if tokenizer is None and self.config.data.tokenizer:
            return vocabularies.fixed("gpt2")
        return tokenizer
