import itertools

import pytest
import torch

from gptlab.config import MODEL_SLOTS
from gptlab.model.cache import Cache
from gptlab.plugins import load_registry
from helpers.models import VOCABULARY, ids, scrambled

NAMES = [load_registry().names(slot) for slot in MODEL_SLOTS]
COMBINATIONS = [dict(zip(MODEL_SLOTS, names, strict=True)) for names in itertools.product(*NAMES)]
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
def test_trains_and_samples(combination, cli, tiny):
    summary = cli(**tiny | combination, lr=1e-2, out="run", json=True).ok().json
    assert summary["val_loss"] < 5.4  # ln 257 = 5.55
    text = (
        cli("sample", "run", prompt="the", max_tokens=20, stop=False, json=True).ok().json["text"]
    )
    assert text.startswith("the")
    assert len(text) > 3
