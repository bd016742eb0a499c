import pytest
import torch
import torch.nn.functional as F

import gptlab
from gptlab import Context
from gptlab.config.resolve import resolve
from gptlab.training.optim import build_optimizer, build_schedule
from helpers.models import SHAPE, fresh, ids, scrambled


@pytest.mark.parametrize("ffn", [["swiglu"], ["moe"], ["moe", "--moe-ffn", "swiglu"]])
def test_active_parameters_are_within_one_percent_of_the_baselines(ffn, cli):
    baseline = cli("inspect", vocab_size=257, json=True).json["active_params"]
    active = cli("inspect", "--ffn", *ffn, vocab_size=257, json=True).json["active_params"]
    routers = 4 * 8 * 128 if ffn[0] == "moe" else 0
    assert active - routers == pytest.approx(baseline, rel=0.01)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (4, 2), (6, 3), (12, 6), (3, 1)])
def test_default_kv_heads(heads, kv_heads, registry):
    config = resolve([{"attn": "gqa", "heads": heads, "width": 48}], registry)
    assert config.settings["gqa_kv_heads"] == kv_heads


def test_gqa_caches_unexpanded_keys_and_values(cli):
    found = cli("inspect", "gqa", gqa_kv_heads=1, vocab_size=300, json=True).json
    assert found["kv_bytes_per_token"] == 4 * 2 * 32 * 4


@pytest.mark.parametrize("k", [1, 2])
def test_gelu_experts_with_biases_match_a_loop_over_tokens(k, registry):
    moe = scrambled(registry, ffn="moe", moe_top_k=k).blocks[0].ffn
    x = torch.randn(1, 20, 48, generator=torch.Generator().manual_seed(0))

    def linear(layer, expert, row):
        return layer.weight.chunk(8)[expert] @ row + layer.bias.chunk(8)[expert]

    expected = []
    for token in x[0]:
        gates, experts = (moe.router.weight @ token).softmax(0).topk(k)
        gates = gates / gates.sum() if k > 1 else gates
        hidden = [F.gelu(linear(moe.up, e, token), approximate="tanh") for e in experts]
        outputs = [linear(moe.down, e, h) for e, h in zip(experts, hidden, strict=True)]
        expected.append(gates @ torch.stack(outputs))
    y = moe(x).value
    torch.testing.assert_close(y[0], torch.stack(expected), atol=1e-5, rtol=1e-5)
    y.sum().backward()
    assert moe.router.weight.grad.abs().max() > 1e-3


def test_expert_load_is_logged_by_layer_and_auxiliary_losses_are_not_reported(tiny):
    heavy, none = (gptlab.train(**tiny, ffn="moe", moe_balance_weight=w).metrics for w in (50, 0))
    assert heavy[0]["train/loss"] == none[0]["train/loss"]
    assert heavy[0]["moe/balance_loss"] > 40
    assert heavy[-1]["train/loss"] != none[-1]["train/loss"]
    for layer in range(2):
        shares = [heavy[-1][f"moe/load/layer_{layer}/{expert}"] for expert in range(8)]
        assert sum(shares) == pytest.approx(1)


def test_rope_tells_late_positions_apart_in_bf16_and_has_no_table(registry):
    position = fresh(registry, pos="rope").position
    assert not list(position.parameters())
    q = torch.ones(1, 1, 2, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        turned, _ = position.transform(q, q, torch.tensor([256, 257]))
    angles = torch.tensor([256.0, 257.0])
    torch.testing.assert_close(
        turned[0, 0, :, 0].float(), angles.cos() - angles.sin(), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("block", ["postnorm", "no-residual"])
def test_blocks_compute_their_equations(block, registry):
    model = scrambled(registry, block=block, ffn="relu2")
    own, x = model.blocks[0], model.embedding(ids())
    context = Context(torch.arange(16), model.position)

    def ffn(x):
        return own.ffn.down(own.ffn.up(x).clamp(min=0) ** 2)

    if block == "postnorm":
        middle = own.attn_norm(x + own.attn(x, context).value)
        expected = own.ffn_norm(middle + ffn(middle))
    else:
        expected = ffn(own.ffn_norm(own.attn(own.attn_norm(x), context).value))
    torch.testing.assert_close(own(x, context).value, expected)


def test_qk_norm_makes_attention_blind_to_the_scale_of_queries_and_keys(registry):
    model = scrambled(registry, qk_norm="rmsnorm", attn="gqa", bias=False)
    before = model.logits(ids())
    model.blocks[0].attn.qkv.weight.detach()[: 48 + 24].mul_(7)
    torch.testing.assert_close(model.logits(ids()), before, atol=1e-3, rtol=0)


def test_wsd_rises_holds_and_falls(registry):
    config = resolve([{"schedule": "wsd", "warmup": 2, "wsd_decay": 0.3}], registry)
    shares = list(map(build_schedule(config, 10), range(1, 11)))
    assert shares == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.7, 0.4, 0.1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_matches_torchs_on_each_fused_part_and_adamw_on_the_rest(dtype, registry):
    config = resolve([SHAPE, {"optimizer": "muon", "lr": 0.01, "attn": "gqa"}], registry)
    model = scrambled(registry, attn="gqa")
    optimizer = build_optimizer(model, config, dtype)
    qkv, up, table = model.blocks[0].attn.qkv, model.blocks[0].ffn.up, model.embedding

    def watched(get):
        return [*get(qkv.weight).split([48, 24, 24]), get(up.weight), get(table.weight)]

    start = [tensor.clone() for tensor in watched(torch.Tensor.detach)]
    copies = [tensor.clone().requires_grad_() for tensor in start]
    references = [
        torch.optim.Muon(copies[:-1], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(copies[-1:], lr=0.01, weight_decay=0.1, betas=config.training.betas),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for copy, grad in zip(copies, watched(lambda p: p.grad), strict=True):
            copy.grad = grad.clone()
        for each in (optimizer, *references):
            each.step()
    for before, ours, theirs in zip(start, watched(torch.Tensor.detach), copies, strict=True):
        # torch's own iterates in bf16.
        assert (ours - theirs).norm() < 0.05 * (theirs - before).norm()
    torch.testing.assert_close(table.weight, copies[-1])


@pytest.mark.parametrize(
    ("flags", "warns"),
    [({"init": "mup"}, True), ({"init": "mup", "lr": 0.002}, False), ({}, False)],
)
def test_a_rate_that_would_fall_with_the_width_twice_is_told(flags, warns, cli):
    told = cli("inspect", width=512, layers=1, vocab_size=9, **flags).ok().err
    assert ("(pass --lr)" in told) == warns
