import pytest
import torch

import gptlab
from gptlab.config.resolve import resolve
from gptlab.model import fast
from gptlab.plugins import load_registry
from gptlab.tools.bench import make_step
from gptlab.training import Machine
from gptlab_variants import moe
from helpers import HOOKED, IDEAS, InterruptAt

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
VARIANTS = [{variant.slot: variant.name} for variant in load_registry()]
VARIANTS += [each | {"plugins": IDEAS} for each in (*HOOKED.values(), {"linear": "bitnet"})]
VARIANTS += [{"ffn": "moe", "linear": "lora"}, {"attn": "gqa+window+document", "pos": "alibi"}]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda each: str(each | {"plugins": None}))
@pytest.mark.parametrize(
    "mode", [{"precision": "bf16"}, {"precision": "fp16"}, {"compile": True}], ids=str
)
def test_every_variant_tracks_the_cpu(variant, mode, tiny, capsys):
    torch.compiler.reset()
    on_gpu = gptlab.train(**tiny | variant | mode | {"device": "cuda"})
    assert "continues without it" not in capsys.readouterr().err
    on_cpu = gptlab.train(**tiny | variant)
    assert on_gpu.summary["val_loss"] == pytest.approx(on_cpu.summary["val_loss"], abs=0.05)


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_checkpoints_move_between_devices(first, then, tiny):
    tiny |= {"optimizer": "adamw+ema"}
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny | {"device": first}, out="run", plugins=[InterruptAt(2)])
    loss = gptlab.resume("run", device=then).summary["val_loss"]
    assert loss == pytest.approx(gptlab.train(**tiny).summary["val_loss"], abs=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attn": "gqa", "pos": "rope", "ffn": "moe"},
        {"attn": "document", "linear": "lora", "optimizer": "muon+cautious+ema"},
    ],
    ids=str,
)
def test_a_step_never_makes_the_host_wait(settings, registry):
    config = resolve([settings, {"device": "cuda"}], registry)
    if "ffn" in settings and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("older cards run the experts one by one")
    step = make_step(config, 512, Machine.choose(config.machine))
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device="cuda").item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_benchmark_gpt2(cli, capsys):
    found = cli("bench", size="gpt2", vocab_size=50257, batch_size=8, compile=True, json=True).json
    with capsys.disabled():
        print(f"\n{torch.cuda.get_device_name()}: {found}")
    assert (found["params"], found["device"]) == (124_439_808, "cuda:0")


def test_an_idle_expert_gets_a_zero_gradient():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("older cards run the experts one by one")
    rows = torch.randn(96, 64, device="cuda").bfloat16()
    stored = torch.randn(3, 128, 64, device="cuda").bfloat16().requires_grad_()
    ends = torch.tensor([32, 32, 96], dtype=torch.int32, device="cuda")
    for _ in range(2):  # the second pass reuses memory that is no longer zero
        y = moe._grouped_matmul(rows, stored.mT, ends)
        (gradient,) = torch.autograd.grad(y, stored, torch.randn_like(y))
        assert gradient.flatten(1).any(1).tolist() == [True, False, True]
        gradient.fill_(torch.nan)
        del gradient


def test_masked_attention_has_finite_gradients_under_very_negative_scores():
    q, k, v = (torch.randn(1, 1, 64, 64, device="cuda").bfloat16() for _ in range(3))
    q[..., 0], k[..., 0] = 40, -40  # scores near -200
    mask = q.new_full((64, 64), -torch.inf).triu(1)
    y = fast.attention(q.requires_grad_(), k, v, mask, p=0)
    assert torch.autograd.grad(y, q, torch.randn_like(y))[0].isfinite().all()
