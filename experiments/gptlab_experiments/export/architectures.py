"""Matching a run's variants to one of transformers' models, and converting its weights."""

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

_TRAINING_ONLY_SLOTS = ("loss", "init")
"""The slots that change how a model is trained, but not what it computes."""
_GPT2_VALUES = {
    key: [option.default]
    for key, option in CORE_OPTIONS.items()
    if option.slot in MODEL_SLOTS and option.slot not in (*_TRAINING_ONLY_SLOTS, "linear")
}
"""The values that each slot may have, unless an architecture lists others. --linear is merged."""
_MODERN_VALUES = {"norm": ["rmsnorm"], "pos": ["rope"], "attn": ["mha", "gqa"]}
_MIXTRAL_VALUES: dict[str, list[Any]] = {
    "ffn": ["moe"],
    "moe_ffn": ["swiglu"],
    "bias": [False],
    "qkv_bias": [False],
}
_ALLOWED_VALUES: dict[str, dict[str, list[Any]]] = {
    "GPT-2": _GPT2_VALUES,
    "Llama": _GPT2_VALUES | _MODERN_VALUES | {"ffn": ["swiglu"]},
    "Mixtral": _GPT2_VALUES | _MODERN_VALUES | _MIXTRAL_VALUES,
}


def match_architecture(settings: Settings) -> str:
    """Return "GPT-2", "Llama" or "Mixtral", whichever a run's settings equal. Raise if none."""
    lines = ["transformers has no such model."]
    for architecture in ["Mixtral"] if settings["ffn"] == "moe" else ["GPT-2", "Llama"]:
        mismatches = _describe_mismatches(architecture, settings)
        if not mismatches:
            return architecture
        lines.append(f"  As {architecture}: {'; '.join(mismatches)}.")
    raise GptlabError("\n".join(lines))


def _describe_mismatches(architecture: str, settings: Settings) -> list[str]:
    """Return a phrase for each setting that transformers' `architecture` cannot reproduce."""
    mismatches = [
        f"{flag(key)} {format_value(settings[key])} would have to be "
        f"{' or '.join(map(format_value, allowed))}"
        for key, allowed in _ALLOWED_VALUES[architecture].items()
        if key in settings and settings[key] not in allowed
    ]
    if architecture == "Mixtral" and settings.get("moe_top_k") == 1:
        mismatches.append(
            "--moe-top-k 1 would have to be higher, since Mixtral rescales a single gate to 1"
        )
    return mismatches


def check_no_modifiers(model: nn.Module) -> None:
    """Raise if a top-level part of the model has a modifier, which transformers cannot run."""
    # An init such as mup adds modifiers to other slots, and no setting shows those.
    for name, part in model.named_children():
        if name in _TRAINING_ONLY_SLOTS:
            continue
        if modifiers := modifiers_of(part):
            raise GptlabError(
                f"transformers has no such model.\n  {role_of(modifiers[0]).variant} changes what "
                "the model computes, and not only its initial weights."
            )


def convert(
    architecture: str, settings: Settings, weights: Weights
) -> tuple[dict[str, Any], Weights]:
    """Convert a run's settings and weights to transformers' config and state dict."""
    if architecture == "GPT-2":
        config = _gpt2_config(settings)
        state_dict = _gpt2_state_dict(settings, weights)
    else:
        if architecture == "Mixtral":
            weights = _pad_experts(weights, settings["moe_experts"])
        hidden_width = weights["blocks.0.ffn.down.weight"].shape[1]
        config = _llama_config(architecture, settings, hidden_width)
        state_dict = _llama_state_dict(architecture, settings, weights)
    if not settings["tie_embeddings"]:
        state_dict["lm_head.weight"] = weights["head.weight"]
    config |= {
        "vocab_size": len(weights["embedding.weight"]),
        "dtype": "float32",
        "tie_word_embeddings": settings["tie_embeddings"],
    }
    return config, state_dict


def _bias_or_zeros(weights: Weights, module: str) -> Tensor:
    """Return the bias of the module with this name, or zeros if it has none."""
    return weights.get(f"{module}.bias", torch.zeros(len(weights[f"{module}.weight"])))


def _gpt2_config(settings: Settings) -> dict[str, Any]:
    """Return the fields of transformers' GPT2Config for a run's settings."""
    return GPT2_FIXED | {
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": settings["layers"],
        "n_head": settings["heads"],
        "n_embd": settings["width"],
        "n_positions": settings["context"],
        "activation_function": "gelu_new",
        "attn_pdrop": settings["dropout"],
        "embd_pdrop": settings["dropout"],
        "resid_pdrop": settings["dropout"],
    }


