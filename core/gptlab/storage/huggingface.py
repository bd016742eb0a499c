"""Reading GPT-2 from a Hugging Face folder, local or on the hub, without transformers."""

import json
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from gptlab.config.registry import Registry
from gptlab.config.resolve import Overrides, resolve
from gptlab.config.schema import HUB
from gptlab.data import vocabularies
from gptlab.data.tokenizer import Tokenizer
from gptlab.ingest import hub
from gptlab.storage.checkpoint import open_tensors
from gptlab.storage.huggingface_tokenizer import read_tokenizer
from gptlab.support.errors import GptlabError
from gptlab.support.files import read_errors

GPT2_BLOCK_NAMES = {
    "attn_norm": "ln_1",
    "attn.qkv": "attn.c_attn",
    "attn.out": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn.up": "mlp.c_fc",
    "ffn.down": "mlp.c_proj",
}
GPT2_FIXED = {
    "model_type": "gpt2",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
_GPT2_VOCABULARY = 50257


def gpt2_names(layers: int) -> dict[str, str]:
    """Map the names of gptlab's modules to those in transformers' GPT-2 with so many `layers`."""
    outer = {"embedding": "wte", "position.table": "wpe", "norm": "ln_f"}
    return outer | {
        f"blocks.{layer}.{ours}": f"h.{layer}.{theirs}"
        for layer in range(layers)
        for ours, theirs in GPT2_BLOCK_NAMES.items()
    }


def transposed_if_conv1d(name: str, tensor: Tensor) -> Tensor:
    """Transpose `tensor` if transformers' GPT-2 stores the weight `name` as (in, out)."""
    return tensor.T if ".c_" in name and tensor.ndim == 2 else tensor


class Gpt2Folder:
    """The `ModelSource` for a GPT-2 in Hugging Face's format, in a folder or on the hub."""

    defaults: ClassVar[Overrides] = {"lr": 1e-4, "batch_size": 2}
    """gptlab's usual defaults suit a tiny model. They would wreck this one, or exhaust memory."""

    def __init__(self, name: str, registry: Registry) -> None:
        self.name = name
        path = self._require("config.json")
        with read_errors(path):
            stored = json.loads(path.read_bytes())
            self._check_architecture(stored)
            self.vocab_size = int(stored["vocab_size"])
            settings = {
                "layers": stored["n_layer"],
                "heads": stored["n_head"],
                "width": stored["n_embd"],
                "context": stored["n_positions"],
                "tie_embeddings": stored.get("tie_word_embeddings", True),
                "tokenizer": "gpt2" if self.vocab_size == _GPT2_VOCABULARY else None,
                "data": None,
            }
        self.config = resolve([self.defaults, settings], registry)

    def _check_architecture(self, stored: dict[str, Any]) -> None:
        """Raise if a Hugging Face config.json describes anything but GPT-2's architecture."""
        wrong = [key for key, value in GPT2_FIXED.items() if stored.get(key, value) != value]
        if stored.get("activation_function", "gelu_new") not in ("gelu_new", "gelu_pytorch_tanh"):
            wrong.append("activation_function")
        if stored.get("n_inner") and stored["n_inner"] != 4 * stored["n_embd"]:
            wrong.append("n_inner")
        if wrong:
            raise GptlabError(
                f"{self.name} has {wrong[0]} = {stored[wrong[0]]!r}. Of Hugging Face's models, "
                "gptlab reads those with GPT-2's own architecture."
            )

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
        raise GptlabError(f"{self.name} has no {file}. Pickled weights are never read.")

    def weight_files(self) -> list[Path]:
        """Return the model's safetensors file, or all of its shards."""
        if single_file := self._find("model.safetensors"):
            return [single_file]
        index = self._find("model.safetensors.index.json") or self._require("model.safetensors")
        with read_errors(index):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return [self._require(shard) for shard in shards]

    def weights(self) -> dict[str, Tensor]:
        """Read the weights, renamed and transposed to fit gptlab's GPT."""
        ours = {theirs: name for name, theirs in gpt2_names(self.config.model.layers).items()}
        if not self.config.model.tie_embeddings:
            ours["lm_head"] = "head"
        weights = {}
        for path in self.weight_files():
            with open_tensors(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    module, _, kind = name.removeprefix("transformer.").rpartition(".")
                    if module in ours:  # the rest are stored masks
                        tensor = transposed_if_conv1d(name, file.get_tensor(name))
                        weights[f"{ours[module]}.{kind}"] = tensor
        return weights

    def progress(self) -> None:
        """Return None, since nothing says how the model was trained."""

    def tokenizer(self) -> Tokenizer | None:
        """Load the folder's tokenizer, or GPT-2's if it has none and the vocabulary's size fits."""
        tokenizer = read_tokenizer(self.name, self._find, self.vocab_size)
        if tokenizer is None and self.config.data.tokenizer:
            return vocabularies.fixed("gpt2")
        return tokenizer
