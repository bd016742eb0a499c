"""The variants on the newer slots and steps, each against a form that shares no code with it."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from gptlab.config.resolve import resolve
from gptlab.model.context import Context
from gptlab.model.cost import cost_of
from gptlab.storage import weights_of
from gptlab.training.optim import build_optimizer
from gptlab_experiments.export.architectures import convert
from helpers.models import LLAMA, SHAPE, VOCABULARY, fresh, ids, scrambled


def close(found, expected, atol=1e-4):
    torch.testing.assert_close(found, expected, atol=atol, rtol=1e-4)


def by_hand(attn, x, size=None, first_values=None, share=0, gate=None, linear=False):
    """One query at a time. Returns the output, and the values."""
    q, k, v = (
        t.unflatten(-1, (6, 8)) for t in F.linear(x, attn.qkv.weight, attn.qkv.bias).chunk(3, -1)
    )
    mixed = v if first_values is None else (1 - share) * v + share * first_values
    rows = []
    for t in range(x.shape[1]):
        seen = slice(0 if size is None else max(0, t + 1 - size), t + 1)
        if linear:
            weights = ((F.elu(q[:, t, None]) + 1) * (F.elu(k[:, seen]) + 1)).sum(-1)
        else:
            weights = ((q[:, t, None] * k[:, seen]).sum(-1) / math.sqrt(8)).exp()
        y = (weights[..., None] * mixed[:, seen]).sum(1) / weights.sum(1)[..., None]
        rows.append(y if gate is None else y / (1 + (-x[:, t] @ gate.T).exp())[..., None])
    return F.linear(torch.stack(rows, 1).flatten(2), attn.out.weight, attn.out.bias), v


def same_with_gradients(ours, theirs, x):
    close(ours, theirs, atol=2e-4)
    pull = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    close(*(torch.autograd.grad(y, x, pull, retain_graph=True)[0] for y in (ours, theirs)), 2e-3)


def stream(length):
    x = torch.randn(2, length, 48, generator=torch.Generator().manual_seed(3))
    return (x / 2).requires_grad_()


@pytest.mark.parametrize(
    ("context", "size"), [(16, 1), (16, 5), (16, 16), (100, 7), (100, 40), (97, 32)]
)
def test_window(context, size, registry):
    model, x = (
        scrambled(registry, attn="window", window_size=size, context=context),
        stream(context),
    )
    attn = model.blocks[0].attn
    ours = attn(x, Context(torch.arange(context), model.position)).value
    same_with_gradients(ours, by_hand(attn, x, size)[0], x)


def test_window_with_llamas_parts_is_mistral(registry):
    settings = SHAPE | LLAMA | {"attn": "gqa+window", "gqa_kv_heads": 2, "window_size": 5}
    settings |= {"bias": False, "tie_embeddings": False}
    model = scrambled(registry, **settings)
    config, weights = convert(
        registry.architectures["llama"], resolve([settings], registry).settings, model
    )
    del config["model_type"], config["architectures"]
    mistral = transformers.MistralForCausalLM(
        transformers.MistralConfig(**config, sliding_window=5)
    )
    mistral.load_state_dict(weights)
    close(model.logits(ids()), mistral.eval()(ids()).logits)


@pytest.mark.parametrize("context", [16, 150])
def test_linear(context, registry):
    model, x = scrambled(registry, attn="linear", context=context), stream(context)
    attn = model.blocks[0].attn
    ours = attn(x, Context(torch.arange(context), model.position)).value
    same_with_gradients(ours, by_hand(attn, x, linear=True)[0], x)


@pytest.mark.parametrize("base", ["window", "linear"])
def test_value_residual_and_gate_on_top_of_another(base, registry):
    model, x = scrambled(registry, attn=f"{base}+value-residual+gated"), stream(16)
    first, second = (block.attn for block in model.blocks)
    context = Context(torch.arange(16), model.position)
    kind = {"size": 4} if base == "window" else {"linear": True}
    expected, values = by_hand(first, x, **kind, gate=first.with_gated.gate.weight)
    same_with_gradients(first(x, context).value, expected, x)
    share, gate = getattr(second, "with_value-residual").share, second.with_gated.gate.weight
    expected, _ = by_hand(second, x.flip(1), **kind, first_values=values, share=share, gate=gate)
    same_with_gradients(second(x.flip(1), context).value, expected, x)


def test_parallel_is_gpt_neox_with_its_two_norms_alike(registry):
    model = scrambled(registry, block="parallel", pos="rope", layers=1)
    shape = {"hidden_size": 48, "num_attention_heads": 6, "intermediate_size": 192}
    config = transformers.GPTNeoXConfig(
        **shape, num_hidden_layers=1, vocab_size=VOCABULARY, rotary_pct=1.0, hidden_act="gelu_new"
    )
    neox, block = transformers.GPTNeoXModel(config).eval(), model.blocks[0]
    layer = neox.layers[0]
    pairs = [(neox.embed_in, model.embedding), (neox.final_layer_norm, model.norm)]
    pairs += [(layer.input_layernorm, block.norm), (layer.post_attention_layernorm, block.norm)]
    pairs += [(layer.attention.dense, block.attn.out), (layer.mlp.dense_h_to_4h, block.ffn.up)]
    for theirs, ours in [*pairs, (layer.mlp.dense_4h_to_h, block.ffn.down)]:
        theirs.load_state_dict(ours.state_dict())
    by_head = {
        name: tensor.unflatten(0, (3, 6, 8)).transpose(0, 1).flatten(0, 2)
        for name, tensor in block.attn.qkv.state_dict().items()
    }
    layer.attention.query_key_value.load_state_dict(by_head)
    close(model.features(ids()).value, neox(ids()).last_hidden_state)


def test_dyt(registry):
    norm, x = scrambled(registry, norm="dyt", dyt_alpha=0.7).norm, stream(3)
    doubled = (2 * norm.alpha * x).exp()
    close(norm(x), norm.weight * (doubled - 1) / (doubled + 1) + norm.bias)
    assert fresh(registry, norm="dyt", dyt_alpha=0.7).norm.alpha.item() == pytest.approx(0.7)


def through(model, x, layer):
    return model.blocks[layer](x, Context(torch.arange(16), model.position)).value


def embedded(model):
    return model.embedding.weight[ids()] + model.position.table.weight


def test_normed(registry):
    model = scrambled(registry, embed="normed", layers=1)
    norm = model.embedding.with_normed.norm
    x = F.layer_norm(embedded(model), (48,), norm.weight, norm.bias)
    close(model.features(ids()).value, model.norm(through(model, x, 0)))


def test_unet(registry):
    model = scrambled(registry, stack="unet", layers=5)
    (outer, inner), x0 = model.stack.weights, embedded(model)
    x1 = through(model, x0, 0)
    x3 = through(model, through(model, x1, 1), 2)
    x5 = through(model, through(model, x3 + inner * x1, 3) + outer * x0, 4)
    close(model.features(ids()).value, model.norm(x5))


def test_looped_is_a_deep_model_with_its_weights_repeated(registry):
    looped, deep = scrambled(registry, stack="looped", layers=4), fresh(registry, layers=4).eval()
    deep.load_state_dict(looped.state_dict())
    assert torch.equal(deep.blocks[3].ffn.up.weight, deep.blocks[1].ffn.up.weight)
    for model in (looped, deep):
        model(ids(), ids(seed=5)).value.backward()
    both = deep.blocks[0].ffn.up.weight.grad + deep.blocks[2].ffn.up.weight.grad
    close(looped.blocks[0].ffn.up.weight.grad, both)
    assert cost_of(looped).flops_per_token == cost_of(deep).flops_per_token
    assert cost_of(looped).params == cost_of(fresh(registry, layers=2)).params


@pytest.mark.parametrize("vocabulary", [VOCABULARY, 20_000], ids=["whole", "in chunks"])
def test_softcap_zloss_and_mtp(vocabulary, registry):
    settings = {"lm_head": "softcap", "softcap_cap": 2, "loss": "zloss+mtp", "zloss_weight": 0.1}
    model = scrambled(registry, vocabulary, **settings, mtp_tokens=2, mtp_weight=0.4).train()
    inputs, targets = ids(rows=19), ids(rows=19, seed=5)

    def logits(hidden):
        return 2 * torch.tanh(hidden @ model.embedding.weight.T / 2)

    def nats(hidden, wanted):
        return -logits(hidden).log_softmax(-1).gather(-1, wanted[..., None]).mean()

    hidden, (one, two) = model.features(inputs).value, model.loss.with_mtp.ahead
    z = 0.1 * logits(hidden).exp().sum(-1).log().square().mean()
    further = nats((hidden + hidden @ one.weight.T)[:, :15], targets[:, 1:])
    further += nats((hidden + hidden @ two.weight.T)[:, :14], targets[:, 2:])
    loss, losses, _ = model(inputs, targets)
    close(loss, nats(hidden, targets))
    close(losses, {"zloss/loss": z, "mtp/loss": 0.4 * further / 2})
    totals = sum(losses.values(), loss), nats(hidden, targets) + z + 0.2 * further
    close(*(torch.autograd.grad(total, [*model.parameters()]) for total in totals))
    close(model.logits(inputs), logits(hidden))
    loss, losses, _ = model.eval()(inputs, targets)
    assert (loss.item(), losses) == (pytest.approx(nats(hidden, targets).item()), {})
    assert model.train()(inputs[:, :1], targets[:, :1]).losses["mtp/loss"] == 0


def test_sgd(registry):
    settings = {"optimizer": "sgd", "sgd_momentum": 0.8, "lr": 0.1, "weight_decay": 0.5}
    model = scrambled(registry)
    optimizer = build_optimizer(model, resolve([SHAPE | settings], registry))
    watched = [(model.blocks[0].ffn.up.weight, 0.5), (model.norm.weight, 0)]
    expected, speeds = [weight.detach().clone() for weight, _ in watched], [0, 0]
    for _ in range(3):
        optimizer.zero_grad()
        model(ids(), ids(seed=5)).value.backward()
        for index, (weight, decay) in enumerate(watched):
            speeds[index] = 0.8 * speeds[index] + weight.grad
            expected[index] -= 0.1 * (speeds[index] + decay * expected[index])
        optimizer.step()
    close([weight.detach() for weight, _ in watched], expected, atol=1e-6)


@pytest.mark.parametrize("ffn", ["gelu", "moe"])
def test_zero_out_zeroes_the_outputs_and_nothing_else(ffn, registry):
    plain, zeroed = (
        weights_of(fresh(registry, ffn=ffn, tie_embeddings=False, init=init))
        for init in ("gpt2", "zero-out")
    )
    for name, weight in zeroed.items():
        is_output = name.endswith(("attn.out.weight", "ffn.down.weight", "head.weight"))
        assert torch.equal(weight, plain[name] * (not is_output)), name
    assert fresh(registry, init="zero-out").head.weight.any()  # it is the token table


@torch.no_grad()
def test_bigram_adds_the_row_of_each_pair(registry):
    model, inputs, seen = scrambled(registry, embed="bigram", pos="none"), ids(), []
    model.blocks[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model.logits(inputs)
    tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    tokens, pairs = sorted(tables, key=len)
    assert len(pairs) == 8 * VOCABULARY
    for row, found in zip(inputs.tolist(), seen[0], strict=True):
        hashes = [b * 1_000_003 + (a + 1) * 36_313 for a, b in zip([-1, *row], row, strict=False)]
        close(found, tokens[row] + pairs[[each % (2**31 - 1) % len(pairs) for each in hashes]])


@torch.no_grad()
def test_recall_adds_the_heads_rows_of_what_followed_before(registry):
    model, seen = scrambled(registry, stack="recall", tie_embeddings=False), {}
    inputs = ids() % 2 * (VOCABULARY - 1)  # two tokens, so that even triples come often
    (recall,) = (each for each in model.modules() if type(each).__name__ == "Recall")
    model.blocks[-1].register_forward_hook(lambda *call: seen.update(x=call[2].value))
    model.norm.register_forward_pre_hook(lambda _, given: seen.update(y=given[0]))
    model.logits(inputs)

    def unit(vector):
        return vector / vector.square().mean().sqrt()

    for row, xs, ys in zip(inputs.tolist(), seen["x"], seen["y"], strict=True):
        for now, expected in enumerate(map(unit, xs)):
            gates = (recall.gate.weight @ expected + recall.offset).view(3, 3) / 3
            for back, gates_of_length in enumerate(gates):
                ends = range(now - 1, back - 1, -1)
                copies = [t for t in ends if row[t - back : t + 1] == row[now - back : now + 1]]
                for gate, end in zip(gates_of_length, copies, strict=False):
                    expected += gate * unit(model.head.weight[row[end + 1]])
            close(ys[now], expected)


@torch.no_grad()
def test_canon_adds_a_weighted_sum_of_the_last_four_inputs(registry):
    model, seen = scrambled(registry, ffn="canon-c", layers=1), {}
    (conv,) = (each for each in model.modules() if isinstance(each, torch.nn.Conv1d))
    (up,) = (each for name, each in model.named_modules() if name.endswith(".up"))
    model.blocks[0].ffn_norm.register_forward_hook(lambda *call: seen.update(x=call[2]))
    up.register_forward_pre_hook(lambda _, given: seen.update(y=given[0]))
    model.logits(ids())
    x, taps = seen["x"], conv.weight[:, 0]
    for time in range(x.shape[1]):
        mixed = sum(taps[:, 3 - back] * x[:, time - back] for back in range(min(4, time + 1)))
        close(seen["y"][:, time], x[:, time] + mixed)


@pytest.mark.parametrize("init", ["gpt2", "mup"])
def test_canon_starts_as_torchs_convolution_does_keyed_by_seed_and_site(init, registry):
    def taps(**settings):
        model = fresh(registry, **{"ffn": "canon-c", "init": init, "width": 384} | settings)
        parts = [part for block in model.blocks for part in block.ffn.modules()]
        return torch.stack([part.weight for part in parts if isinstance(part, torch.nn.Conv1d)])

    found = taps()
    assert 0.49 < found.abs().max() <= 0.5  # uniform in ±1 / √4
    assert found.std().item() == pytest.approx(0.5 / math.sqrt(3), rel=0.04)
    assert torch.equal(found, taps(attn="gqa+canon-a", pos="rope"))
    assert not torch.equal(*found)
    assert not torch.equal(found, taps(seed=1))


def test_muon_scales_its_two_learning_rates_apart(registry):
    settings = {"optimizer": "muon", "lr": 0.01, "muon_lr_scale": 2, "muon_adam_lr_scale": 5}
    optimizer = build_optimizer(scrambled(registry), resolve([SHAPE, settings], registry))
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.02, 0.05, 0.05])
