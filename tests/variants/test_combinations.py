import itertools
import random
import re

import pytest
import torch

from gptlab.checks.runner import run_checks
from gptlab.checks.tiny_model import TinyModel
from gptlab.config import CORE_OPTIONS
from gptlab.config.registry import is_modifier
from gptlab.config.schema import SLOTS as ALL_SLOTS
from gptlab.model.cache import Cache
from helpers.models import VOCABULARY, ids, scrambled

SLOTS = [slot for slot in ALL_SLOTS if slot != "task"]  # which changes no model
NAMES = {
    "norm": ["layernorm", "rmsnorm"],
    "ffn": ["gelu", "moe", "relu2", "swiglu"],
    "pos": ["learned", "alibi", "none", "rope"],
    "attn": ["mha", "gqa"],
    "block": ["prenorm", "no-residual", "postnorm"],
}
"""Every combination of these is tried. With the rest there are millions, so those are drawn."""
COMBINATIONS = [
    dict(zip(NAMES, names, strict=True)) for names in itertools.product(*NAMES.values())
]
# Every seventh still holds each variant many times, since 7 divides no slot's count.
TRAINED = [
    pytest.param(each, marks=[pytest.mark.slow] if index % 7 else [])
    for index, each in enumerate(COMBINATIONS)
]


def name(combination):
    return "+".join(combination.values())


@pytest.mark.parametrize("combination", COMBINATIONS, ids=name)
@torch.no_grad()
def test_causal_and_cached_equals_uncached(combination, registry):
    inputs, changed = ids(), ids()
    changed[:, 9:] = (changed[:, 9:] + 1) % VOCABULARY
    options = {"gqa_kv_heads": 2} if combination["attn"] == "gqa" else {}
    for qk_norm in (None, "rmsnorm"):
        model = scrambled(registry, **combination, **options, qk_norm=qk_norm)
        full, other = model.logits(inputs), model.logits(changed)
        torch.testing.assert_close(other[:, :9], full[:, :9], atol=1e-5, rtol=0)
        assert (other[:, 9:] - full[:, 9:]).abs().max() > 1e-3

        cache = Cache(16)
        chunks = [model.logits(chunk, cache) for chunk in inputs.split([5, 1, 3, 7], dim=1)]
        torch.testing.assert_close(torch.cat(chunks, 1), full, atol=1e-4, rtol=0)


@pytest.mark.parametrize("combination", TRAINED, ids=name)
@pytest.mark.long
def test_trains_and_samples(combination, cli, tiny, unchecked):
    summary = cli(**tiny | combination, lr=1e-2, out="run", json=True).ok().json
    assert summary["val_loss"] < 5.4  # ln 257 = 5.55
    text = (
        cli("sample", "run", prompt="the", max_tokens=20, stop=False, json=True).ok().json["text"]
    )
    assert text.startswith("the")
    assert len(text) > 3


def drawn(seed, registry):
    """A legal choice for every slot: a variant, any modifiers, and some of them for some layers."""
    draw, settings = random.Random(seed), {}
    for slot in SLOTS:
        own = [variant for variant in registry if variant.slot == slot]
        whole = [variant.name for variant in own if not is_modifier(variant)]
        layers = ["@0", "@1%2", "@0-1", "@0%3"] if CORE_OPTIONS[slot].by_layer else []
        base, other = draw.choice(whole), draw.choice(whole)
        parts = [base, *([other + draw.choice(layers)] if layers and draw.random() < 0.4 else [])]
        added = [variant.name for variant in own if is_modifier(variant) and draw.random() < 0.5]
        parts += [name + draw.choice(["", "", *layers]) for name in draw.sample(added, len(added))]
        settings[slot] = "+".join(parts)
    if "looped" in settings["stack"]:  # whose layers 0 and 2, and 1 and 3, are one
        settings = {slot: re.sub(r"@[^+]+", "@1%2", value) for slot, value in settings.items()}
    attn = settings["attn"]
    is_mixed = "gqa" in attn and any(f"{name}@" in attn for name in ("mha", "gqa", "linear"))
    has_bias = "window" in attn or "document" in attn or settings["pos"] == "alibi"
    if (
        ("linear" in attn and has_bias)  # has no scores
        or ("value-residual" in attn and is_mixed)  # the layers' values differ in shape
        or ("dyt" in settings["norm"] and "no-residual" in settings["block"])  # fades to zeros
    ):
        return drawn(f"{seed}'", registry)
    extra = {"qk_norm": draw.choice([None, "rmsnorm", "dyt"]), "bias": draw.random() < 0.5}
    extra |= {"mup_base_width": 8, "mup_rules": "adamw" if "sgd" in settings["optimizer"] else None}
    return settings | extra | {"tie_embeddings": draw.random() < 0.5}


QUICK_DRAWS = range(24)


def test_the_quick_draws_hold_every_variant(registry):
    values = [(slot, drawn(seed, registry)[slot]) for seed in QUICK_DRAWS for slot in SLOTS]
    seen = {(slot, part.partition("@")[0]) for slot, value in values for part in value.split("+")}
    assert seen == {(variant.slot, variant.name) for variant in registry if variant.slot in SLOTS}


@pytest.mark.parametrize(
    "seed", [*QUICK_DRAWS, *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 400))]
)
@pytest.mark.long
def test_a_drawn_combination_is_causal_cached_counted_and_reloads(seed, registry):
    # Past a window's first band, and linear attention's first chunk.
    shape = {"layers": 4, "heads": 4, "width": 16, "context": (20, 72)[seed % 2]}
    settings = drawn(seed, registry)
    subject = TinyModel(registry, shape, settings, registry.get("pos", settings["pos"]))
    findings = run_checks(subject, ["combination", "cache", "flops", "reload"])
    assert [f for f in findings if f.status != "passed"] == [], settings

    model, inputs = subject.randomized().eval(), subject.ids("inputs")
    changed = torch.cat([inputs[:, :9], subject.ids("other")[:, 9:]], dim=1)
    full, other = model.logits(inputs), model.logits(changed)
    torch.testing.assert_close(other[:, :9], full[:, :9], atol=1e-5, rtol=0)
    assert not torch.equal(other[:, 9:], full[:, 9:])
