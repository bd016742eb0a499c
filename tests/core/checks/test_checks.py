"""Every variant that we ship passes, and for each check a broken plugin makes it fire."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gptlab
from gptlab import Attention, FeedForward, Variant
from gptlab.checks.suite import CHECKS
from gptlab.plugins import load_registry
from gptlab_experiments import run_study
from helpers import EXAMPLES, IDEAS


@pytest.mark.parametrize("name", [f"{v.slot}={v.name}" for v in load_registry()])
@pytest.mark.long
def test_the_registry_passes(name):
    problems = [(f.check, f.status) for f in gptlab.check(name) if f.status != "passed"]
    is_slow = name in ("block=no-residual", "norm=dyt", "optimizer=sgd")
    assert problems == ([("overfit", "warning")] if is_slow else [])


@pytest.mark.parametrize("file", IDEAS, ids=lambda file: file.stem)
@pytest.mark.long
def test_the_manuals_ideas_pass(file, tiny):
    options = {}
    if file.stem == "distill":
        options = {"distill_teacher": gptlab.train(**tiny | {"context": 32}).folder}
        options["vocab_size"] = 257
    findings = gptlab.check(plugins=[file], **options)
    problems = [(f.check, f.only_in_training) for f in findings if f.status != "passed"]
    assert findings
    assert problems == ([("future", True)] if file.stem == "mixture_of_depths" else [])


class Unmasked(Attention):
    def attend(self, q, k, v, context):
        return F.scaled_dot_product_attention(q, k, v)


class PeeksInTraining(FeedForward):
    def forward(self, x):
        return super().forward(x + x.detach().mean(1, keepdim=True) if self.training else x)


class PeeksFaintly(FeedForward):
    def forward(self, x):
        return super().forward(x + 1e-5 * x.roll(-1, 1))


class BatchNorm(nn.BatchNorm1d):
    def __init__(self, spec):
        super().__init__(spec.width)

    def forward(self, x):
        return super().forward(x.mT).mT


class BatchNormAlways(BatchNorm):
    def forward(self, x):
        return F.batch_norm(x.mT, None, None, self.weight, self.bias, training=True).mT


class UpperLeftMask(Attention):
    def attend(self, q, k, v, context):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[-2] > 1)


class Unused(FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.forgotten = nn.Parameter(torch.ones(3))


class AlwaysDrops(Attention):
    def attend(self, q, k, v, context):
        return F.scaled_dot_product_attention(q, k, v, None, self.spec.dropout, is_causal=True)


class Loud(nn.LayerNorm):
    def __init__(self, spec):
        super().__init__(spec.width)

    def forward(self, x):
        return 30 * super().forward(x)


class LosesItsEpsilon(FeedForward):
    def activate(self, hidden):
        return (1.001 - (9 * hidden).sigmoid()).log()


class Unsaved(FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.scale = 1.0

    def forward(self, x):
        self.scale += 0.1 * self.training
        return self.scale * super().forward(x)


class ForgetsMomentum(torch.optim.SGD):
    def __init__(self, spec):
        super().__init__([*spec.matrices, *spec.tables, *spec.vectors], lr=spec.lr)
        self.updates = 0

    def step(self):
        self.updates += 1
        self.param_groups[0]["lr"] *= self.updates
        super().step()


class Twice(FeedForward):
    def forward(self, x):
        return super().forward(super().forward(x))


class Mute(nn.Module):
    def __init__(self, spec):
        super().__init__()

    def forward(self, x):
        return 1e-6 * x


class Misspelt(FeedForward):
    def activation(self, hidden):
        return hidden.relu()


class Unbiased(Attention):
    def attend(self, q, k, v, context):
        seen = torch.arange(k.shape[-2]) <= context.positions[:, None]
        return F.scaled_dot_product_attention(q, k, v, seen)


class DropsTheRotation(Attention):
    def forward(self, x, context):
        q, k, v = self.project(x)
        context.position.transform(q, k, context.positions)
        return self.merge(self.attend(q, *context.remember(self, k, v), context).value)


class DropsTheKeysRotation(Attention):
    def forward(self, x, context):
        q, k, v = self.project(x)
        q, _ = context.position.transform(q, k, context.positions)
        return self.merge(self.attend(q, *context.remember(self, k, v), context).value)


class Unplaced(gptlab.Embedding):
    def forward(self, ids, context):
        return super().forward(ids)


class ReadsTheNextRow(gptlab.Head):
    def forward(self, x):
        return super().forward(x + x.roll(-1, 0))


class TellsTheHead(gptlab.Modifier):
    def __init__(self, spec):
        super().__init__(spec)
        self.table = [spec.shared("token table", None)]

    def on_output(self, losses, logits, targets):
        self.table[0].data[targets[0]] += 1
        return losses


class ShiftsTheWrongWay(gptlab.Modifier):
    def on_prediction(self, prediction):
        loss = prediction.cross_entropy(prediction.hidden[:, 1:], prediction.targets[:, :-1])
        return {"wrong/loss": loss}


class SeesItInTheLogits(gptlab.Modifier):
    def on_prediction(self, prediction):
        logits = prediction.logits(prediction.hidden[:, 1:].flatten(0, 1))
        return {"wrong/loss": F.cross_entropy(logits, prediction.targets[:, :-1].flatten())}


class HardestHalf(gptlab.Modifier):
    def on_output(self, losses, logits, targets):
        return 2 * losses * (losses > losses.median())


class Forgets(FeedForward):
    def forward(self, x, context):
        return super().forward(x.cumsum(1))


class RootOfZero(FeedForward):
    def activate(self, hidden):
        return (hidden * (hidden > 0)).sqrt()


class ForgetsToReturn(gptlab.Modifier):
    def on_heads(self, y, x, context):
        y * 2


class AddsItsMask(gptlab.Modifier):
    def on_mask(self, queries, keys):
        return -1e9 * (queries[:, None] - keys > 4)


class LearnsInEvaluation(FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("mean", torch.zeros(spec.width))

    def forward(self, x):
        y = super().forward(x - self.mean)
        self.mean.lerp_(x.detach().mean((0, 1)), 1e-4)
        return y


class KeepsADict(FeedForward):
    def forward(self, x, context):
        seen, key = vars(self).setdefault("seen", set()), str(context.ids.tolist())
        scale = 2 if key in seen else 1
        seen.add(key)
        return scale * super().forward(x)


class ReplaysEvaluation(FeedForward):
    last = 0

    def forward(self, x):
        if not self.training:
            self.last = x.mean(0)
        return super().forward(x + self.last if self.training else x)


class ShiftsTheIds(gptlab.Embedding):
    def forward(self, ids, context):
        ids[:, :-1] = ids[:, 1:].clone()
        return super().forward(ids, context)


class CountsItsCalls(FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x)


class DrawsFromPython(FeedForward):
    def activate(self, hidden):
        return (hidden * (random.random() if self.training else 1)).relu()


BROKEN = [
    ("state", "ffn", LearnsInEvaluation, "only if self.training"),
    ("state", "ffn", KeepsADict, "only if self.training"),
    ("state", "ffn", ReplaysEvaluation, "only if self.training"),
    ("future", "embed", ShiftsTheIds, "later tokens"),
    ("checkpointing", "ffn", CountsItsCalls, "twice"),
    ("checkpointing", "ffn", DrawsFromPython, "twice"),
    ("gradients", "ffn", RootOfZero, "not finite"),
    ("overfit", "ffn", RootOfZero, "not finite"),
    ("combination", "attn", ForgetsToReturn, "on_heads of --attn broken returns nothing"),
    ("combination", "attn", AddsItsMask, "booleans"),
    ("future", "lm-head", ReadsTheNextRow, "later tokens"),
    ("target", "loss", TellsTheHead, "depend on the targets"),
    ("target", "loss", ShiftsTheWrongWay, "the token that it"),
    ("target", "loss", SeesItInTheLogits, "the token that it"),
    ("loss-rows", "loss", HardestHalf, "on_prediction"),
    ("combination", "embed", Unplaced, "--embed broken ignores --pos learned"),
    ("positions", "attn", Unbiased, "context.position.bias"),
    ("positions", "attn", DropsTheRotation, "context.position.transform"),
    ("positions", "attn", DropsTheKeysRotation, "context.position.transform"),
    ("cache", "ffn", Forgets, "context.state"),
    ("future", "attn", Unmasked, "causal mask"),
    ("future", "ffn", PeeksInTraining, "In training mode"),
    ("future", "ffn", PeeksFaintly, "In evaluation mode"),
    ("other-rows", "norm", BatchNorm, "In training mode"),
    ("other-rows", "norm", BatchNormAlways, "In evaluation mode"),
    ("cache", "attn", UpperLeftMask, "is_causal"),
    ("gradients", "ffn", Unused, "blocks.0.ffn.forgotten"),
    ("randomness", "attn", AlwaysDrops, "self.training"),
    ("initial-loss", "norm", Loud, "ln(vocabulary)"),
    ("bf16", "ffn", LosesItsEpsilon, "fp32"),
    ("reload", "ffn", Unsaved, "buffers"),
    ("reload", "optimizer", ForgetsMomentum, "optimizer.state"),
    ("flops", "ffn", Twice, "usage"),
    ("overfit", "norm", Mute, "one batch"),
    ("effect", "ffn", Misspelt, "wrong name"),
]


WARNINGS = "positions", "initial-loss", "overfit"


@pytest.mark.parametrize(("check", "slot", "build", "advice"), BROKEN)
def test_a_broken_plugin_fires_its_check(check, slot, build, advice):
    (finding,) = (f for f in gptlab.check(Variant(slot, "broken", build)) if f.check == check)
    assert finding.only_in_training == (advice == "In training mode")
    assert finding.status == (
        "warning" if check in WARNINGS or finding.only_in_training else "failed"
    )
    assert advice in finding.message


def test_every_check_has_a_broken_plugin():
    assert {check for check, *_ in BROKEN} == set(CHECKS)


@pytest.mark.parametrize(
    ("build", "ignored", "heeded"),
    [(Unbiased, "alibi", "rope"), (DropsTheRotation, "rope", "alibi")],
)
@pytest.mark.long
def test_an_attention_that_ignores_the_positions_fails_and_gets_no_study(
    build, ignored, heeded, tiny, capsys
):
    mine = Variant("attn", "mine", build)
    for pos, status in ((ignored, "failed"), (heeded, "passed")):
        assert {f.check: f.status for f in gptlab.check(mine, pos=pos)}["combination"] == status
    message = f"--attn mine ignores --pos {ignored}"
    for arm in ("attn=mine", "attn=mine@1,init=zero-out"):
        with pytest.raises(gptlab.GptlabError, match=message):
            run_study("baseline", arm, **tiny, pos=ignored, plugins=[mine])
    assert not Path("runs").exists()
    gptlab.train(**tiny, attn="mine", pos=ignored, init="zero-out", plugins=[mine])
    assert f"warning: {message}" in capsys.readouterr().err


def test_a_study_refuses_a_loss_that_sees_its_target_and_a_stack_that_cannot_run(tiny):
    plugins = [Variant("loss", "wrong", ShiftsTheWrongWay)]
    with pytest.raises(gptlab.GptlabError, match="wrong fails the leak check 'target'"):
        run_study("baseline", "loss=zloss+wrong", **tiny, plugins=plugins)
    with pytest.raises(gptlab.GptlabError, match="--attn linear with --attn window"):
        run_study("baseline", "attn=linear+window", **tiny)


@pytest.mark.parametrize("words", [["linear+window"], ["--attn=linear+window"]])
def test_the_command_checks_a_stack_as_one_model(words, cli):
    outcome = cli("check", *words, json=True)
    failed = {
        f["variant"]
        for f in outcome.json["findings"]
        if f["check"] == "combination" and f["status"] == "failed"
    }
    assert (outcome.code, failed) == (1, {"linear", "window"})


def test_a_layer_that_is_dropped_by_chance_is_not_dead():
    class Dropped(FeedForward):
        def forward(self, x):
            return 0 * x if self.training and torch.rand(()) < 0.6 else super().forward(x)

    findings = gptlab.check(Variant("ffn", "dropped", Dropped), layers=4)
    assert {f.check: f.status for f in findings}["gradients"] == "passed"


def test_a_check_is_as_deep_as_the_layers_that_it_names():
    plugins = [Variant("attn", "unmasked", Unmasked)]
    finding = gptlab.check("unmasked@4", plugins=plugins)[0]
    assert (finding.check, finding.status, finding.raised) == ("future", "failed", False)
    with pytest.raises(gptlab.GptlabError, match="names no layer"):
        gptlab.check("unmasked@4", plugins=plugins, layers=2)


def test_rounding_in_large_logits_is_no_leak():
    findings = gptlab.check("mup", ffn="moe", mup_base_width=2**14)
    statuses = {f.check: f.status for f in findings}
    assert {statuses[name] for name in ("future", "other-rows", "target", "cache")} == {"passed"}


def test_a_loss_on_all_the_logits_of_the_next_tokens_is_no_leak():
    class Whole(gptlab.Modifier):
        def on_prediction(self, prediction):
            logits = prediction.logits(prediction.hidden)
            own = F.cross_entropy(logits.mT, prediction.targets)
            return {"whole/loss": own + logits.softmax(-1).mean((0, 1)).square().sum()}

    assert {f.check: f.status for f in gptlab.check(Variant("loss", "w", Whole))}[
        "target"
    ] == "passed"


def test_a_causal_convolution_by_fft_is_no_leak():
    class Fft(FeedForward):
        def forward(self, x):
            length = 2 * x.shape[1]
            kernel = torch.fft.rfft(0.7 ** torch.arange(x.shape[1]), length)[:, None]
            mixed = torch.fft.irfft(torch.fft.rfft(x.float(), length, 1) * kernel, length, 1)
            return super().forward(mixed[:, : x.shape[1]])

    statuses = {f.check: f.status for f in gptlab.check(Variant("ffn", "fft", Fft))}
    assert (statuses["future"], statuses["cache"]) == ("passed", "failed")


def test_the_command_checks_outside_plugins_and_points_at_a_crash(cli):
    assert cli("check", plugin=EXAMPLES / "gated.py").ok().out == "gated: 17 of 17 checks passed\n"
    Path("bad.py").write_text(
        (EXAMPLES / "gated.py").read_text("utf-8").replace("gate * y", "gate @ y[0]"),
        encoding="utf-8",
    )
    outcome = cli("check", plugin="bad.py")
    assert outcome.code == 1
    assert "bad.py:" in outcome.out
    cli("check", "rmsnrom").refused("Did you mean rmsnorm?")


def test_a_longer_context_finds_a_leak_that_needs_it():
    class PeeksLate(FeedForward):
        def forward(self, x):
            return super().forward(torch.cat([x[:, :40], x[:, 40:].flip(1)], 1))

    findings = gptlab.check(Variant("ffn", "late", PeeksLate), context=48, layers=1)
    assert (findings[0].check, findings[0].status) == ("future", "failed")
