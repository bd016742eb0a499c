"""--init-from puts each trained tensor where it stood."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gptlab
from gptlab import Extras, Variant
from gptlab.model.gpt import GPT
from helpers import TINY, InterruptAt, outcome_of, rows
from helpers.models import LLAMA


class Sandwich(gptlab.Block):
    """Its extra norm is registered between the usual two."""

    def __init__(self, spec):
        super().__init__(spec)
        later = {name: self._modules.pop(name) for name in ("ffn_norm", "ffn")}
        self.extra = spec.build("norm")
        self._modules.update(later)


class Renamed(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.norms = nn.ModuleList(spec.build("norm") for _ in range(2))
        self.mix, self.mlp = spec.build("attn"), spec.build("ffn")

    def forward(self, x, context):
        x = x + Extras().take(self.mix(self.norms[0](x), context))
        return x + self.mlp(self.norms[1](x))


class Counts(gptlab.FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.seen = nn.Buffer(torch.zeros(()))

    def activate(self, hidden):
        self.seen += self.training
        return super().activate(hidden)


class Wraps(nn.Module):
    """Its own layer has the name and the shape of one in the variant that it wraps."""

    def __init__(self, spec):
        super().__init__()
        self.up = nn.Linear(spec.width, 4 * spec.width)
        self.inner = spec.build("ffn", "counts")

    def forward(self, x):
        return self.inner(x)


PLUGINS = [Variant("block", "sandwich", Sandwich), Variant("block", "renamed", Renamed)]
PLUGINS += [Variant("ffn", "counts", Counts), Variant("ffn", "wraps", Wraps)]
QK = "attn.0.q_norm.weight", "attn.0.q_norm.bias", "attn.0.k_norm.weight", "attn.0.k_norm.bias"


def fine_tune(tiny, before, after):
    first = gptlab.train(**tiny | before, lr=0.05, plugins=PLUGINS)
    still = {"init_from": first.folder, "data": tiny["data"], "steps": 1, "lr": 1e-12}
    second = gptlab.train(**still | after, plugins=PLUGINS)
    return first, second


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"qk_norm": "layernorm"}, QK),
        ({"qk_norm": "layernorm"}, {"qk_norm": None}, QK),
        ({}, {"block": "sandwich"}, ("extra.0.weight", "extra.0.bias")),
    ],
)
def test_an_added_or_dropped_norm_disturbs_no_other(before, after, named, tiny, capsys):
    first, second = (run.load().module.state_dict() for run in fine_tune(tiny, before, after))
    assert not torch.allclose(first["blocks.1.ffn_norm.weight"], torch.ones(32), atol=0.01)
    for name in first.keys() & second.keys():
        torch.testing.assert_close(second[name], first[name], msg=name)
    for name in second.keys() - first.keys():
        torch.testing.assert_close(second[name], torch.full_like(second[name], "weight" in name))
    (told,) = (line for line in capsys.readouterr().err.splitlines() if "--init-from," in line)
    assert told.partition(": ")[2] == ", ".join(f"{name} (and 1 like it)" for name in named) + "."


def test_a_block_with_its_own_names_gets_the_same_parts(tiny):
    first, second = fine_tune(tiny, {}, {"block": "renamed"})
    assert second.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-5)


def test_a_wrapper_takes_nothing_from_the_variant_inside_it(tiny, capsys):
    first, second = fine_tune(tiny, {"ffn": "counts"}, {"ffn": "wraps"})
    assert second.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-5)
    assert second.load().module.blocks[0].ffn.inner.seen == 6 + 1
    assert "newly initialised: ffn.0.up.weight" in capsys.readouterr().err


@pytest.fixture(scope="module")
def sources(tmp_path_factory, corpus):
    """A GPT-2 and a Llama whose weights are far from their initial values."""
    settings = TINY | {"data": str(corpus), "heads": 6, "width": 48, "steps": 30, "lr": 0.02}
    folder = tmp_path_factory.mktemp("sources")
    kinds = {"gpt2": {}, "llama": LLAMA | {"attn": "gqa", "gqa_kv_heads": 2, "ffn_width": 72}}
    return {name: gptlab.train(**settings | own, out=folder / name) for name, own in kinds.items()}


def start(source, **changes):
    """Return a fine-tune that has not moved from its first weights."""
    data = source.settings["data"]
    return gptlab.train(init_from=source.folder, data=data, steps=1, lr=1e-12, **changes)


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        ("gpt2", {"ffn": "moe"}),
        ("gpt2", {"ffn": "moe", "moe_top_k": 1}),
        ("gpt2", {"ffn": "moe@1", "moe_top_k": 3}),
        ("gpt2", {"ffn": "moe+canon-c", "ffn_width": 384, "linear": "lora"}),
        ("gpt2", {"attn": "gated+canon-a+value-residual", "embed": "bigram", "stack": "unet"}),
        ("llama", {"ffn": "moe", "moe_top_k": 4}),
        ("llama", {"attn": "mha+gated", "stack": "recall"}),
    ],
    ids=str,
)
def test_these_swaps_change_no_logit_and_then_learn(source, changes, sources, unchecked):
    run, ids = start(sources[source], **changes), [*b"the cat sat on t"]
    expected = sources[source].load().logits(ids)
    torch.testing.assert_close(run.load().logits(ids), expected, atol=2e-2, rtol=0)
    loss = sources[source].summary["val_loss"]
    assert run.summary["initial_val_loss"] == pytest.approx(loss, abs=1e-3)
    model = run.load().module.train()
    model(torch.tensor([ids[:-1]]), torch.tensor([ids[1:]])).value.backward()
    added = [w for name, w in model.named_parameters() if "with_" in name and "lora" not in name]
    assert all(weight.grad.any() for weight in added)


def test_upcycled_experts_are_chosen_as_whole_copies_and_then_train_apart(sources, unchecked):
    source = sources["gpt2"]
    run = gptlab.train(init_from=source.folder, data=source.settings["data"], steps=3, ffn="moe")
    load = [run.metrics[1][f"moe/load/layer_0/{index}"] for index in range(8)]
    assert load[::2] == load[1::2]
    pairs = run.load().module.blocks[0].ffn.router.weight.view(4, 2, -1)
    assert not torch.equal(*pairs[load.index(max(load)) // 2])


def test_grouped_keys_and_values_are_the_means_of_their_heads(sources, unchecked, capsys):
    run = start(sources["gpt2"], attn="gqa", gqa_kv_heads=2)
    old, new = (each.load().module.blocks[1].attn.qkv for each in (sources["gpt2"], run))
    for name in ("weight", "bias"):
        heads = getattr(old, name).split(8)  # six each of queries, keys and values
        means = [sum(heads[first : first + 3]) / 3 for first in (6, 9, 12, 15)]
        torch.testing.assert_close(getattr(new, name), torch.cat([*heads[:6], *means]))
    told = capsys.readouterr().err
    assert "to suit --init-from: attn.0.qkv.weight.k" in told
    assert "newly initialised" not in told


def test_a_modifier_that_was_trained_is_not_reset(tiny):
    first, second = fine_tune(tiny, {"attn": "gated+canon-a", "stack": "unet"}, {})
    assert second.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"linear": "lora", "freeze": "none"}, {"ffn": "moe", "attn": "gated"}),
        ({"ffn": "swiglu+canon-c"}, {"ffn": "moe+canon-c"}),
    ],
    ids=str,
)
def test_a_conversion_keeps_what_was_stacked_on_the_source(before, after, tiny, unchecked):
    first, second = fine_tune(tiny, before, after)
    assert second.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-3)


def test_a_plugins_listener_gets_no_row_without_the_variants_metrics(sources, unchecked):
    balances = []

    class Plugin:
        @gptlab.hookimpl
        def gptlab_listeners(self):
            return [self.listen]

        def listen(self, event):
            if isinstance(event, gptlab.events.Logged):
                balances.append(event.metrics["moe/balance_loss"])

    run = start(sources["gpt2"], ffn="moe", plugins=[Plugin()])
    assert balances == [run.metrics[1]["moe/balance_loss"]]


def test_a_plugin_is_given_the_module_that_it_replaces(sources, unchecked):
    class Doubled(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.twice = nn.Parameter(torch.zeros(spec.width))

        def forward(self, x):
            return nn.functional.rms_norm(x, x.shape[-1:], self.twice / 2, 1e-5)

        def start_from(self, replaced):
            self.twice.copy_(2 * replaced.weight)

    run = start(sources["llama"], norm="doubled", plugins=[Variant("norm", "doubled", Doubled)])
    assert run.summary["val_loss"] == pytest.approx(sources["llama"].summary["val_loss"], abs=1e-5)


def test_step_0_shows_the_damage_beside_the_sources_loss(sources, cli, unchecked):
    source = sources["gpt2"]
    given = {"init_from": source.folder, "data": source.settings["data"][0], "pos": "none"}
    outcome = cli(**given, steps=1, lr=1e-12, out="run", json=True).ok()
    before, after = source.summary["val_loss"], outcome.json["val_loss"]
    assert abs(after - before) > 1e-3
    assert f"step 0/1  val {after:.4f}, against {before:.4f}" in outcome.err
    found = outcome.json["source_val_loss"], outcome.json["initial_val_loss"]
    assert found == pytest.approx((before, after), abs=1e-5)
    first, last = rows("run")
    assert (first["step"], first["tokens"], first["val/source_loss"]) == (0, 0, found[0])
    assert first.keys() >= last.keys()


def test_a_fine_tune_that_starts_again_logs_step_0_once(sources, unchecked):
    source = sources["gpt2"]
    given = {"init_from": source.folder, "data": source.settings["data"], "steps": 4, "ffn": "moe"}
    gptlab.train(**given, out="whole")
    for folder in ("resumed", "restarted"):
        with pytest.raises(KeyboardInterrupt):
            gptlab.train(**given, out=folder, plugins=[InterruptAt(2)])
        if folder == "restarted":
            Path(folder, "checkpoint.safetensors").unlink()
        summary = gptlab.resume(folder).summary
        assert outcome_of(folder) == outcome_of("whole")
        assert summary["source_val_loss"] == rows("whole")[0]["val/source_loss"]


def test_eval_tokens_bounds_all_that_a_validation_scores(sources, unchecked, monkeypatch):
    scored, forward = [], GPT.forward

    def counted(model, ids, *others):
        scored.append(0 if model.training else ids.numel())
        return forward(model, ids, *others)

    monkeypatch.setattr(GPT, "forward", counted)
    start(sources["gpt2"], eval_tokens=10)
    assert sum(scored) == 10 + 2 * (10 + 10)  # the source, and each split at steps 0 and 1
