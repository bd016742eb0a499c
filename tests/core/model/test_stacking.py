"""Stacks of variants, and variants in some layers only."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gptlab
from gptlab import Attention, Modifier, Variant
from gptlab.config.resolve import resolve
from gptlab.model import modifiers_of
from gptlab.model.cache import Cache
from gptlab.model.cost import Cost, cost_of
from gptlab.plugins import load_registry
from gptlab.storage import weights_of
from gptlab.tools import inspection
from gptlab.training import memory
from gptlab_experiments import run_study
from helpers import EXAMPLES, IDEAS
from helpers.models import SHAPE, fresh, ids, scrambled


class Projects(Attention):
    def project(self, x):
        q, k, v = super().project(x)
        return 2 * q, k / 2, v


class Attends(Attention):
    """Its own softmax, with keys counted from the first, as the first release's guide had it."""

    def attend(self, q, k, v, context):
        keys = torch.arange(k.shape[-2])
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if (bias := context.position.bias(context.positions, keys)) is not None:
            scores = scores + bias
        return scores.masked_fill(keys > context.positions[:, None], -math.inf).softmax(-1) @ v


class Merges(Attention):
    def merge(self, y):
        return super().merge(y.flip(-1).flip(-1))


class Wraps(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.inner = spec.build("attn", "mha")

    def forward(self, x, context):
        return self.inner(x, context)


class Deaf(Attention):
    def attend(self, q, k, v, context):
        seen = torch.arange(k.shape[-2]) <= context.positions[:, None]
        return F.scaled_dot_product_attention(q, k, v, seen)


class Discards(Deaf):
    def attend(self, q, k, v, context):
        context.position.bias(context.positions, torch.arange(k.shape[-2]))
        return super().attend(q, k, v, context)


class TwoOptimizers(torch.optim.Optimizer):
    def __init__(self, spec):
        self.inner = [
            torch.optim.Adam([*spec.tables, *spec.matrices]),
            torch.optim.SGD(spec.vectors),
        ]
        super().__init__([group for each in self.inner for group in each.param_groups], {})

    def step(self):
        for each in self.inner:
            each.step()


class ByPart(gptlab.Init):
    def rate(self, weight):
        return 0.1 if weight.part == "k" else 1


class Misspelt(Modifier):
    def on_ouput(self, y, x, context):
        return 2 * y


class Doubled(Modifier):
    def on_output(self, y, x, context):
        return 2 * y


class OldBlock(gptlab.Block):
    def forward(self, x, context):
        return x + self.ffn(self.ffn_norm(x)) + self.attn(self.attn_norm(x), context).value


STRANGERS = [Variant("attn", c.__name__.lower(), c) for c in (Projects, Attends, Merges, Wraps)]
OTHERS = [
    Variant("attn", "deaf", Deaf),
    Variant("attn", "discards", Discards),
    Variant("optimizer", "two", TwoOptimizers),
    Variant("init", "by-part", ByPart),
    Variant("attn", "misspelt", Misspelt),
    Variant("block", "old", OldBlock),
    Variant("block", "named", lambda spec: Wraps(spec)),
    Variant("attn", "one", lambda spec: spec.shared("attn", lambda: Attention(spec))),
    Variant("ffn", "plain", lambda spec: nn.Sequential(nn.Linear(spec.width, spec.width))),
    Variant("ffn", "doubled", Doubled),
]


@pytest.mark.parametrize("stranger", STRANGERS, ids=lambda variant: variant.name)
@torch.no_grad()
def test_modifiers_do_to_a_strangers_attention_what_they_do_to_ours(stranger):
    registry, stack = load_registry([stranger]), "window+value-residual+gated"
    ours = scrambled(registry, attn=stack, pos="alibi")
    theirs = fresh(registry, attn=f"{stranger.name}+{stack}", pos="alibi").eval()
    for target, source in zip(theirs.parameters(), ours.parameters(), strict=True):
        target.copy_(source)
    cache = Cache(16)
    chunks = [theirs.logits(chunk, cache) for chunk in ids().split([5, 1, 3, 7], dim=1)]
    for found in (theirs.logits(ids()), torch.cat(chunks, 1)):
        torch.testing.assert_close(found, ours.logits(ids()), atol=1e-4, rtol=0)


def test_a_window_and_a_gate_reach_an_attention_with_a_forward_of_its_own(ideas):
    findings = gptlab.check("latent+window+gated", plugins=[EXAMPLES / "latent.py"], pos="rope")
    assert {(f.variant, f.status) for f in findings} == {
        (name, "passed") for name in ("latent", "window", "gated")
    }
    model = scrambled(ideas, attn="latent+window", pos="none", layers=1)
    changed = torch.cat([ids(seed=7)[:, :3], ids()[:, 3:]], dim=1)
    moved = (model.logits(changed) - model.logits(ids())).abs().amax((0, 2)) > 1e-5
    assert moved.tolist() == [True] * 6 + [False] * 10


def test_a_window_leaves_anothers_attend_as_it_was_written():
    class Plain(Attention):
        def attend(self, q, k, v, context):
            return super().attend(q, k, v, context).value

        def forward(self, x, context):
            return self.merge(self.attend(*self.project(x), context))

    registry = load_registry([Variant("attn", "plain", Plain)])
    ours, theirs = (scrambled(registry, attn=attn) for attn in ("window", "plain+window"))
    torch.testing.assert_close(theirs.logits(ids()), ours.logits(ids()))


class CallsSuper(Attention):
    def forward(self, x, context):
        return super().forward(x, context)


class AddsOne(Modifier):
    def on_heads(self, y, x, context):
        return y + 1


class Doubles(Modifier):
    def on_heads(self, y, x, context):
        return 2 * y


@pytest.mark.parametrize(
    "attn", ["adds+doubles", "super+adds+doubles", "same+doubles", "inside+doubles"]
)
def test_on_heads_runs_once_and_the_innermost_first_whoever_wrote_the_forward(attn):
    class Inside(Wraps):
        def __init__(self, spec):
            nn.Module.__init__(self)
            self.inner = spec.build("attn", "mha+adds")

    class Expected(Attention):
        def merge(self, y):
            return super().merge(2 * (y + 1))

    builders = {"adds": AddsOne, "doubles": Doubles, "super": CallsSuper, "inside": Inside}
    builders |= {"same": lambda spec: spec.build("attn", "mha+adds"), "expected": Expected}
    registry = load_registry([Variant("attn", name, build) for name, build in builders.items()])
    found, expected = (scrambled(registry, attn=each).logits(ids()) for each in (attn, "expected"))
    torch.testing.assert_close(found, expected)


def test_a_modifier_goes_on_a_sequential():
    registry = load_registry(OTHERS)
    plain, doubled = (fresh(registry, ffn=ffn).blocks[0].ffn for ffn in ("plain", "plain+doubled"))
    x = torch.ones(1, 2, 48)
    assert torch.equal(doubled(x).value, 2 * plain(x))


def test_a_stack_keeps_the_weights_that_it_shares_with_the_baseline(registry):
    stacks = {"attn": "window+value-residual+gated", "embed": "normed", "lm_head": "softcap"}
    ours = weights_of(fresh(registry, **stacks, loss="zloss+mtp", stack="unet"))
    for name, weight in weights_of(fresh(registry)).items():
        assert torch.equal(ours[name], weight), name


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"attn": "gqa+linear"}, ["gqa and linear cannot be combined"]),
        ({"stack": "unet+looped"}, ["unet and looped cannot be combined"]),
        ({"optimizer": "muon+sgd"}, ["muon and sgd cannot be combined"]),
        ({"ffn": "moe@0-1+swiglu@1"}, ["moe and swiglu", "in layer 1"]),
        ({"attn": "discards+window"}, ["--attn window cannot be stacked on --attn discards"]),
        (
            {"init": "mup", "mup_rules": "adamw", "optimizer": "two"},
            ["--optimizer two does not follow", "--init mup"],
        ),
        ({"init": "by-part"}, ["--init by-part gives k its own learning rate"]),
        ({"attn": "linear+window"}, ["--attn linear with --attn window", "no scores"]),
        ({"attn": "linear", "pos": "alibi"}, ["--pos alibi with --attn linear", "no scores"]),
        ({"attn": "deaf+window"}, ["--attn window cannot be stacked on --attn deaf"]),
        ({"attn": "deaf+score-cap"}, ["--attn score-cap cannot be stacked on --attn deaf"]),
        ({"attn": "latent+value-residual"}, ["value-residual cannot be stacked on --attn latent"]),
        ({"attn": "latent", "init": "mup"}, ["--init mup cannot be stacked on --attn latent"]),
        (
            {"attn": "gqa@1+value-residual", "gqa_kv_heads": 1},
            ["--attn value-residual with --attn gqa"],
        ),
        ({"attn": "misspelt"}, ["--attn misspelt", "on_ouput"]),
        ({"attn": "one+window@1"}, ["window@1 cannot differ by layer", "one is one module"]),
        ({"block": "old", "ffn": "token-shift"}, ["--block old", "--ffn token-shift"]),
        ({"attn": "gqa+windw"}, ["Did you mean window?"]),
        ({"attn": "gqa+"}, ["Unknown --attn ''"]),
        ({"ffn": "moe@2"}, ["names no layer", "0 to 1"]),
        ({"ffn": "moe@odd"}, ["@1%2 is every second layer"]),
        ({"ffn": "moe@1%0"}, ["does not name layers"]),
        ({"pos": "rope@1"}, ["--pos applies to the whole model"]),
        (
            {"ffn": "moe@1", "stack": "looped"},
            ["moe@1 differs between layers 0 and 1", "--stack looped"],
        ),
        ({"block": "named", "attn": "window"}, ["window would change nothing", "--block named"]),
    ],
    ids=str,
)
def test_what_cannot_combine_is_refused_by_name_before_training(settings, phrases, tiny):
    plugins = [*OTHERS, *IDEAS, EXAMPLES / "latent.py"]
    with pytest.raises(gptlab.GptlabError) as refusal:
        gptlab.train(**tiny, **settings, plugins=plugins)
    assert [phrase for phrase in phrases if phrase not in str(refusal.value)] == []
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("given", "tidy"),
    [
        ("window+gqa", "gqa+window"),
        (" mha + gated + window ", "gated+window"),
        (["gqa", "window", "window"], "gqa+window"),
        ("linear@0+mha", "linear@0"),
        ("mha", "mha"),
    ],
)
def test_a_stack_has_one_spelling(given, tidy, registry):
    assert resolve([{"attn": given}], registry).model.attn == tidy


