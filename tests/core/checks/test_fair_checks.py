"""A check passes only what it could see, and a caveat names only the variant at fault."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gptlab
from gptlab import Block, FeedForward, Modifier, Stack, Variant, declare
from gptlab.checks import FAULTS, check_config
from gptlab.checks.runner import _tiny_model_for, run_checks
from gptlab.plugins import load_registry, resolve_all
from gptlab_experiments import run_study


def findings(slot, build, *checks, **settings):
    variant = Variant(slot, "mine", build)
    return run_checks(_tiny_model_for(load_registry([variant]), settings, variant), checks)


OWN = torch.Generator().manual_seed(0)


class NoisyPeek(FeedForward):
    def forward(self, x):
        if self.training:
            x = x + x.detach().roll(-1, 1) + torch.rand((), generator=OWN) * x
        return super().forward(x)


class NotANumber(FeedForward):
    def forward(self, x):
        return super().forward(x.roll(-1, 1)) * torch.nan


class Crashes(FeedForward):
    def forward(self, x):
        return x @ torch.ones(3)


def test_noise_that_could_hide_a_leak_passes_no_check_that_it_blinds(tiny):
    for finding in findings("ffn", NoisyPeek, "future", "state", "checkpointing", "effect"):
        assert (finding.status, "cannot tell" in finding.message) == ("warning", True)


@pytest.mark.long
def test_a_study_says_that_it_could_not_check(tiny):
    plugins = [Variant("ffn", "noisy", NoisyPeek)]
    (row,) = run_study("baseline", "ffn=noisy", **tiny, seeds=1, plugins=plugins)["comparisons"]
    assert "noisy could not be checked for leaks (run-exp check)" in row["caveats"]


def test_a_single_run_says_so_too(tiny, cli):
    gptlab.train(**tiny, out="runs/plain")
    gptlab.train(
        **tiny, ffn="noisy", plugins=[Variant("ffn", "noisy", NoisyPeek)], out="runs/noisy"
    )
    (row,) = cli("compare", "runs", json=True).json["comparisons"]
    assert "noisy could not be checked for leaks (run-exp check)" in row["caveats"]


@pytest.mark.parametrize("build", [NotANumber, Crashes])
def test_a_model_with_no_outputs_passes_nothing(build):
    checks = "future", "other-rows", "target", "state", "cache", "randomness", "effect"
    assert [f.check for f in findings("ffn", build, *checks) if f.status == "passed"] == []


def test_a_crash_does_not_pass_as_a_working_combination():
    assert findings("ffn", Crashes, "combination")[0].status == "warning"


def test_a_context_that_is_too_short_passes_nothing():
    found = findings("ffn", FeedForward, "future", "cache", context=1)
    assert [finding.status for finding in found] == ["warning", "warning"]


def test_a_table_that_is_built_on_first_use_is_no_state():
    class Lazy(FeedForward):
        table = None

        def forward(self, x):
            if self.table is None or len(self.table) < x.shape[1]:
                self.table = torch.arange(x.shape[1])[:, None].cos()
            self.last_mean = x.mean()
            return super().forward(x + self.table[: x.shape[1]])

    assert findings("ffn", Lazy, "state")[0].status == "passed"


def experts(count, choose):
    class Experts(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.router = nn.Linear(spec.width, count)
            layers = (nn.Linear(spec.width, spec.width) for _ in range(count))
            self.experts = nn.ModuleList(declare(each, usage=1 / count) for each in layers)

        def forward(self, x, context):
            scores = self.router(x).sigmoid()
            chosen = choose(scores, context.ids)
            gates = scores * nn.functional.one_hot(chosen, count)
            return sum(gates[..., i, None] * expert(x) for i, expert in enumerate(self.experts))

    return Experts


def test_an_idle_expert_is_no_missing_gradient():
    by_score = experts(24, lambda scores, ids: scores.argmax(-1))
    assert findings("ffn", by_score, "gradients", context=4)[0].status == "passed"
    (never_chosen,) = findings("ffn", experts(3, lambda scores, ids: ids % 2), "gradients")
    assert never_chosen.status == "warning"
    assert "No token was sent to blocks.0.ffn.experts.2" in never_chosen.message


class Streams(Stack):
    def forward(self, x, context, layers):
        return super().forward(torch.stack([x, x], 2), context, layers).mean(2)


class Mixes(Block):
    def join(self, x, norm, branch):
        return torch.eye(2) @ x + branch(norm(x.mean(2)))[:, :, None]


class Twice(FeedForward):
    def forward(self, x):
        return super().forward(super().forward(x))


class AlsoMultiplies(Modifier):
    def on_output(self, y, x, context):
        return y @ torch.eye(y.shape[-1]).flip(0)


@pytest.mark.parametrize(
    ("settings", "culprits"),
    [
        ({"stack": "streams", "block": "mixes"}, {"streams", "mixes"}),
        ({"ffn": "twice", "attn": "gqa+multiplies"}, {"twice", "multiplies"}),
        ({"ffn": "moe+canon-c+twice@1"}, {"twice"}),
    ],
)
@pytest.mark.long
def test_only_the_variants_at_fault_are_blamed(settings, culprits, tiny):
    builds = {"streams": Streams, "mixes": Mixes, "twice": Twice, "multiplies": AlsoMultiplies}
    slots = "stack", "block", "ffn", "attn"
    registry = load_registry(
        [Variant(s, *each) for s, each in zip(slots, builds.items(), strict=True)]
    )
    neighbours = {"optimizer": "muon", "schedule": "wsd", "pos": "rope"}
    found = check_config(resolve_all([tiny | neighbours | settings], registry), FAULTS)
    assert {(f.variant, f.check) for f in found} == {(name, "flops") for name in culprits}


BIASED = """
import torch, gptlab
class Biased(gptlab.Modifier):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("bias", torch.arange(257.0).cos())
    def on_output(self, y, x, context):
        return y + 0.1 * self.bias
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("lm-head", "biased", Biased)]
"""


@pytest.mark.long
def test_a_variant_that_needs_the_runs_vocabulary_is_checked_with_it(tiny, cli, trained):
    Path("biased.py").write_text(BIASED, encoding="utf-8")
    assert "See --vocab-size" in cli("check", "biased.py").out
    assert "17 of 17" in cli("check", "biased.py", vocab_size=257).ok().out
    run = gptlab.train(**tiny, lm_head="biased", plugins=["biased.py"])
    assert run.record.leaks == []
    outcome = cli(
        "study", "baseline", "lm_head=biased", "--plugin=biased.py", "--json", **tiny, seeds=1
    )
    assert not [c for c in outcome.ok().json["comparisons"][0]["caveats"] if "check" in c]
