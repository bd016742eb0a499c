"""Values between blocks, shared modules and optimizers' own weights, under every way to train."""

import copy

import pytest
import safetensors.torch
import schedulefree
import torch
import torch.nn.functional as F

import gptlab
from gptlab import Modifier, Variant
from gptlab.plugins import load_registry
from helpers import IDEAS, TANGLED, InterruptAt, outcome_of
from helpers.models import ids, scrambled


class Previous(Modifier):
    """Each block overwrites what it read, so a block that is run again could read a later value."""

    def on_input(self, x, context):
        before = context.shared.get("previous", x)
        context.shared["previous"] = x
        return x * before.cos()


PLUGINS = [*IDEAS, Variant("block", "previous", Previous)]
LOOPED = TANGLED | {"stack": "looped", "block": "dense+previous", "ffn": "token-shift"}
LOOPED["attn"] = TANGLED["attn"].replace("@0-2%4", "@0%2")  # layers 0 and 2 share a block


def gradients(model, run=None):
    loss, losses, _ = (model if run is None else run)(ids(), ids(seed=5))
    return torch.autograd.grad(sum(losses.values(), loss), [*model.parameters()])


@pytest.mark.parametrize("settings", [TANGLED, LOOPED], ids=["unet", "looped"])
def test_recomputing_activations_changes_no_gradient(settings):
    model = scrambled(load_registry(PLUGINS), **settings).train()
    expected = gradients(model)
    model.recompute_activations = True
    torch.testing.assert_close(gradients(model), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "recompute", "backend"),
    [
        (LOOPED | {"layers": 2, "attn": "window+value-residual+gated"}, True, "eager"),
        *(
            pytest.param(settings, recompute, "inductor", marks=pytest.mark.slow)
            for settings in (TANGLED, LOOPED, {"attn": "linear+gated", "init": "mup"})
            for recompute in (False, True)
        ),
    ],
)
def test_it_compiles_into_one_graph_with_the_same_gradients(settings, recompute, backend):
    model = scrambled(load_registry(PLUGINS), **settings).train()
    expected = gradients(model)
    model.recompute_activations = recompute
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    torch.testing.assert_close(gradients(model, compiled), expected, atol=1e-4, rtol=1e-3)


def test_what_an_old_plugin_wrote_onto_the_context_still_reaches_later_blocks():
    class Smuggles(gptlab.Block):
        def forward(self, x, context):
            return super().forward(x + vars(context).setdefault("first", x), context)

    model = scrambled(load_registry([Variant("block", "old", Smuggles)]), block="old").train()
    expected = gradients(model)
    model.recompute_activations = True
    torch.testing.assert_close(gradients(model), expected)


FREE = {"optimizer": "schedule-free", "schedule": "flat", "lr": 0.01, "warmup": 0}


@pytest.mark.parametrize("settings", [TANGLED, LOOPED | {"init": "mup"}, FREE], ids=range(3))
@pytest.mark.long
def test_a_resumed_run_has_the_same_bits(settings, tiny):
    gptlab.train(**tiny | settings, plugins=PLUGINS, out="whole")
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny | settings, plugins=[*PLUGINS, InterruptAt(4)], out="parts")
    gptlab.resume("parts", plugins=PLUGINS)
    assert outcome_of("parts") == outcome_of("whole")


def test_schedule_free_is_scored_and_saved_on_its_averaged_weights(tiny):
    """Against the package used by hand, on the same windows from the same weights."""
    seen = {}

    def listen(event):
        if isinstance(event, gptlab.events.Started):
            seen.update(model=copy.deepcopy(event.model), batches=[])
            event.model.register_forward_pre_hook(
                lambda model, batch: seen["batches"].append(batch) if model.training else None
            )

    class Spy:
        gptlab_listeners = staticmethod(gptlab.hookimpl(lambda: [listen]))

    given = tiny | FREE | {"weight_decay": 0, "grad_clip": 0}
    run = gptlab.train(**given, plugins=[*PLUGINS, Spy])
    model = seen["model"].train()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01, betas=(0.8, 0.99))
    optimizer.train()
    for inputs, targets in seen["batches"]:
        optimizer.zero_grad()
        F.cross_entropy(model.logits(inputs).mT, targets).backward()
        optimizer.step()
    trained = model.embedding.weight.detach().clone()
    optimizer.eval()
    saved = run.load()
    assert (model.embedding.weight - trained).abs().max() > 2e-3
    torch.testing.assert_close(
        saved.module.embedding.weight, model.embedding.weight, atol=2e-4, rtol=0
    )
    assert saved.evaluate()["loss"] == pytest.approx(run.summary["val_loss"], abs=1e-6)

    # Neither validating nor saving changes a bit, and a checkpoint holds what would be scored.
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(
            **given | {"steps": 9, "eval_every": 9}, plugins=[*PLUGINS, InterruptAt(6)], out="cut"
        )
    cut = safetensors.torch.load_file("cut/checkpoint.safetensors")
    assert torch.equal(cut["embedding.weight"], saved.module.embedding.weight)


def test_a_group_may_hold_what_cannot_be_stored(tiny):
    def build(spec):
        shared = {"shape": torch.sign, "shrunk": [*spec.matrices], "count": torch.zeros(())}
        groups = [
            {"params": own, **shared} for own in ([*spec.matrices], spec.tables, spec.vectors)
        ]
        return torch.optim.SGD(groups, lr=spec.lr)

    findings = gptlab.check(Variant("optimizer", "odd", build))
    assert [f.status for f in findings if f.check == "reload"] == ["passed"]