def test_a_stack_is_the_same_run_from_flags_toml_python_and_an_arm(cli, tiny, trained):
    attn, loss = "gqa+window@0%2+value-residual+gated", "zloss+mtp"
    flags = cli(**tiny, attn=attn, loss=loss, lm_head="softcap", json=True).ok().json
    Path("a.toml").write_text(
        f'attn = "{attn}"\nloss = ["zloss", "mtp"]\nlm-head = "softcap"', encoding="utf-8"
    )
    toml = cli(**tiny, config="a.toml", json=True).ok().json
    python = gptlab.train(**tiny, attn=attn, loss=loss, lm_head="softcap").summary
    arm = f"attn={attn},loss={loss},lm-head=softcap"
    study = cli("study", "baseline", arm, **tiny, seeds=1, out="study", json=True).ok().json
    (row,), (run,) = study["comparisons"], study["tables"][0]["arms"][1]["runs"]
    losses = {each["val_loss"] for each in (flags, toml, python, gptlab.Run(run).summary)}
    assert len(losses) == 1
    assert row["differences"]["attn"] == ["mha", attn]
    assert not [caveat for caveat in row["caveats"] if "fails" in caveat]


def test_a_window_longer_than_the_first_tiny_model_is_not_called_idle(tiny, trained):
    settings = tiny | {"context": 320, "layers": 1, "heads": 1, "steps": 1, "eval_tokens": 50}
    answer = run_study("baseline", "attn=window,window-size=300", **settings, seeds=1)
    assert not [caveat for caveat in answer["comparisons"][0]["caveats"] if "fails" in caveat]


