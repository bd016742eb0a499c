"""`ema` and `cautious` against references, and what any optimizer modifier is given."""

from math import exp, log

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import gptlab
from gptlab import GptlabError, Modifier, OptimizerModifier, Variant
from gptlab.api import configure
from gptlab.checks.tiny_model import CPU
from gptlab.config.resolve import resolve
from gptlab.data.batches import Batch
from gptlab.plugins import load_registry
from gptlab.training.step import Trainer
from helpers.models import SHAPE, ids, scrambled


def trainer_for(registry, steps=8, **settings):
    config = resolve([SHAPE, {"lr": 0.01, "grad_clip": 0}, settings], registry)
    return Trainer(scrambled(registry), config, CPU, steps)


def take_step(trainer, step, **options):
    batches = trainer.micro_batches(Batch.from_sequences(ids(seed=step)))
    trainer.step(step, batches, lr_scale=1 / step, **options)


def weights(trainer):
    return [weight.detach().clone() for weight in trainer.model.parameters()]


@pytest.mark.parametrize("stack", ["adamw+ema", "muon+ema", "sgd+ema+cautious"])
def test_ema_is_torchs_average_of_a_run_that_it_leaves_alone(stack, registry):
    ours = trainer_for(registry, optimizer=stack, ema_decay=0.7)
    plain = trainer_for(registry, optimizer=stack.replace("+ema", ""))
    average = AveragedModel(plain.model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for step in range(1, 7):
        take_step(ours, step), take_step(plain, step)
        average.update_parameters(plain.model)
        with ours.modes.evaluating():
            torch.testing.assert_close(weights(ours), [*average.parameters()], atol=1e-6, rtol=0)
        torch.testing.assert_close(weights(ours), weights(plain), atol=0, rtol=0)


def test_a_run_is_scored_and_saved_with_its_average(tiny, unchecked):
    averaged, plain = (gptlab.train(**tiny, optimizer=each) for each in ("ema", "adamw"))
    assert [row["train/loss"] for row in averaged.metrics] == [
        row["train/loss"] for row in plain.metrics
    ]
    assert averaged.summary["val_loss"] > plain.summary["val_loss"] + 1e-3  # it lags
    assert averaged.load().evaluate()["loss"] == pytest.approx(averaged.summary["val_loss"])


@pytest.mark.parametrize(
    "split", [{}, {"batch_size": 1, "grad_accum": 3, "activation_checkpointing": True}], ids=str
)
def test_cautious_adamw_is_the_papers_algorithm(split, registry):
    trainer = trainer_for(registry, optimizer="adamw+cautious", betas=(0.9, 0.99), **split)
    parameters, gradients = [*trainer.model.parameters()], []
    moments = [[torch.zeros_like(each).double() for _ in "mv"] for each in parameters]
    masked = []
    for step in range(1, 6):
        before, lr = weights(trainer), 0.01 / step
        keep = lambda _: gradients.append([each.grad.double() for each in parameters])  # noqa: E731
        take_step(trainer, step, before_clipping=keep)
        for old, new, g, (m, v) in zip(before, parameters, gradients[-1], moments, strict=True):
            m.lerp_(g, 0.1), v.lerp_(g * g, 0.01)
            update = m / (1 - 0.9**step) / ((v / (1 - 0.99**step)).sqrt() + 1e-8)
            mask = (update * g > 0).double()
            expected = old * (1 - lr * 0.1 * (old.ndim > 1)) - lr * update * mask / mask.mean()
            masked.append(1 - mask.mean())
            # A key's bias has no gradient but rounding, so its steps can round to nothing.
            tolerance = 1e-3 if old.shape == (3 * 48,) else 1e-5
            torch.testing.assert_close(new.double(), expected, atol=tolerance, rtol=0)
    assert max(masked) > 0.2


@pytest.mark.parametrize("steps", [300, 30_000])
def test_the_ademamix_example_follows_the_papers_schedules_over_any_run(steps, ideas):
    trainer = trainer_for(ideas, steps, optimizer="ademamix", betas=(0.9, 0.99))
    weight, gradients = trainer.model.blocks[0].attn.qkv.weight, []
    first, last = log(0.9), log(0.5) / (log(0.5, 0.9) + 0.03 * steps)  # logarithms of beta 3
    m, slow, v = (torch.zeros_like(weight).double() for _ in range(3))
    for step in range(1, 9):
        old, done = weight.detach().double(), step / steps
        take_step(trainer, step, before_clipping=lambda _: gradients.append(weight.grad.double()))
        g, beta3 = gradients[-1], exp(first * last / ((1 - done) * last + done * first))
        m.lerp_(g, 0.1), slow.lerp_(g, 1 - beta3), v.lerp_(g * g, 0.01)
        update = (m / (1 - 0.9**step) + 5 * done * slow) / ((v / (1 - 0.99**step)).sqrt() + 1e-8)
        expected = old - 0.01 / step * (update + 0.1 * old)
        torch.testing.assert_close(weight.double(), expected, atol=2e-7, rtol=0)


def test_every_hook_sees_the_step_and_a_returned_state_is_not_overwritten():
    seen = []

    class Spy(OptimizerModifier):
        def on_gradient(self, gradient, update):
            return update.state.setdefault("ones", torch.ones_like(gradient))

        def on_change(self, change, update):
            seen.append(
                (update.step, self.spec.steps, update.lr, bool((update.gradient == 1).all()))
            )
            return torch.zeros_like(change)

    registry = load_registry([Variant("optimizer", "spy", Spy)])
    trainer = trainer_for(registry, optimizer="muon+spy", weight_decay=0)
    before = weights(trainer)
    take_step(trainer, 1), take_step(trainer, 2)
    assert set(seen) == {(1, 8, 0.01, True), (2, 8, 0.005, True)}
    torch.testing.assert_close(weights(trainer), before, atol=0, rtol=0)


def test_a_step_that_overflows_in_fp16_reaches_no_modifier(registry):
    trainer = trainer_for(registry, optimizer="adamw+cautious+ema")
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=float("inf"))
    before = weights(trainer)
    take_step(trainer, 1)
    torch.testing.assert_close(weights(trainer), before, atol=0, rtol=0)
    assert not trainer.optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("typed", "stack"),
    [("muon+ema", "muon+ema"), ("ema", "muon+ema"), ("cautious+adamw", "adamw+cautious")],
)
def test_the_base_keeps_its_options_and_the_protocols_settings(typed, stack):
    given = [{"protocol": "proxy"}, {"optimizer": typed}]
    settings = configure("baseline", [], given, load_registry()).settings
    assert settings["optimizer"] == stack
    assert settings.get("muon_momentum") == (0.85 if "muon" in stack else None)


