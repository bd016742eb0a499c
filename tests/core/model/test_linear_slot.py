"""--linear and --freeze: which layers they reach, what trains, and what it costs."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gptlab
from gptlab import FeedForward, GptlabError, Modifier, Output, Variant
from gptlab.model.cost import cost_of
from gptlab.model.linear import merge_linear_layers, variants_of
from gptlab.plugins import load_registry
from gptlab.storage.checkpoint import read_weights
from helpers import EXAMPLES, IDEAS
from helpers.models import LLAMA, MIXTRAL, fresh, ids, scrambled


def with_plain_weights(model, plain, matrix):
    """Give `plain` the model's weights, with `matrix(rows, variant)` for each part of a layer."""
    plain.load_state_dict(model.state_dict(), strict=False)
    for name, layer in model.named_modules():
        if variants := variants_of(layer):
            sizes = list(getattr(layer, "parts", {"": layer.out_features}).values())
            parts = map(matrix, layer.weight.split(sizes), variants)
            plain.get_submodule(name).weight.data = torch.cat(list(parts)).detach()
    return plain


@pytest.mark.parametrize(
    "settings", [{}, LLAMA | {"attn": "gqa"}, MIXTRAL, {"attn": "latent", "ffn": "shared"}], ids=str
)
def test_lora_is_the_frozen_matrix_plus_a_scaled_product(settings, ideas):
    model = scrambled(ideas, **settings, linear="lora", lora_rank=3, lora_alpha=1.5)
    plain = with_plain_weights(
        model,
        fresh(ideas, **settings).eval(),
        lambda rows, each: rows + 0.5 * each.with_lora.b.weight @ each.with_lora.a.weight,
    )
    torch.testing.assert_close(model.logits(ids()), plain.logits(ids()), atol=2e-4, rtol=1e-4)
    layers = [each for each in plain.blocks.modules() if isinstance(each, nn.Linear)]
    assert len([each for each in model.modules() if variants_of(each)]) == len(layers)


def test_lora_starts_as_the_plain_model_and_trains_no_matrix_of_it(registry):
    model, plain = fresh(registry, linear="lora@1"), fresh(registry)
    torch.testing.assert_close(model.logits(ids()), plain.logits(ids()), atol=1e-6, rtol=0)
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    layers = "attn.qkv", "attn.out", "ffn.up", "ffn.down"
    assert frozen == {f"blocks.1.{each}.{kind}" for each in layers for kind in ("weight", "bias")}
    cost = cost_of(model)
    adapters = 8 * (4 * (48 + 48) + 2 * (48 + 192))
    assert cost.params == cost_of(plain).params + adapters
    assert cost.trainable_params == cost.params - (12 * 48 * 48 + 9 * 48)


def test_modifiers_stack_and_see_each_part_of_a_fused_layer_alone():
    class Signs(Modifier):
        def on_matrix(self, weight):
            return weight.sign() * weight.abs().mean()

    registry = load_registry([Variant("linear", "signs", Signs)])
    model = scrambled(registry, linear="signs+lora", ffn="moe")

    def matrix(rows, each):
        lora = 2 * each.with_lora.b.weight @ each.with_lora.a.weight
        return rows.sign() * rows.abs().mean() + lora

    plain = with_plain_weights(model, fresh(registry, ffn="moe").eval(), matrix)
    torch.testing.assert_close(model.logits(ids()), plain.logits(ids()), atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(copy.deepcopy(model).logits(ids()), model.logits(ids()))


def test_a_replacement_leaves_no_matrix_behind(ideas):
    model, plain = fresh(ideas, linear="low-rank"), fresh(ideas)
    saved = 2 * (12 * 48 * 48 - 12 * (4 * (48 + 48) + 2 * (48 + 192)))
    assert cost_of(model).params == cost_of(plain).params - saved
    assert cost_of(model).flops_per_token == cost_of(plain).flops_per_token - 6 * saved


class ReadsItsMatrix(FeedForward):
    def forward(self, x):
        return self.down(F.linear(x, self.up.weight).relu())


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class WithPenalty(Modifier):
    def on_output(self, y, x, context):
        return Output(y, {"penalty": y.square().mean()})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ffn": "reads", "linear": "lora"}, "cannot reach a layer of --ffn reads"),
        ({"ffn": "reads", "linear": "low-rank"}, "--linear low-rank cannot run"),
        ({"ffn": "doubled", "linear": "lora"}, "cannot reach the Doubled of --ffn doubled"),
        ({"linear": "low-rank+bitnet"}, "leaves out its on_matrix"),
        ({"linear": "penalty"}, "cannot return losses or metrics"),
        ({"block": "hyper@0"}, "--block hyper cannot run"),
        ({"freeze": "all"}, "nothing to train"),
        ({"freeze": "embedding"}, "Did you mean embed"),
        ({"freeze": "linear"}, "freeze attn\\+ffn"),
        ({"freeze": "embed@0"}, "drop @0"),
        ({"freeze": "block@7"}, "names no layer"),
        ({"freeze": "block@x"}, "does not name layers"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, tiny):
    plugins = [Variant("ffn", "reads", ReadsItsMatrix), Variant("linear", "penalty", WithPenalty)]
    plugins += [Variant("ffn", "doubled", lambda spec: Doubled(spec.width, spec.width)), *IDEAS]
    with pytest.raises(GptlabError, match=message):
        gptlab.train(**tiny | settings, plugins=plugins)


@pytest.mark.parametrize(
    ("settings", "trains"),
    [
        ({"freeze": "all", "linear": "lora"}, lambda name: "with_lora" in name),
        ({"freeze": "embed, pos,block@0"}, lambda name: name.startswith(("blocks.1", "norm"))),
        ({"freeze": "attn+norm@1"}, lambda name: ".attn." not in name and "1.attn_norm" not in name
            and "1.ffn_norm" not in name),
        ({"freeze": "lm-head"}, lambda name: name != "embedding.weight"),
        ({"freeze": "block@1", "stack": "looped"}, lambda name: "blocks" not in name),
    ],
)  # fmt: skip
def test_only_the_weights_that_are_not_frozen_change(settings, trains, tiny, unchecked):
    start = {}

    def listen(event):
        if isinstance(event, gptlab.events.Started):
            start.update({k: v.clone() for k, v in event.model.named_parameters()})

    class Watcher:
        gptlab_listeners = staticmethod(gptlab.hookimpl(lambda: [listen]))

    run = gptlab.train(**tiny | settings, plugins=[Watcher], out="run")
    end = read_weights(run.folder / "model.safetensors")
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert changed == set(filter(trains, start))
    assert run.summary["trainable_params"] == sum(start[name].numel() for name in changed)
    assert run.summary["params"] == sum(weight.numel() for weight in start.values())


def test_a_slot_with_nothing_to_freeze_is_named(tiny, cli, unchecked):
    err = cli(**tiny, pos="rope", freeze="embed+pos").ok().err
    assert "--freeze pos matches no weight" in err
    assert "--freeze embed" not in err


def test_a_plugins_weights_get_the_same_init_frozen_or_not(ideas):
    frozen, plain = (fresh(ideas, attn="latent", freeze=each) for each in ("attn", None))
    torch.testing.assert_close(frozen.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{"freeze": "embed+pos+block@0-1"}, {"freeze": "ffn"}, {"freeze": "all", "linear": "lora"}],
    ids=str,
)
def test_the_flops_leave_out_the_gradients_that_are_not_computed(settings, registry):
    model = scrambled(registry, **settings, layers=4).train()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = model.logits(ids())
        F.cross_entropy(logits.mT, ids(seed=3)).backward()
    counted = counter.get_total_flops() / ids().numel()
    # The first layer that trains may need no gradient for its input, which is not left out.
    assert cost_of(model).flops_per_token == pytest.approx(counted, rel=0.04)


