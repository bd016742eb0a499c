"""μP: its rules, what they keep constant across widths, and runs stored under its first rules."""

import json
import math
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import gptlab
from gptlab import Extras, Variant
from gptlab.checks.tiny_model import CPU
from gptlab.config.resolve import resolve
from gptlab.data.batches import Batch
from gptlab.model.build import build_model
from gptlab.storage import weights_of
from gptlab.training.optim import adamw, build_optimizer
from gptlab.training.step import Trainer
from gptlab_experiments import run_study
from helpers import outcome_of
from helpers.models import SHAPE, VOCABULARY, fresh, ids, scrambled


@pytest.mark.parametrize(
    "settings",
    [{"heads": 2}, {"heads": 4, "protocol": "quick", "ffn": "canon-c", "precision": "fp32"}],
    ids=["adamw", "quick"],
)
def test_at_its_base_width_it_is_the_baseline(settings, tiny, unchecked):
    given = tiny | settings | {"width": 24}
    ours = gptlab.train(**given, init="mup", mup_base_width=24)
    assert outcome_of(ours.folder) == outcome_of(gptlab.train(**given).folder)


@pytest.mark.parametrize(("base_heads", "base_head_size"), [(None, 2), (3, 4)])
def test_it_is_gpt2_with_its_scales_folded_into_the_weights(base_heads, base_head_size, registry):
    settings = {"init": "mup", "mup_base_width": 12, "mup_base_heads": base_heads}
    settings |= {"tie_embeddings": False}
    plain, ours = fresh(registry, tie_embeddings=False), fresh(registry, **settings)
    for name, weight in weights_of(ours).items():
        is_hidden = name.startswith("blocks") and weight.ndim == 2
        torch.testing.assert_close(weight, weights_of(plain)[name] / (2 if is_hidden else 1))
    ours = scrambled(registry, **settings)
    plain.load_state_dict(ours.state_dict())
    plain.head.weight.detach().div_(4)
    for tensor in (t for block in plain.blocks for t in block.attn.qkv.parameters()):
        tensor.detach()[:48] *= (math.sqrt(base_head_size) / 8) / (1 / math.sqrt(8))
    torch.testing.assert_close(ours.logits(ids()), plain.logits(ids()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("optimizer", "hidden_lr"), [("adamw", 0.005), ("muon", 0.01)])
def test_only_hidden_matrices_get_a_lower_learning_rate(optimizer, hidden_lr, registry):
    settings = {"init": "mup", "mup_base_width": 12, "optimizer": optimizer, "lr": 0.02}
    settings |= {"ffn": "canon-c"}
    model = fresh(registry, **settings)
    groups = build_optimizer(model, resolve([SHAPE | settings], registry)).param_groups
    found = [(p, group["lr"], group["weight_decay"]) for group in groups for p in group["params"]]
    assert len(found) == len([*model.parameters()])
    for parameter, rate, decay in found:
        is_hidden = parameter.ndim == 2 and parameter in set(model.blocks.parameters())
        assert rate == pytest.approx(hidden_lr if is_hidden else 0.02)
        assert rate * decay == pytest.approx(0.002 if parameter.ndim >= 2 else 0)


def trainer_at(width, registry, **settings):
    config = resolve([SHAPE | {"width": width, "heads": 2, "batch_size": 3} | settings], registry)
    return Trainer(build_model(config, VOCABULARY), config, CPU)


def take_step(trainer, step):
    trainer.step(step, trainer.micro_batches(Batch.from_sequences(ids(length=17))), lr_scale=1)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_updates_spectral_norm_holds_across_widths(optimizer, registry):
    def norms(width):
        settings = {"init": "mup", "optimizer": optimizer, "lr": 0.002, "weight_decay": 0}
        trainer = trainer_at(width, registry, **settings, layers=1)
        block = trainer.model.blocks[0]
        weights = block.attn.out.weight, block.ffn.up.weight, block.ffn.down.weight
        before = [weight.detach().clone() for weight in weights]
        take_step(trainer, 1)
        changes = [now.detach() - was for now, was in zip(weights, before, strict=True)]
        return torch.stack([torch.linalg.matrix_norm(change, 2) for change in changes])

    assert (norms(256) / norms(64)).tolist() == pytest.approx([1, 1, 1], rel=0.25)


@pytest.mark.long
@pytest.mark.parametrize(("optimizer", "gpt2_growth"), [("adamw", 3), ("muon", 2)])
def test_it_passes_a_coordinate_check_that_gpt2_fails(optimizer, gpt2_growth, registry):
    """What two steps change in each layer's output, and in the logits, must not grow with width."""

    def changes(init, width):
        trainer, outputs = trainer_at(width, registry, init=init, optimizer=optimizer, lr=0.002), []
        for step in (1, 2, 3):
            with ExitStack() as stack, torch.no_grad():
                for part in (*trainer.model.blocks, trainer.model.head):
                    hook = part.register_forward_hook(
                        lambda *c: outputs.append(Extras().take(c[2]))
                    )
                    stack.enter_context(hook)
                trainer.model.logits(ids(length=17)[:, :-1])
            take_step(trainer, step)
        return torch.stack([(b - a).std() for a, b in zip(outputs[:3], outputs[-3:], strict=True)])

    growth = {init: changes(init, 512) / changes(init, 64) for init in ("mup", "gpt2")}
    assert growth["mup"].max() < 1.3, growth
    assert growth["mup"][:2].min() > 1 / 1.3, growth  # the logits' random part fades, as it should
    assert growth["gpt2"].min() > gpt2_growth, growth


def test_an_optimizer_without_rules_is_refused_until_they_are_named(tiny, cli, unchecked):
    cli(**tiny, init="mup", optimizer="sgd").refused("--init mup", "--optimizer sgd")
    own = tiny | {
        "init": "mup",
        "optimizer": "own",
        "plugins": [Variant("optimizer", "own", adamw)],
    }
    with pytest.raises(gptlab.GptlabError, match=r"--optimizer own.*--mup-rules adamw"):
        gptlab.train(**own)
    named = gptlab.train(**own, mup_rules="adamw")
    assert outcome_of(named.folder) == outcome_of(gptlab.train(**tiny, init="mup").folder)


def test_fine_tuning_takes_the_rules_of_its_own_optimizer(tiny, unchecked):
    gptlab.train(**tiny, init="mup", optimizer="muon", out="run")
    tuned = gptlab.train(init_from="run", data=tiny["data"], steps=1)
    assert tuned.load().module.init.rules == "adamw"


@pytest.mark.long
def test_a_stored_run_computes_as_it_was_trained(second_release, cli):
    """586c66b trained it with mup, canon-a and muon. Never make these files again."""
    expected = json.loads(Path("mup/expected.json").read_bytes())
    model = gptlab.load("mup/interrupted")
    assert model.evaluate()["loss"] == pytest.approx(expected["checkpoint_loss"], abs=1e-6)
    assert model.sample("the", temperature=0, max_tokens=12) == expected["sample"]
    longer = gptlab.train(init_from="mup/interrupted", steps=5)
    assert longer.summary["val_loss"] == pytest.approx(expected["val_loss_5_steps_on"], abs=1e-5)
    for _ in range(2):  # from its checkpoint, and then from its initial weights
        resumed = cli("resume", "mup/interrupted", json=True).ok()
        assert "results may differ" not in resumed.err
        assert resumed.json["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-5)
        Path("mup/interrupted/summary.json").unlink()


@pytest.mark.long
def test_a_stored_study_reports_but_lends_no_run_to_a_corrected_arm(second_release, cli, trained):
    stored = json.loads(Path("mup/study/study.json").read_bytes())["comparisons"]
    assert f"{stored[0]['delta']:+.4f}" in cli("report", "mup/study", format="md").ok().out
    rescored = cli("eval", "mup/study", json=True).ok().json["comparisons"]
    assert [c["delta"] for c in rescored] == pytest.approx([c["delta"] for c in stored], abs=1e-6)
    run_study(out="mup/study")
    assert sorted(trained) == ["ffn=canon-c, seed 0", "init=mup, seed 0"]