def test_a_window_runs_in_the_fused_kernel(registry):
    model = scrambled(registry, attn="gqa+window", pos="rope", context=100).train()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.profiler.profile() as profile:
        model(ids(length=100), ids(length=100)).value.backward()
    names = {event.name for event in profile.events()}
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in names


@pytest.mark.parametrize(("attn", "numbers"), [("window", 2 * 3 * 48), ("linear", 6 * 8 * 9)])
@torch.no_grad()
def test_a_window_and_a_recurrent_state_stop_growing(attn, numbers, registry):
    model, cache = scrambled(registry, attn=attn, layers=1), Cache(16)
    for chunk in ids(rows=1).split([6, 1, 1, 8], dim=1):
        model.logits(chunk, cache)
        held = [x for past in cache._tensors.values() for x in past]
        held += [x for state in cache._states.values() for x in state.values()]
        assert sum(x.untyped_storage().nbytes() for x in held) == 4 * numbers


@pytest.mark.parametrize(
    ("layers", "chosen"),
    [("1%2", [1, 3, 5]), ("0-2%4", [0, 1, 2, 4, 5]), ("4-", [4, 5]), ("2", [2]), ("1-2", [1, 2])],
)
def test_a_variant_goes_to_the_layers_that_are_named(layers, chosen, registry):
    model = fresh(registry, layers=6, ffn=f"swiglu+moe@{layers}", norm=f"dyt@{layers}")
    assert [i for i, block in enumerate(model.blocks) if hasattr(block.ffn, "router")] == chosen
    assert [i for i, b in enumerate(model.blocks) if hasattr(b.ffn_norm, "alpha")] == chosen
    assert all(hasattr(block.ffn, "gate") for block in model.blocks)
    assert isinstance(model.norm, nn.LayerNorm)