def test_mup_takes_the_rules_of_the_base(tiny, unchecked):
    given = tiny | {"init": "mup", "mup_base_width": 8}
    averaged, plain = (gptlab.train(**given, optimizer=each) for each in ("muon+ema", "muon"))
    assert averaged.metrics[-1]["train/loss"] == plain.metrics[-1]["train/loss"]


def test_a_modifier_of_the_wrong_kind_or_with_a_wrong_hook_is_refused(tiny):
    class Misspelt(OptimizerModifier):
        def on_gradients(self, gradient, update):
            return gradient

    with pytest.raises(GptlabError, match="Did you mean on_gradient"):
        gptlab.train(**tiny, optimizer="odd", plugins=[Variant("optimizer", "odd", Misspelt)])
    for slot, kind in (("optimizer", Modifier), ("ffn", Misspelt), ("sampler", Modifier)):
        with pytest.raises(GptlabError, match=f"cannot be stacked on --{slot}"):
            Variant(slot, "odd", kind)


def test_check_finds_state_that_a_modifier_keeps_on_itself_and_uses_seldom():
    class Lookahead(OptimizerModifier):
        def on_update(self, update):
            slow = vars(self).setdefault(id(update.weight), update.weight.clone())
            if update.step % 5 == 0:
                update.weight.copy_(slow.lerp_(update.weight, 0.5))

    findings = gptlab.check(Variant("optimizer", "lookahead", Lookahead))
    assert [finding.check for finding in findings if finding.status == "failed"] == ["reload"]
