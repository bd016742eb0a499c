"""Logits and gradients against transformers, element by element.

The weights are copied by this file's own tables, which share nothing with `export`.
"""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from helpers.models import LLAMA, MIXTRAL, VOCABULARY, ids, scrambled


def gpt2_view(ours):
    """Their parameters' names, with our tensors laid out their way."""
    names = {"attn_norm": "ln_1", "ffn_norm": "ln_2", "attn.qkv": "attn.c_attn"}
    names |= {"attn.out": "attn.c_proj", "ffn.up": "mlp.c_fc", "ffn.down": "mlp.c_proj"}
    view = {"wte.weight": ours["embedding.weight"], "wpe.weight": ours["position.table.weight"]}
    for kind in ("weight", "bias"):
        view[f"ln_f.{kind}"] = ours[f"norm.{kind}"]
        for layer in range(2):
            for mine, theirs in names.items():
                view[f"h.{layer}.{theirs}.{kind}"] = ours[f"blocks.{layer}.{mine}.{kind}"].t()
    return {f"transformer.{name}": tensor for name, tensor in view.items()}


def llama_view(ours):
    view = {"embed_tokens.weight": ours["embedding.weight"], "norm.weight": ours["norm.weight"]}
    names = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    names |= {"attn.out": "self_attn.o_proj", "ffn.router": "mlp.gate"}
    for name, tensor in ours.items():
        if not name.startswith("blocks"):
            continue
        _, layer, *path, kind = name.split(".")
        part, prefix = ".".join(path), f"layers.{layer}"
        if part in names:
            view[f"{prefix}.{names[part]}.{kind}"] = tensor
        elif part == "attn.qkv":
            for letter, piece in zip("qkv", [tensor[:48], *tensor[48:].chunk(2)], strict=True):
                view[f"{prefix}.self_attn.{letter}_proj.{kind}"] = piece
        elif "blocks.0.ffn.router.weight" not in ours:
            view[f"{prefix}.mlp.{path[1]}_proj.{kind}"] = tensor
        elif part == "ffn.down":
            view[f"{prefix}.mlp.experts.down_proj"] = tensor.unflatten(0, (8, -1))
        elif part == "ffn.gate":
            both = [t.unflatten(0, (8, -1)) for t in (tensor, ours[name.replace("gate", "up")])]
            view[f"{prefix}.mlp.experts.gate_up_proj"] = torch.cat(both, 1)
    head = {"lm_head.weight": ours["head.weight"]} if "head.weight" in ours else {}
    return {f"model.{name}": tensor for name, tensor in view.items()} | head


def gpt2():
    shape = {"n_layer": 2, "n_head": 6, "n_embd": 48, "n_positions": 16, "vocab_size": VOCABULARY}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))


def modern(kv_heads, theta=10_000.0, tied=True, layers=2):
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "num_hidden_layers": layers,
        "num_attention_heads": 6,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "tie_word_embeddings": tied,
    }


def llama(bias, **shape):
    biases = {"attention_bias": bias, "mlp_bias": bias}
    return hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=128, **biases, **modern(**shape)))


def mixtral(k=2, **shape):
    sparse = {"intermediate_size": round(128 / k), "num_experts_per_tok": k}
    config = hf.MixtralConfig(experts_implementation="eager", **sparse, **modern(**shape))
    return hf.MixtralForCausalLM(config)


GQA = {"attn": "gqa", "gqa_kv_heads": 2}
CASES = {
    "gpt2": ({}, gpt2, gpt2_view),
    "llama": (LLAMA, lambda: llama(True, kv_heads=6), llama_view),
    "llama-gqa": (
        LLAMA | GQA | {"bias": False, "rope_theta": 500, "tie_embeddings": False},
        lambda: llama(False, kv_heads=2, theta=500.0, tied=False),
        llama_view,
    ),
    "mixtral": (MIXTRAL | GQA, lambda: mixtral(kv_heads=2), llama_view),
    # 43 hidden units are too ragged for the grouped product, so this is the loop over experts.
    "mixtral-top-3": (MIXTRAL | {"moe_top_k": 3}, lambda: mixtral(3, kv_heads=6), llama_view),
}


def copy(view, reference):
    parameters = dict(reference.named_parameters())
    assert parameters.keys() == view.keys()
    for name, parameter in parameters.items():
        assert parameter.shape == view[name].shape
        parameter.detach().copy_(view[name])
    return reference.eval()


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match_transformers(case, registry):
    settings, make, view = CASES[case]
    model, windows = scrambled(registry, **settings), ids(rows=8, length=17)
    reference = copy(view(dict(model.named_parameters())), make())
    inputs, targets = windows[:, :-1], windows[:, 1:]

    expected = reference(inputs).logits
    torch.testing.assert_close(model.logits(inputs), expected, atol=1e-4, rtol=0)

    loss, expected_loss = model(inputs, targets).value, F.cross_entropy(expected.mT, targets)
    torch.testing.assert_close(loss, expected_loss, atol=1e-5, rtol=0)
    (loss + expected_loss).backward()
    gradients = view({name: parameter.grad for name, parameter in model.named_parameters()})
    for name, parameter in reference.named_parameters():
        assert parameter.grad.abs().max() > 1e-3, name
        torch.testing.assert_close(gradients[name], parameter.grad, atol=1e-5, rtol=1e-4)


def test_moe_losses_match_mixtrals_layer_by_layer(registry):
    model = scrambled(registry, **MIXTRAL)
    reference = copy(llama_view(dict(model.named_parameters())), mixtral(kv_heads=6))
    routers = reference(ids(), output_router_logits=True).router_logits
    balance = sum(load_balancing_loss_func((logits,), 8, 2) / 2 for logits in routers) / 2
    z = sum(logits.exp().sum(-1).log().pow(2).mean() for logits in routers) / 2
    losses = model.features(ids()).losses
    torch.testing.assert_close(losses["moe/balance_loss"], 0.01 * balance)
    torch.testing.assert_close(losses["moe/z_loss"], 0.001 * z)


@pytest.mark.parametrize("heads", [4, 6, 12])
def test_alibi_matches_blooms(heads, registry):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    positions = torch.arange(5)
    bias = scrambled(registry, pos="alibi", heads=heads).position.bias(positions, positions)
    by_key = build_alibi_tensor(torch.ones(1, 5), heads, torch.float32)
    torch.testing.assert_close(bias, by_key - by_key.mT)
