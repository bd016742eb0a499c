"""transformers' GPT-2, as an `Architecture`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gptlab.config.architecture import Settings, Stored

_BLOCK = {
    "attn_norm": "ln_1",
    "attn.qkv": "attn.c_attn",
    "attn.out": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn.up": "mlp.c_fc",
    "ffn.down": "mlp.c_proj",
}


class Gpt2:
    """GPT2LMHeadModel: the baseline."""

    def __init__(self) -> None:
        self.name, self.model_type, self.prefix = "GPT-2", "gpt2", "transformer."
        self.variants: Mapping[str, Sequence[Any]] = {}
        self.config_keys: Mapping[str, str] = {
            "layers": "n_layer",
            "heads": "n_head",
            "width": "n_embd",
            "ffn_width": "n_inner",
            "context": "n_positions",
            "norm_eps": "layer_norm_epsilon",
            "tie_embeddings": "tie_word_embeddings",
        }
        self.defaults: Stored = {
            "n_inner": None,
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        }
        self.fixed: Mapping[str, Sequence[Any]] = {
            "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
            "add_cross_attention": [False],
        }

    def read_config(self, stored: Stored) -> dict[str, Any]:
        return {"ffn_width": None} if stored["n_inner"] == 4 * stored["n_embd"] else {}

    def write_config(self, settings: Settings, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        dropouts = {f"{part}_pdrop": settings["dropout"] for part in ("attn", "embd", "resid")}
        return {"architectures": ["GPT2LMHeadModel"], **dropouts}

    def mismatches(self, settings: Settings) -> list[str]:
        return []

    def module_names(self, settings: Settings) -> dict[str, list[str]]:
        return {"embedding": ["wte"], "position.table": ["wpe"], "norm": ["ln_f"]} | {
            f"blocks.{layer}.{ours}": [f"h.{layer}.{theirs}"]
            for layer in range(settings["layers"])
            for ours, theirs in _BLOCK.items()
        }

    def has_bias(self, stored: Stored, module: str) -> bool:
        return module not in ("wte", "wpe")

    def to_stored(self, module: str, tensor: Tensor) -> Tensor:
        return tensor.t() if ".c_" in module else tensor  # a Conv1D's is (inputs, outputs)

    from_stored = to_stored