@pytest.mark.parametrize(("slot", "name"), [("ffn", "moe"), ("attn", "window"), ("attn", "linear")])
def test_costs_count_each_layer_as_it_is(slot, name, cli, monkeypatch):
    def costs(value):
        shape = {"layers": 8, "width": 32, "context": 256, "vocab_size": 300, "device": "cpu"}
        found = cli("inspect", **shape, **{slot: value}, json=True).ok().json
        keys = "params", "active_params", "flops_per_token", "kv_bytes_per_token"
        return torch.tensor([*map(found.get, keys), found["memory_parts_mb"]["activations"]])

    none, every = costs({"ffn": "gelu", "attn": "mha"}[slot]), costs(name)
    some, expected = costs(f"{name}@1-3%4"), none + 0.75 * (every - none)
    assert not torch.equal(none, every)
    torch.testing.assert_close(some[:4], expected[:4], atol=1, rtol=0)
    assert abs(some - expected)[4] <= 0.05 * abs(every - none)[4] + 0.01
    # A model too large for this machine is described from one layer of each kind.
    monkeypatch.setattr(inspection, "host_memory_limit", lambda: 7 * int(some[0]))
    assert torch.equal(costs(f"{name}@1-3%4"), some)


def test_a_head_and_a_loss_that_work_by_rows_never_hold_all_the_logits(ideas):
    model = fresh(ideas, 4096, lm_head="softcap", loss="smoothing+zloss+mtp").train()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss, losses, _ = model(ids(rows=256), ids(rows=256))
        sum(losses.values(), loss).backward()
    held = peak = 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    assert peak < 256 * 16 * 4096 * 4


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "bf16"])
def test_chunks_give_the_whole_gradient_in_one_pass_each(half, monkeypatch):
    unregistered, seen = torch.tensor(1.5, requires_grad=True), []

    class Tempered(Modifier):
        def on_output(self, y, x, context):
            seen.append(len(y))
            return gptlab.Output(y * unregistered, {"own": x.square().mean()}, {"mean": y.mean()})

    registry = load_registry([Variant("lm-head", "tempered", Tempered)])
    model = scrambled(registry, lm_head="tempered", loss="zloss", zloss_weight=0.1).train()

    def result(rows):
        monkeypatch.setattr("gptlab.model.head.chunk_size", lambda *_: rows)
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            output = model(ids(), ids(seed=5))
        total = 0.5 * sum(output.losses.values(), output.value)
        return output, torch.autograd.grad(total, [unregistered, *model.parameters()])

    tolerance = 2e-2 if half else 1e-5
    torch.testing.assert_close(result(48), result(20), atol=tolerance, rtol=tolerance)
    assert seen == [48, 20, 20, 8]