@pytest.mark.parametrize(
    "settings",
    [{"linear": "lora"}, {"linear": "lora@1", "bias": False}, MIXTRAL | {"linear": "lora"},
     LLAMA | {"attn": "gqa", "linear": "low-rank+lora"}],
    ids=str,
)  # fmt: skip
def test_an_export_merges_the_layers(settings, tiny, cli, unchecked):
    ours = gptlab.train(**tiny | settings, lr=0.03, out="run", plugins=IDEAS).load()
    cli("export", "run", "out", *(f"--plugin={file}" for file in IDEAS)).ok()
    model, problems = hf.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(problems.values())
    tokens = ours.encode("the cat sat on a")
    theirs = model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(theirs, ours.logits(tokens), atol=1e-4, rtol=0)


def test_a_layer_that_rounds_its_input_is_not_exported(tiny, cli, unchecked):
    plugin = EXAMPLES.parents[1] / "ideas" / "bitnet.py"
    gptlab.train(**tiny, linear="bitnet", out="run", plugins=[plugin])
    cli("export", "run", "out", plugin=plugin).refused("not a linear function")


def test_a_fine_tune_with_lora_starts_from_its_source_and_can_be_continued(tiny, unchecked, capsys):
    source = gptlab.train(**tiny, lr=0.02, out="source")
    given = {"data": tiny["data"], "steps": 3, "device": "cpu"}
    still = gptlab.train(**given, init_from="source", linear="lora", freeze="all", lr=1e-12)
    assert still.summary["val_loss"] == pytest.approx(source.summary["val_loss"], abs=1e-6)
    tuned = gptlab.train(**given, init_from="source", linear="lora", freeze="all", out="tuned")
    assert tuned.summary["val_loss"] < source.summary["val_loss"] - 1e-3
    assert "trainable)" in capsys.readouterr().err
    again = gptlab.train(**given, init_from="tuned", lr=1e-12)
    assert again.summary["val_loss"] == pytest.approx(tuned.summary["val_loss"], abs=1e-6)
    for change in ({"linear": "plain"}, {"lora_rank": 2}):  # the adapters are merged first
        merged = gptlab.train(**given, **change, init_from="tuned", lr=1e-12)
        assert merged.summary["val_loss"] == pytest.approx(tuned.summary["val_loss"], abs=1e-5)


def test_a_layer_that_gives_nan_for_zeros_is_not_merged():
    class Normalises(Modifier):
        def on_input(self, x, context):
            return x / x.norm(dim=-1, keepdim=True)

    model = fresh(load_registry([Variant("linear", "unit", Normalises)]), linear="unit")
    with pytest.raises(GptlabError, match="not a linear function"):
        merge_linear_layers(model)


def test_a_product_of_weights_alone_is_not_counted_for_each_token():
    class Squares(Modifier):
        def on_matrix(self, weight):
            return weight + 0.1 * weight @ weight.T @ weight

    findings = gptlab.check(Variant("linear", "squares", Squares))
    assert [f.status for f in findings if f.check == "flops"] == ["passed"]
