"""Which of transformers' models a combination of variants is, and its config and weights there."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlab import GptlabError
from gptlab.config import CORE_OPTIONS, MODEL_SLOTS, flag, format_value
from gptlab.model import modifiers_of, role_of
from gptlab.storage import GPT2_FIXED, gpt2_names, transposed_if_conv1d

Settings = Mapping[str, Any]
Weights = dict[str, Tensor]

_ONLY_TRAIN = ("loss", "init")
_GPT2 = {
    key: [each.default]
    for key, each in CORE_OPTIONS.items()
    if each.slot in MODEL_SLOTS and each.slot not in _ONLY_TRAIN
}
"""What every slot must be, unless an architecture says otherwise."""
_MODERN = {"norm": ["rmsnorm"], "pos": ["rope"], "attn": ["mha", "gqa"]}
ARCHITECTURES: dict[str, dict[str, list[Any]]] = {
    "GPT-2": {},
    "Llama": _MODERN | {"ffn": ["swiglu"]},
    "Mixtral": _MODERN
    | {"ffn": ["moe"], "moe_ffn": ["swiglu"], "bias": [False], "qkv_bias": [False]},
}


def architecture_of(settings: Settings) -> str:
    in_the_way = {name: _obstacles(name, settings) for name in ARCHITECTURES}
    possible = ["Mixtral"] if settings["ffn"] == "moe" else ["GPT-2", "Llama"]
    nearest = min(possible, key=lambda name: len(in_the_way[name]))
    if in_the_way[nearest]:
        reasons = [f"  As {name}: {'; '.join(in_the_way[name])}." for name in possible]
        raise GptlabError("\n".join(["transformers has no such model.", *reasons]))
    return nearest


def refuse_multipliers(model: nn.Module) -> None:
    """An init can stack modifiers on other slots, and no setting shows those."""
    for name, part in model.named_children():
        for modifier in modifiers_of(part) if name not in _ONLY_TRAIN else ():
            raise GptlabError(
                f"transformers has no such model.\n  {role_of(modifier).variant} changes what "
                "the model computes, and not only its first weights."
            )


def _obstacles(name: str, settings: Settings) -> list[str]:
    found = [
        f"{flag(key)} {format_value(settings[key])} would have to be "
        f"{' or '.join(map(format_value, allowed))}"
        for key, allowed in (_GPT2 | ARCHITECTURES[name]).items()
        if key in settings and settings[key] not in allowed
    ]
    if name == "Mixtral" and settings.get("moe_top_k") == 1:
        found.append("--moe-top-k 1 would have to be more, since Mixtral rescales a lone gate to 1")
    return found


def convert(name: str, settings: Settings, weights: Weights) -> tuple[dict[str, Any], Weights]:
    config, converted = (
        _gpt2(settings, weights) if name == "GPT-2" else _llama(name, settings, weights)
    )
    if not settings["tie_embeddings"]:
        converted["lm_head.weight"] = weights["head.weight"]
    shared = {"vocab_size": len(weights["embedding.weight"]), "dtype": "float32"}
    return config | shared | {"tie_word_embeddings": settings["tie_embeddings"]}, converted


def _bias(weights: Weights, layer: str) -> Tensor:
    """Zeros for a layer that has none here, and must have one there."""
    return weights.get(f"{layer}.bias", torch.zeros(len(weights[f"{layer}.weight"])))


def _gpt2(settings: Settings, weights: Weights) -> tuple[dict[str, Any], Weights]:
    converted = {}
    for ours, theirs in gpt2_names(settings["layers"]).items():
        converted[f"transformer.{theirs}.weight"] = transposed_if_conv1d(
            theirs, weights[f"{ours}.weight"]
        )
        if theirs not in ("wte", "wpe"):
            converted[f"transformer.{theirs}.bias"] = _bias(weights, ours)
    config = GPT2_FIXED | {
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": settings["layers"],
        "n_head": settings["heads"],
        "n_embd": settings["width"],
        "n_positions": settings["context"],
        "activation_function": "gelu_new",
    }
    return config | dict.fromkeys(
        ["attn_pdrop", "embd_pdrop", "resid_pdrop"], settings["dropout"]
    ), converted


def _llama(name: str, settings: Settings, weights: Weights) -> tuple[dict[str, Any], Weights]:
    """Mixtral is Llama with experts."""
    width, heads = settings["width"], settings["heads"]
    kv_heads, experts = settings.get("gqa_kv_heads", heads), settings.get("moe_experts", 1)
    weights = _padded_experts(weights, experts) if name == "Mixtral" else weights
    attention_bias = settings["bias"] or settings["qkv_bias"]
    converted = {
        "model.embed_tokens.weight": weights["embedding.weight"],
        "model.norm.weight": weights["norm.weight"],
    }

    def put(layer: int, ours: str, theirs: Mapping[str, int | None], bias: bool = False) -> None:
        """One of our layers, split by rows into theirs."""
        own = f"blocks.{layer}.{ours}"
        tensors = {"weight": weights[f"{own}.weight"]} | (
            {"bias": _bias(weights, own)} if bias else {}
        )
        for kind, tensor in tensors.items():
            parts = tensor.split([rows or len(tensor) // len(theirs) for rows in theirs.values()])
            for target, part in zip(theirs, parts, strict=True):
                converted[f"model.layers.{layer}.{target}.{kind}"] = part.clone()

    kv_width = kv_heads * width // heads
    for layer in range(settings["layers"]):
        put(layer, "attn_norm", {"input_layernorm": None})
        put(layer, "ffn_norm", {"post_attention_layernorm": None})
        rows = {
            "self_attn.q_proj": width,
            "self_attn.k_proj": kv_width,
            "self_attn.v_proj": kv_width,
        }
        put(layer, "attn.qkv", rows, attention_bias)
        put(layer, "attn.out", {"self_attn.o_proj": None}, attention_bias)
        for part, number in {"gate": 1, "down": 2, "up": 3}.items():
            sparse = [f"block_sparse_moe.experts.{expert}.w{number}" for expert in range(experts)]
            targets = sparse if name == "Mixtral" else [f"mlp.{part}_proj"]
            put(layer, f"ffn.{part}", dict.fromkeys(targets), settings["bias"])
        if name == "Mixtral":
            put(layer, "ffn.router", {"block_sparse_moe.gate": None})

    config = {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": name.lower(),
        "num_hidden_layers": settings["layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": width,
        "intermediate_size": weights["blocks.0.ffn.down.weight"].shape[1],
        "max_position_embeddings": settings["context"],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": settings["rope_theta"],
    }
    if name == "Llama":
        return config | {"attention_bias": attention_bias, "mlp_bias": settings["bias"]}, converted
    sizes = {"num_local_experts": experts, "num_experts_per_tok": settings["moe_top_k"]}
    return config | sizes | {"sliding_window": None}, converted


def _padded_experts(weights: Weights, experts: int) -> Weights:
    """transformers' grouped product needs a hidden width that 8 divides. Zeros add nothing."""
    extra = -weights["blocks.0.ffn.down.weight"].shape[1] % 8
    padded = dict(weights)
    for name, tensor in weights.items():
        if name.endswith("ffn.down.weight"):
            padded[name] = F.pad(tensor, (0, extra))
        elif name.endswith(("ffn.gate.weight", "ffn.up.weight")):
            padded[name] = torch.cat(
                [F.pad(own, (0, 0, 0, extra)) for own in tensor.chunk(experts)]
            )
    return padded