def test_no_loss_changes_what_is_reported(tiny):
    class Flatters(Modifier):
        def on_output(self, losses, logits, targets):
            return losses - 3

    plain = gptlab.train(**tiny)
    run = gptlab.train(**tiny, loss="kind", plugins=[Variant("loss", "kind", Flatters)])
    for key in ("train/loss", "train/eval_loss", "val/loss"):
        assert run.metrics[-1][key] == pytest.approx(plain.metrics[-1][key], abs=1e-4)
    assert run.metrics[0]["train/objective"] == pytest.approx(plain.metrics[0]["train/loss"] - 3)


def test_the_trial_never_touches_the_model_that_trains(tiny):
    class Peak(Attention):
        def __init__(self, spec):
            super().__init__(spec)
            self.peak = nn.Buffer(torch.ones(()))

        def attend(self, q, k, v, context):
            self.peak = torch.maximum(self.peak, q.detach().abs().max())
            return super().attend(q / self.peak, k, v, context)

    run = gptlab.train(**tiny, attn="peak", pos="rope", plugins=[Variant("attn", "peak", Peak)])
    assert run.summary["status"] == "finished"


def test_muon_keeps_its_matrices_when_their_rates_differ():
    class ByDepth(gptlab.Init):
        def rate(self, weight):
            return 0.5 if weight.role == "residual" else 1

    findings = gptlab.check(Variant("init", "depth", ByDepth), optimizer="muon")
    assert {finding.status for finding in findings} == {"passed"}


@pytest.mark.long
def test_a_head_that_comes_untied_is_said_to(tiny, capsys):
    own = Variant("lm-head", "own", lambda spec: nn.Linear(spec.width, spec.vocab_size))
    gptlab.train(**tiny, lm_head="own", plugins=[own])
    answer = run_study("baseline", "lm-head=own", **tiny, seeds=1, plugins=[own])
    caveat = "--lm-head own unties the head from the token embedding"
    assert f"warning: {caveat}" in capsys.readouterr().err
    assert caveat in answer["comparisons"][0]["caveats"]


@pytest.mark.parametrize("settings", [{"block": "named"}, {"attn": "wraps"}], ids=str)
def test_an_inits_multiplier_reaches_an_attention_built_by_name_once(settings):
    model = fresh(load_registry([*STRANGERS, *OTHERS]), init="mup", **settings)
    assert len(modifiers_of(model.blocks[0])) == 1


def test_a_loss_can_run_a_block_of_its_own_with_the_runs_modifiers():
    class Deep(Modifier):
        def __init__(self, spec):
            super().__init__(spec)
            self.block, self.next, self.head_passes = spec.build("block"), gptlab.Embedding(spec), 1

        def on_prediction(self, prediction):
            hidden, targets = prediction.hidden, prediction.targets
            further = self.block(hidden + self.next(targets), prediction.context).value
            return {"deep/loss": prediction.cross_entropy(further[:, :-1], targets[:, 1:])}

    findings = gptlab.check(Variant("loss", "deep", Deep), attn="window+gated", pos="rope")
    assert {finding.status for finding in findings} == {"passed"}


def test_an_init_that_returns_its_values_is_refused(tiny):
    class Returns(gptlab.Init):
        def fill(self, weight):
            return torch.randn_like(weight.values)

    with pytest.raises(gptlab.GptlabError, match=r"Returns\.fill must change"):
        gptlab.train(**tiny, init="mine", plugins=[Variant("init", "mine", Returns)])


def test_a_layer_that_runs_twice_is_active_once():
    twice = Variant("ffn", "twice", lambda spec: gptlab.declare(gptlab.FeedForward(spec), usage=2))
    cost = cost_of(fresh(load_registry([twice]), ffn="twice"))
    assert cost.active_params == cost.params


def test_the_estimate_counts_the_logits_that_a_head_and_a_loss_keep(registry):
    settings = {"lm_head": "softcap", "loss": "zloss+mtp", "mtp_tokens": 2, "batch_size": 3}
    model, kept = fresh(registry, 1000, **settings).train(), {}

    def keep(tensor):
        if tensor.shape[-1:] == (1000,) and tensor.shape[0] < 49 and tensor.is_contiguous():
            kept[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(ids(), ids())
    config, gradients = resolve([SHAPE | settings], registry), 2 * 4 * 48 * 1000
    found = memory.estimate(config, Cost(*[10**6] * 4), 1000, "cuda", "bf16")["logits"] - gradients
    assert found == pytest.approx(sum(tensor.nbytes for tensor in kept.values()), rel=0.1)
