"""transformers' Llama and Mixtral, in terms of the variants. Import and export both read this."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gptlab import GptlabError, hookimpl

Values = Mapping[str, Any]


class Llama:
    """LlamaForCausalLM: RMSNorm, RoPE, SwiGLU, and grouped-query attention if it has fewer keys."""

    def __init__(self) -> None:
        self.name, self.model_type, self.prefix = "Llama", "llama", "model."
        self.variants: dict[str, Sequence[Any]] = {
            "norm": ["rmsnorm"],
            "ffn": ["swiglu"],
            "pos": ["rope"],
            "attn": ["mha", "gqa"],
        }
        self.config_keys = {
            "layers": "num_hidden_layers",
            "heads": "num_attention_heads",
            "width": "hidden_size",
            "context": "max_position_embeddings",
            "norm_eps": "rms_norm_eps",
            "rope_theta": "rope_theta",
            "tie_embeddings": "tie_word_embeddings",
        }
        self.defaults = {
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "tie_word_embeddings": False,
            "attention_bias": False,
            "mlp_bias": False,
        }
        self.fixed = {"hidden_act": ["silu", "swish"]}

    def read_config(self, stored: Values) -> dict[str, Any]:
        heads = stored["num_attention_heads"]
        kv_heads = stored.get("num_key_value_heads") or heads
        if stored.get("head_dim") not in (None, stored["hidden_size"] / heads):
            raise GptlabError(
                f"head_dim = {stored['head_dim']}, and gptlab's heads divide the width equally"
            )
        return {
            **({} if kv_heads == heads else {"attn": "gqa", "gqa_kv_heads": kv_heads}),
            "ffn_width": stored["intermediate_size"],
            "rope_theta": _rope_theta(stored),
            "bias": stored["attention_bias"] or stored["mlp_bias"],
            "qkv_bias": stored["attention_bias"],
        }

    def write_config(self, settings: Values, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        return {
            "architectures": [f"{self.name}ForCausalLM"],
            "num_key_value_heads": settings.get("gqa_kv_heads", settings["heads"]),
            "intermediate_size": weights["blocks.0.ffn.down.weight"].shape[1],
            "attention_bias": settings["bias"] or settings["qkv_bias"],
            "mlp_bias": settings["bias"],
        }

    def mismatches(self, settings: Values) -> list[str]:
        return []

    def module_names(self, settings: Values) -> dict[str, list[str]]:
        block = self._ffn_names(settings) | {
            "attn_norm": ["input_layernorm"],
            "ffn_norm": ["post_attention_layernorm"],
            "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "attn.out": ["self_attn.o_proj"],
        }
        return {"embedding": ["embed_tokens"], "norm": ["norm"]} | {
            f"blocks.{layer}.{ours}": [f"layers.{layer}.{name}" for name in theirs]
            for layer in range(settings["layers"])
            for ours, theirs in block.items()
        }

    def _ffn_names(self, settings: Values) -> dict[str, list[str]]:
        """Return the part of `module_names` for the feed-forward network, within a block."""
        return {f"ffn.{part}": [f"mlp.{part}_proj"] for part in ("gate", "up", "down")}

    def has_bias(self, stored: Values, module: str) -> bool:
        is_attention, is_ffn = ".self_attn." in module, ".mlp." in module
        return bool((is_attention and stored["attention_bias"]) or (is_ffn and stored["mlp_bias"]))

    def to_stored(self, module: str, tensor: Tensor) -> Tensor:
        return tensor

    from_stored = to_stored


def _rope_theta(stored: Values) -> Any:
    """Return RoPE's base, wherever config.json has it. Raise if RoPE is scaled or partial."""
    key = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    rope = {**stored, **(stored.get(key) or {})}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise GptlabError(f"scaled RoPE ({key} of type {kind!r}), and gptlab's RoPE is unscaled")
    if (fraction := rope.get("partial_rotary_factor")) not in (None, 1):
        raise GptlabError(f"partial_rotary_factor = {fraction}, and gptlab's RoPE turns all pairs")
    return rope["rope_theta"]


class Mixtral(Llama):
    """MixtralForCausalLM: a Llama with a mixture of experts, and no biases."""

    def __init__(self) -> None:
        super().__init__()
        self.name, self.model_type = "Mixtral", "mixtral"
        self.variants |= {"ffn": ["moe"], "moe_ffn": ["swiglu"]}
        self.variants |= {"bias": [False], "qkv_bias": [False]}
        self.config_keys |= {"moe_experts": "num_local_experts", "moe_top_k": "num_experts_per_tok"}
        self.defaults |= {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        }

    def read_config(self, stored: Values) -> dict[str, Any]:
        window, top_k = stored.get("sliding_window"), stored["num_experts_per_tok"]
        if window and window < stored["max_position_embeddings"]:
            raise GptlabError(f"sliding_window = {window}, and gptlab's Mixtral attends to all")
        if top_k == 1:
            raise GptlabError("num_experts_per_tok = 1, where gptlab does not rescale a gate to 1")
        return super().read_config(stored) | {"ffn_width": top_k * stored["intermediate_size"]}

    def write_config(self, settings: Values, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().write_config(settings, weights)
        config["intermediate_size"] += -config["intermediate_size"] % 8  # see `to_stored`
        return config | {"sliding_window": None}

    def mismatches(self, settings: Values) -> list[str]:
        if settings.get("moe_top_k") != 1:
            return []
        return ["--moe-top-k 1 would have to be higher, since Mixtral rescales a single gate to 1"]

    def _ffn_names(self, settings: Values) -> dict[str, list[str]]:
        experts = [f"block_sparse_moe.experts.{index}" for index in range(settings["moe_experts"])]
        return {
            "ffn.router": ["block_sparse_moe.gate"],
            "ffn.gate": [f"{expert}.w1" for expert in experts],
            "ffn.down": [f"{expert}.w2" for expert in experts],
            "ffn.up": [f"{expert}.w3" for expert in experts],
        }

    def to_stored(self, module: str, tensor: Tensor) -> Tensor:
        # transformers' grouped product needs a hidden width that 8 divides. Zeros change nothing.
        if module.endswith(".w2"):
            return F.pad(tensor, (0, -tensor.shape[1] % 8))
        return F.pad(tensor, (0, 0, 0, -len(tensor) % 8)) if ".experts." in module else tensor


@hookimpl
def gptlab_architectures() -> list[Llama]:
    return [Llama(), Mixtral()]
