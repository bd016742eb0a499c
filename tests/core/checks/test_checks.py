"""Every variant that we ship passes, and for each check a broken plugin makes it fire."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gptlab
from gptlab import Attention, FeedForward, Variant
from gptlab.checks.probes import CHECKS
from gptlab.plugins import load_registry
from helpers import EXAMPLES


@pytest.mark.parametrize("name", [f"{v.slot}={v.name}" for v in load_registry()])
def test_the_registry_passes(name):
    problems = [(f.check, f.status) for f in gptlab.check(name) if f.status != "passed"]
    assert problems == ([("overfit", "warning")] if name == "block=no-residual" else [])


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


BROKEN = [
    ("future", "attn", Unmasked, "causal mask"),
    ("future", "ffn", PeeksInTraining, "In training mode"),
    ("future", "ffn", PeeksFaintly, "In evaluation mode"),
    ("other-rows", "norm", BatchNorm, "In training mode"),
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


@pytest.mark.parametrize(("check", "slot", "build", "advice"), BROKEN)
def test_a_broken_plugin_fires_its_check(check, slot, build, advice):
    (finding,) = (f for f in gptlab.check(Variant(slot, "broken", build)) if f.check == check)
    assert finding.status == ("warning" if check in ("initial-loss", "overfit") else "failed")
    assert advice in finding.message


def test_every_check_has_a_broken_plugin():
    assert {check for check, *_ in BROKEN} == set(CHECKS)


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
    assert cli("check", plugin=EXAMPLES / "gated.py").ok().out == "gated: 11 of 11 checks passed\n"
    Path("bad.py").write_text(
        (EXAMPLES / "gated.py").read_text().replace("gate * y", "gate @ y[0]")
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
