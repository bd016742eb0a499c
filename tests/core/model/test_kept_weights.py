"""The weights that a plugin freezes or loads are left alone, and counted for what they cost."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gptlab
from gptlab import Embedding, FeedForward, Modifier, Stack, Variant
from gptlab.model.cost import cost_of
from gptlab.plugins import load_registry
from gptlab.storage import weights_of
from helpers.models import SHAPE, fresh, ids

STORED = torch.randn(4 * SHAPE["width"], SHAPE["width"], generator=torch.Generator().manual_seed(3))


def with_plugin(slot, build):
    return fresh(load_registry([Variant(slot, "mine", build)]), **{slot: "mine"})


@pytest.mark.parametrize(
    "load",
    [
        lambda layer: layer.load_state_dict({"weight": STORED}, strict=False),
        lambda layer: layer.weight.data.copy_(STORED),
        lambda layer: setattr(layer, "weight", nn.Parameter(STORED.clone())),
        lambda layer: layer.weight.data[:3].copy_(STORED[:3]),
    ],
)
def test_a_weight_that_is_loaded_in_any_way_keeps_its_values(load, registry):
    class Loads(FeedForward):
        def __init__(self, spec):
            super().__init__(spec)
            load(self.up)

    model, plain = with_plugin("ffn", Loads), fresh(registry)
    assert torch.equal(model.blocks[1].ffn.up.weight[:3], STORED[:3])
    assert torch.equal(model.blocks[1].ffn.down.weight, plain.blocks[1].ffn.down.weight)
    assert cost_of(model) == cost_of(plain)


@pytest.mark.parametrize("part", [(0,), (slice(None), slice(5))])
def test_the_rest_of_a_weight_that_is_partly_loaded_gets_the_init(part, registry):
    class Loads(Embedding):
        def __init__(self, spec):
            super().__init__(spec)
            self.weight.data[part] = STORED[: spec.vocab_size][part]

    expected = fresh(registry).embedding.weight.detach()
    expected[part] = STORED[: len(expected)][part]
    assert torch.equal(with_plugin("embed", Loads).embedding.weight, expected)


def test_a_seed_of_the_plugins_own_loads_nothing(registry):
    class Seeds(Embedding):
        def __init__(self, spec):
            torch.manual_seed(0)
            super().__init__(spec)
            self.mask = nn.Parameter(torch.rand(3) < 0.5, requires_grad=False)

    assert torch.equal(
        with_plugin("embed", Seeds).embedding.weight, fresh(registry).embedding.weight
    )


def test_a_frozen_layer_keeps_its_values_and_costs_what_torch_counts(registry):
    class Projects(Modifier):
        def __init__(self, spec):
            super().__init__(spec)
            self.layer = nn.Linear(spec.width, spec.width, bias=False).requires_grad_(False)
            self.drawn = self.layer.weight.clone()

        def on_output(self, y, x, context):
            return self.layer(y)

    def counted(model):
        with FlopCounterMode(display=False) as counter:
            model.features(ids()).value.sum().backward()
        return counter.get_total_flops() / ids().numel()

    model, plain = with_plugin("ffn", Projects), fresh(registry)
    modifier = model.blocks[0].ffn.with_mine
    assert torch.equal(modifier.layer.weight, modifier.drawn)
    assert cost_of(model).params == cost_of(plain).params
    extra = cost_of(model).flops_per_token - cost_of(plain).flops_per_token
    assert extra == counted(model) - counted(plain) > 0


def test_gptlabs_own_layers_get_the_init_even_if_frozen(registry):
    class Adapts(Stack):
        def build_block(self, spec):
            block = super().build_block(spec).requires_grad_(False)
            block.adapter = nn.Linear(spec.width, spec.width)
            return block

    plain = weights_of(fresh(registry))
    adapted = with_plugin("stack", Adapts)
    for model in (adapted, with_plugin("embed", lambda s: Embedding(s).requires_grad_(False))):
        assert all(torch.equal(weights_of(model)[name], plain[name]) for name in plain)
    assert adapted.blocks[0].adapter.weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("slot", ["loss", "embed"])
@pytest.mark.long
def test_a_teacher_keeps_its_weights_and_has_only_a_forward_pass(slot, tiny, unchecked):
    teacher = gptlab.train(**tiny, loss="mtp", attn="gated", out="teacher").load().module

    class Holds(Modifier):
        def __init__(self, spec):
            super().__init__(spec)
            self.teacher = gptlab.load("teacher").module.requires_grad_(False)

    plugins = [Variant(slot, "holds", Holds)]
    plain, student = gptlab.train(**tiny), gptlab.train(**tiny, **{slot: "holds"}, plugins=plugins)
    model = student.load().module
    held = weights_of((model.loss if slot == "loss" else model.embedding).with_holds.teacher)
    assert all(torch.equal(held[name], values) for name, values in weights_of(teacher).items())
    for key in ("val_loss", "params", "active_params"):
        assert student.summary[key] == plain.summary[key]
    extra = student.summary["flops_per_token"] - plain.summary["flops_per_token"]
    assert 0 < extra <= gptlab.Run("teacher").summary["flops_per_token"] / 3


PRETRAINED = """
import gptlab, safetensors.torch
class Pretrained(gptlab.Embedding):
    def __init__(self, spec):
        super().__init__(spec)
        self.weight.data.copy_(safetensors.torch.load_file("vectors")["all"][:, : spec.width])
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("embed", "pretrained", Pretrained)]
"""


@pytest.mark.long
def test_loaded_weights_may_need_the_true_vocabulary_and_are_in_the_key(tiny, cli, trained):
    Path("pretrained.py").write_text(PRETRAINED, encoding="utf-8")

    def study(shift):
        vectors = torch.randn(257, 32, generator=torch.Generator().manual_seed(0)).roll(shift, 0)
        safetensors.torch.save_file({"all": 0.02 * vectors}, "vectors")
        trained.clear()
        words = "study", "baseline", "embed=pretrained", "--plugin=pretrained.py"
        (row,) = cli(*words, **tiny, seeds=1, json=True).ok().json["comparisons"]
        assert not [caveat for caveat in row["caveats"] if "check" in caveat]
        return len(trained)

    assert [study(0), study(0), study(1)] == [2, 0, 1]