def _gpt2_state_dict(settings: Settings, weights: Weights) -> Weights:
    """Rename and transpose a run's weights for transformers' GPT-2, leaving out the head."""
    state_dict = {}
    for source, target in gpt2_names(settings["layers"]).items():
        weight = transposed_if_conv1d(target, weights[f"{source}.weight"])
        state_dict[f"transformer.{target}.weight"] = weight
        if target not in ("wte", "wpe"):
            state_dict[f"transformer.{target}.bias"] = _bias_or_zeros(weights, source)
    return state_dict


def _llama_config(architecture: str, settings: Settings, hidden_width: int) -> dict[str, Any]:
    """Return the fields of transformers' LlamaConfig or MixtralConfig for a run's settings."""
    config = {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": architecture.lower(),
        "num_hidden_layers": settings["layers"],
        "num_attention_heads": settings["heads"],
        "num_key_value_heads": settings.get("gqa_kv_heads", settings["heads"]),
        "hidden_size": settings["width"],
        "intermediate_size": hidden_width,
        "max_position_embeddings": settings["context"],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": settings["rope_theta"],
    }
    if architecture == "Llama":
        return config | {
            "attention_bias": settings["bias"] or settings["qkv_bias"],
            "mlp_bias": settings["bias"],
        }
    return config | {
        "num_local_experts": settings["moe_experts"],
        "num_experts_per_tok": settings["moe_top_k"],
        "sliding_window": None,
    }


def _llama_state_dict(architecture: str, settings: Settings, weights: Weights) -> Weights:
    """Rename and split a run's weights for transformers' Llama or Mixtral, leaving out the head."""
    state_dict = {
        "model.embed_tokens.weight": weights["embedding.weight"],
        "model.norm.weight": weights["norm.weight"],
    }
    width = settings["width"]
    kv_width = settings.get("gqa_kv_heads", settings["heads"]) * width // settings["heads"]
    has_bias = {"attn": settings["bias"] or settings["qkv_bias"], "ffn": settings["bias"]}
    for layer in range(settings["layers"]):
        for module, targets in _llama_module_names(architecture, settings).items():
            source = f"blocks.{layer}.{module}"
            tensors = {"weight": weights[f"{source}.weight"]}
            if has_bias.get(module.partition(".")[0]):
                tensors["bias"] = _bias_or_zeros(weights, source)
            for kind, tensor in tensors.items():
                if module == "attn.qkv":
                    parts = tensor.split([width, kv_width, kv_width])
                else:
                    parts = tensor.chunk(len(targets))
                for target, part in zip(targets, parts, strict=True):
                    state_dict[f"model.layers.{layer}.{target}.{kind}"] = part.clone()
    return state_dict


def _llama_module_names(architecture: str, settings: Settings) -> dict[str, list[str]]:
    """Map each module of a gptlab block to the Llama or Mixtral modules that its rows fill."""
    names = {
        "attn_norm": ["input_layernorm"],
        "ffn_norm": ["post_attention_layernorm"],
        "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.out": ["self_attn.o_proj"],
    }
    if architecture == "Llama":
        return names | {f"ffn.{part}": [f"mlp.{part}_proj"] for part in ("gate", "down", "up")}
    experts = [f"block_sparse_moe.experts.{index}" for index in range(settings["moe_experts"])]
    return names | {
        "ffn.gate": [f"{expert}.w1" for expert in experts],
        "ffn.down": [f"{expert}.w2" for expert in experts],
        "ffn.up": [f"{expert}.w3" for expert in experts],
        "ffn.router": ["block_sparse_moe.gate"],
    }


def _pad_experts(weights: Weights, experts: int) -> Weights:
    """Return the weights with each expert's hidden width padded with zeros to a multiple of 8."""
    # transformers' grouped matrix product needs this, and zeros do not change the output.
    padding = -weights["blocks.0.ffn.down.weight"].shape[1] % 8
    padded = dict(weights)
    for name, tensor in weights.items():
        if name.endswith("ffn.down.weight"):
            padded[name] = F.pad(tensor, (0, padding))
        elif name.endswith(("ffn.gate.weight", "ffn.up.weight")):
            parts = [F.pad(expert, (0, 0, 0, padding)) for expert in tensor.chunk(experts)]
            padded[name] = torch.cat(parts)
    return padded
