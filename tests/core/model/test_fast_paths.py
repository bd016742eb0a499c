"""Each fast path against the plain computation."""

import pytest
import torch
import torch.nn.functional as F

from gptlab.config.resolve import resolve
from gptlab.model import fast
from gptlab.model.build import build_model
from gptlab.model.cost import Cost
from gptlab.model.fast import head_loss
from gptlab.training import memory
from helpers.models import ids, scrambled


def randn(*shape, scale=1.0):
    generator = torch.Generator().manual_seed(sum(shape))
    return (scale * torch.randn(shape, generator=generator)).requires_grad_()


def assert_same(fast, plain, inputs):
    ours, theirs = fast(*inputs), plain(*(x.double() for x in inputs)).float()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    upstream = torch.rand(ours.shape) + 0.5
    for a, b in zip(
        *(torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(a, b, atol=1e-5, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(
            fast(*(x.detach() for x in inputs)), theirs, atol=1e-5, rtol=1e-5
        )


@pytest.mark.parametrize("scale", [1, 30])
def test_gelu(scale):
    x = randn(200, 200, scale=scale)
    assert "SigmoidGelu" in fast.gelu(x).grad_fn.name()
    assert_same(fast.gelu, lambda x: F.gelu(x, approximate="tanh"), [x])


@pytest.mark.parametrize(("vocabulary", "scale"), [(7, 1), (3000, 1), (3000, 8)])
def test_chunked_loss(vocabulary, scale):
    """600 rows are two whole chunks and a short one. At scale 8 most targets underflow."""
    targets = torch.randint(vocabulary, (3, 200))
    assert_same(
        lambda x, weight: head_loss(x, weight, targets),
        lambda x, weight: F.cross_entropy((x @ weight.T).mT, targets),
        [randn(3, 200, 16, scale=scale), randn(vocabulary, 16)],
    )


def test_a_loss_with_no_target_has_no_gradient():
    weight = randn(7, 16)
    head_loss(randn(3, 16), weight, torch.full((3,), fast.IGNORE_INDEX)).backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    x = torch.ones(999, 401, requires_grad=True)
    y = fast.dropout(x, p)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)
    lanes = (y == 0).flatten()[:400_000].view(-1, 4).float()
    assert lanes.mean(0).tolist() == pytest.approx([p] * 4, abs=0.006)
    torch.testing.assert_close(torch.corrcoef(lanes.T), torch.eye(4), atol=0.015, rtol=0)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_by_hand(masked):
    mask = torch.randn(6, 150, 150) if masked else None

    def plain(q, k, v):
        given = mask.double() if masked else None
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=not masked, enable_gqa=True)

    inputs = [randn(2, 6, 150, 8), randn(2, 2, 150, 8), randn(2, 2, 150, 9)]
    assert_same(lambda q, k, v: fast.attention(q, k, v, mask, p=1e-9), plain, inputs)
    assert (
        fast.attention(*inputs, mask, p=0.5) - fast.attention(*inputs, mask, p=0)
    ).abs().max() > 0.1


@pytest.mark.parametrize("length", [64, 100])
def test_attention_on_two_threads(length, monkeypatch):
    def plain(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    inputs = [randn(2, heads, length, 8) for heads in (6, 2, 2)]
    assert "Flash" not in fast.attention(*inputs, None, p=0).grad_fn.name()
    assert_same(lambda q, k, v: fast.attention(q, k, v, None, p=0), plain, inputs)


def test_gelu_in_bf16_is_gpt2s_to_within_its_stated_bound():
    x = torch.linspace(-9, 9, 10_001)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast.gelu(x), F.gelu(x, approximate="tanh"), atol=5e-4, rtol=0)


@pytest.mark.parametrize("context", [16, 150])
@pytest.mark.parametrize(
    "settings", [{}, {"attn": "gqa", "pos": "alibi"}, {"pos": "rope", "ffn": "moe", "moe_top_k": 8}]
)
def test_bf16_is_as_near_to_fp32_as_with_torchs_own_kernels(
    settings, context, registry, monkeypatch
):
    """With a vocabulary of 3,000, the longer windows take three chunks of the loss."""
    model = build_model(
        resolve([settings, {"layers": 2, "width": 32, "context": context}], registry), 3000
    )
    windows = torch.randint(3000, (4, context + 1), generator=torch.Generator().manual_seed(0))
    for parameter in model.parameters():
        parameter.data.mul_(3 if parameter.ndim == 2 else 1)

    def result(half):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = model(windows[:, :-1], windows[:, 1:]).value
        return loss, torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])]
        )

    (exact_loss, exact), (loss, ours) = result(False), result(True)
    monkeypatch.setattr(fast, "is_cpu_bf16", lambda x: False)
    theirs = result(True)[1]
    assert loss.item() == pytest.approx(exact_loss.item(), abs=2e-3)
    assert not torch.equal(ours, theirs)
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm() < 0.05 * exact.norm()


def test_activation_checkpointing_changes_no_gradient_loss_or_metric(registry):
    results = []
    for recompute in (False, True):
        model = scrambled(registry, ffn="moe", pos="rope", dropout=0.2).train()
        model.recompute_activations = recompute
        calls = []
        model.blocks[0].attn.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(0)
        output = model(ids(), ids(seed=3))
        sum(output.losses.values(), output.value).backward()
        assert len(calls) == 1 + recompute
        results.append((output.losses, output.metrics, [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    "settings", [{}, {"norm": "rmsnorm", "ffn": "swiglu", "pos": "rope", "attn": "gqa"}]
)
def test_dense_models_trace_as_one_graph(settings, registry):
    model = scrambled(registry, **settings).train()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids(), ids(seed=3)).value, model(ids(), ids(seed=3)).value)


def test_the_cpus_own_paths_stay_out_of_a_gpus_memory_estimate(registry):
    """Flash attention keeps no weights, so the same tokens cost the same in longer windows."""

    def activations(device, context):
        config = resolve([{"context": context, "batch_size": 1024 // context}], registry)
        return memory.estimate(config, Cost(*[10**6] * 4), 256, device, "bf16")["activations"]

    assert activations("cuda", 1024) == activations("cuda", 64)
    assert activations("cpu", 1024) > 1.5 * activations("cpu", 64)


def test_a_head_that_is_given_a_bias_adds_it(registry):
    head, x = scrambled(registry).head, randn(3, 48)
    head.bias = torch.nn.Parameter(randn(len(head.weight)))
    torch.testing.assert_close(head(x), x @ head.weight.T + head.bias)
