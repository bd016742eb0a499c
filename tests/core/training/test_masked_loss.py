"""A batch's loss mask, against torch's own cross-entropy over the targets that count."""

import pytest
import torch
import torch.nn.functional as F

import gptlab
from gptlab.checks.tiny_model import CPU
from gptlab.config.resolve import resolve
from gptlab.data.batches import Batch
from gptlab.model import fast
from gptlab.plugins import load_registry
from gptlab.training.evaluate import Evaluator
from gptlab.training.step import Trainer, total_loss
from helpers.models import SHAPE, ids, scrambled

VOCABULARY = 8192
"""Large enough that 40 sequences take several chunks of the loss."""


def masked_batch():
    batch = Batch.from_sequences(ids(rows=40, length=17))
    mask = torch.rand(40, 16, generator=torch.Generator().manual_seed(0)) < 0.7
    mask[:8] = False
    return batch._replace(mask=mask)


def reference(model, batch, z_weight=0):
    logits, targets = model.logits(batch.inputs)[batch.mask], batch.targets[batch.mask]
    loss = F.cross_entropy(logits, targets)
    total = loss + z_weight * logits.logsumexp(-1).square().mean()
    return loss, torch.autograd.grad(total, [*model.parameters()])


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"lm_head": "softcap"}, {"loss": "zloss", "zloss_weight": 0.1}], ids=str
)
def test_masked_targets_add_nothing_to_the_loss_or_its_gradient(
    settings, chunked, registry, monkeypatch
):
    monkeypatch.setattr(fast, "uses_chunks", lambda x: chunked)
    model, batch = scrambled(registry, VOCABULARY, **settings).train(), masked_batch()
    output = model(*batch)
    found = output.value, torch.autograd.grad(total_loss(output), [*model.parameters()])
    torch.testing.assert_close(found, reference(model, batch, settings.get("zloss_weight", 0)))


@pytest.mark.parametrize("settings", [{}, {"lm_head": "softcap"}], ids=str)
def test_the_chunked_loss_ignores_a_target_of_minus_100_as_torch_does(settings, registry):
    model, batch = scrambled(registry, VOCABULARY, **settings).train(), masked_batch()
    loss = model(batch.inputs, batch.targets.masked_fill(~batch.mask, -100)).value
    found = loss, torch.autograd.grad(loss, [*model.parameters()])
    torch.testing.assert_close(found, reference(model, batch))


def test_a_further_prediction_skips_masked_targets_too(registry):
    model, batch = scrambled(registry, VOCABULARY, loss="mtp").train(), masked_batch()
    other = batch._replace(targets=batch.targets.where(batch.mask, 7))
    assert model(*batch).losses == model(*other).losses
    assert model(*batch).losses != model(batch.inputs, batch.targets).losses


def test_micro_batches_are_weighted_by_their_targets_even_if_one_has_none(registry):
    config = resolve([SHAPE, {"batch_size": 8, "grad_accum": 5, "grad_clip": 0}], registry)
    model, batch = scrambled(registry, VOCABULARY), masked_batch()
    expected = reference(model, batch)
    scored, count = Evaluator(model, CPU, 16, 8).mean_loss(batch.split(8))
    assert (scored, count) == (pytest.approx(expected[0].item(), abs=1e-5), batch.mask.sum())
    trainer = Trainer(model, config, CPU)
    result = trainer.step(1, trainer.micro_batches(batch), lr_scale=0)
    torch.testing.assert_close((result.loss, tuple(p.grad for p in model.parameters())), expected)


class Vandal(gptlab.Modifier):
    """Zeroes every tensor of ids that it is handed, once the loss below it has been computed."""

    def on_output(self, y, x, targets):
        targets.data.zero_()  # through `data`, which autograd does not notice
        return y.detach() + (0 * x).sum(-1)

    def on_prediction(self, prediction):
        prediction.targets.zero_()
        prediction.context.ids.data.zero_()
        return {}


class Harmless(gptlab.Modifier):
    def on_output(self, y, x, targets):
        return y.detach() + (0 * x).sum(-1)


@pytest.mark.parametrize("vocabulary", [50, VOCABULARY, 8200])
@pytest.mark.parametrize("masked", [False, True])
def test_a_loss_that_edits_its_targets_changes_nobody_elses(vocabulary, masked):
    registry = load_registry(
        [gptlab.Variant("loss", "vandal", Vandal), gptlab.Variant("loss", "harmless", Harmless)]
    )
    outputs = []
    for name in ("vandal", "harmless"):
        model = scrambled(registry, vocabulary, loss=f"{name}+mtp").train()
        batch = masked_batch() if masked else masked_batch()._replace(mask=None)
        outputs.append(model(*batch.args))
        assert torch.equal(batch.targets, masked_batch().targets)
        assert not masked or torch.equal(batch.mask, masked_batch().mask)
    torch.testing.assert_close(*outputs, atol=0, rtol=0)


@pytest.mark.parametrize("vocabulary", [50, VOCABULARY, 8200])
@pytest.mark.parametrize("training", [False, True])
def test_a_head_that_edits_its_input_changes_no_later_pass(vocabulary, training):
    class InPlace(gptlab.Modifier):
        def on_input(self, x, context):
            return x.mul_(2)

    class Copying(gptlab.Modifier):
        def on_input(self, x, context):
            return x * 2

    outputs = []
    for modifier in (InPlace, Copying):
        registry = load_registry([gptlab.Variant("lm-head", "doubled", modifier)])
        model = scrambled(registry, vocabulary, lm_head="doubled", loss="mtp").train(training)
        with torch.set_grad_enabled(training):
            outputs.append(model(*masked_batch()[:2]))
    torch.testing.assert_close(*outputs, atol=0, rtol=0)
