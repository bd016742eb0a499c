"""The scorecard's own plugins compute what their sources describe."""

import pytest
import torch
import torch.nn.functional as F

from gptlab import OptimizerSpec
from gptlab.plugins import load_registry
from gptlab_experiments.scorecard.changes.nesterov import nesterov_adamw
from gptlab_experiments.scorecard.changes.soap import Soap
from gptlab_experiments.scorecard.run import CHANGES
from helpers.models import fresh, ids, scrambled


@pytest.fixture(scope="module")
def changes():
    return load_registry(CHANGES)


@pytest.mark.long
def test_each_passes_every_check(cli):
    checked = cli("check", *(f"--plugin={file}" for file in CHANGES), json=True).ok().json
    assert {finding["status"] for finding in checked["findings"]} == {"passed"}


def test_none_is_offered_as_a_flag(registry):
    assert "soap" not in registry.names("optimizer")


def test_label_smoothing_is_torchs(changes):
    model, tokens = scrambled(changes, loss="label-smoothing").train(), ids()
    output = model(tokens, tokens.roll(1))
    logits, targets = model.logits(tokens).flatten(0, 1), tokens.roll(1).flatten()
    expected = F.cross_entropy(logits, targets, label_smoothing=0.05)
    torch.testing.assert_close(output.metrics["train/objective"], expected)


@pytest.mark.parametrize(
    "change", [{"embed": "smear"}, {"block": "x0-shortcut"}, {"block": "attention-residuals"}]
)
def test_these_start_as_the_control(changes, change):
    """The last starts with the outputs' mean in place of their sum, which the norms undo."""
    control, changed = (fresh(changes, init_std=1, **each) for each in ({}, change))
    torch.testing.assert_close(changed.logits(ids()), control.logits(ids()), atol=0.02, rtol=0)


def trained_matrix(build, gradients):
    weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    kinds = {"matrices": {weight: [len(weight)]}, "tables": [], "vectors": []}
    optimizer = build(OptimizerSpec(**kinds, lr=0.1, betas=(0.8, 0.9), weight_decay=0.1))
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def draws(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def test_nesterov_looks_one_step_ahead():
    weight = mean = square = 0
    for step, gradient in enumerate(draws(5, 3, 3), 1):
        mean, square = 0.8 * mean + 0.2 * gradient, 0.9 * square + 0.1 * gradient**2
        ahead = 0.8 * mean / (1 - 0.8 ** (step + 1)) + 0.2 * gradient / (1 - 0.8**step)
        weight = 0.99 * weight - 0.1 * ahead / (square / (1 - 0.9**step)).sqrt()
    torch.testing.assert_close(
        trained_matrix(nesterov_adamw, draws(5, 3, 3)), weight, atol=1e-5, rtol=0
    )


def test_soap_is_adam_in_the_basis_that_makes_the_gradients_diagonal():
    diagonals = draws(25, 4) * torch.tensor([1, 1.2, 1.4, 1.6])
    left, right = torch.linalg.qr(draws(2, 4, 4)).Q

    def adamw(spec):
        return torch.optim.AdamW(spec.matrices, spec.lr, spec.betas, weight_decay=0.1)

    expected = left @ trained_matrix(adamw, diagonals[1:]).diag() @ right.T
    found = trained_matrix(Soap, left @ diagonals.diag_embed() @ right.T)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
