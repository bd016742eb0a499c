"""Heads and losses at a large vocabulary, against the same modules on all the logits at once."""

import math

import einops
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gptlab
from gptlab.model import head as head_module
from gptlab.model import tiles
from gptlab.model.slots import Extras
from gptlab.training.step import total_loss
from helpers.models import scrambled

VOCABULARY, WIDTH, TOKENS = 8200, 8, 150
"""The tokens make two chunks."""


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_LOGITS", 7 * VOCABULARY)


@pytest.fixture
def fallbacks(monkeypatch):
    """Has an entry for each loss that was computed in plain chunks rather than tiles."""
    seen, chunk_size = [], head_module.chunk_size
    monkeypatch.setattr(
        head_module, "chunk_size", lambda *args: seen.append(1) or chunk_size(*args)
    )
    return seen


class Part(nn.Module):
    """A head or a loss with some weights to use, whose forward is `function(self, ...)`."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.weight, self.other = map(nn.Parameter, torch.randn(2, VOCABULARY, WIDTH))
        self.bias, self.scale = nn.Parameter(torch.randn(VOCABULARY)), nn.Parameter(torch.ones(2))
        self.before = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, *args):
        return self.function(self, *args)


class Rounded(torch.autograd.Function):
    """Rounds, with the gradient of the identity."""

    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


class OwnProduct(torch.autograd.Function):
    """A product whose weight gets no gradient and whose input gets twice its own."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad @ ctx.saved_tensors[0], None


def linear(self, x):
    return F.linear(x, self.weight)


def with_extras(self, x):
    logits = linear(self, x)
    losses = {"decay": self.weight.square().mean(), "size": (x.square().mean() + logits.mean())}
    return gptlab.Output(logits, losses, {"mean": logits.mean()})


def counting(self, x):
    self.calls += 1
    return linear(self, x)


def bans_tokens(self, x):
    logits = linear(self, x)
    logits[:, -5:] = -math.inf
    return logits


def fills_a_copy(self, x):
    return self.bias.expand(len(x), -1).clone().add_(linear(self, x))


def cross_entropy(self, logits, targets, **options):
    return F.cross_entropy(logits, targets, reduction="none", **options)


def focal(self, logits, targets):
    chosen = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return -((1 - chosen.exp()) ** 2) * chosen


def gradient_penalty(self, logits, targets):
    losses = cross_entropy(self, logits, targets)
    return losses + torch.autograd.grad(losses.sum(), logits, create_graph=True)[0].square().sum(1)


HEADS = {
    "capped": lambda s, x: 3 * torch.tanh(linear(s, x) / 3),
    "hardly capped": lambda s, x: 1e6 * (linear(s, x) / 1e6).tanh(),
    "capped in place": lambda s, x: linear(s, x).div_(3).tanh_() * 3,
    "biased": lambda s, x: F.linear(x, weight=s.weight, bias=s.bias),
    "cosine": lambda s, x: 9 * F.normalize(x, dim=-1) @ F.normalize(s.weight * s.scale[0].exp()).T,
    "einsum": lambda s, x: einops.einsum(x, s.weight, "token width, id width -> token id"),
    "joined": lambda s, x: x.mm(torch.cat([s.weight[:9], s.other[9:].mul(2)]).t()),
    "layer first": lambda s, x: linear(s, s.before(x)) * s.scale.exp().chunk(2)[1],
    "gated by x": lambda s, x: linear(s, x) * x[:, :1].sigmoid() / s.weight.norm(dim=1),
    "frozen": lambda s, x: F.linear(x, s.weight.detach()),
    "rounded": lambda s, x: Rounded.apply(linear(s, x)),
    "huge": lambda s, x: 300 * linear(s, x),
    "with extras": with_extras,
    "counting": counting,
    "bans tokens": bans_tokens,
}
UNTILED_HEADS = {
    "two tables": lambda s, x: linear(s, x) + F.linear(x.relu(), s.other),
    "mixture": lambda s, x: linear(s, torch.stack([x, -x])).logsumexp(0),
    "distances": lambda s, x: -torch.cdist(x, s.weight, compute_mode="use_mm_for_euclid_dist"),
    "own product": lambda s, x: OwnProduct.apply(x, s.weight),
    "rounded weight": lambda s, x: F.linear(x, Rounded.apply(s.weight)),
    "recomputed": lambda s, x: checkpoint(lambda x: linear(s, x).tanh(), x, use_reentrant=False),
    "fills a copy": fills_a_copy,
}
LOSSES = {
    "smoothed": lambda s, y, t: cross_entropy(s, y, t, label_smoothing=0.1),
    "weighted": lambda s, y, t: cross_entropy(s, y, t, weight=s.bias.detach().exp()),
    "ignoring": lambda s, y, t: cross_entropy(s, y, t.where(t % 2 == 0, 0), ignore_index=0),
    "soft targets": lambda s, y, t: cross_entropy(s, y, F.one_hot(t, VOCABULARY).float()),
    "tempered": lambda s, y, t: cross_entropy(s, y.div_(2), t),
    "z": lambda s, y, t: cross_entropy(s, y, t) + torch.logsumexp(y, 1, keepdim=True)[:, 0] ** 2,
    "entropy": lambda s, y, t: cross_entropy(s, y, t) + (y.softmax(1) * F.log_softmax(y, 1)).sum(1),
    "learnt": lambda s, y, t: cross_entropy(s, y + s.bias, t) * s.scale[1],
    "stopped": lambda s, y, t: cross_entropy(s, y, t) * y.detach().logsumexp(-1),
    "focal": focal,
}


def inputs():
    generator = torch.Generator().manual_seed(1)
    hidden = torch.randn(1, TOKENS, WIDTH, generator=generator).requires_grad_()
    return hidden, torch.randint(VOCABULARY - 5, (1, TOKENS), generator=generator)


def tiled_and_plain(head, loss):
    """Each is the reported loss, the named terms, the head's metrics, and all the gradients."""
    hidden, targets = inputs()
    tensors = [hidden, *head.parameters(), *loss.parameters()]

    def gradients(total):
        with torch.autocast("cpu", enabled=False):
            found = torch.autograd.grad(0.5 * total, tensors, materialize_grads=True)
        return torch.cat([each.flatten() for each in found])

    ours = head_module.mean_loss(head, loss, hidden, targets, VOCABULARY)
    metrics = {name: value for name, value in ours.metrics.items() if name != "train/objective"}
    tiled = ours.value, dict(ours.losses), metrics, gradients(total_loss(ours))
    extras = Extras()
    logits = extras.take(head(hidden[0])).float()
    reported = F.cross_entropy(logits, targets[0])
    whole = extras.attach(extras.take(loss(logits, targets[0])).mean())
    metrics = {name: value for name, value in whole.metrics.items() if name != "train/objective"}
    return tiled, (reported, dict(whole.losses), metrics, gradients(total_loss(whole)))


def assert_agree(head, loss):
    (*values, ours), (*expected, theirs) = tiled_and_plain(head, loss)
    torch.testing.assert_close(values, expected, atol=2e-5, rtol=2e-5)
    assert (ours - theirs).norm() < 2e-5 * theirs.norm()


@pytest.mark.parametrize("name", HEADS | UNTILED_HEADS)
def test_a_head_gets_the_plain_loss_and_gradients(name, fallbacks):
    head = Part((HEADS | UNTILED_HEADS)[name])
    assert_agree(head, Part(cross_entropy))
    assert bool(fallbacks) == (name in UNTILED_HEADS)
    hidden, targets = inputs()
    with torch.no_grad():
        scored = head_module.mean_loss(head, None, hidden, targets, VOCABULARY).value
        logits = Extras().take(head(hidden[0]))
    torch.testing.assert_close(scored, F.cross_entropy(logits, targets[0]), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gets_the_plain_gradients(name, fallbacks):
    assert_agree(Part(linear), Part(LOSSES[name]))
    assert not fallbacks


def test_so_does_a_loss_that_takes_a_second_derivative():
    assert_agree(Part(linear), Part(gradient_penalty))


@pytest.mark.parametrize("name", ["capped", "biased", "cosine", "layer first"])
def test_bf16_is_about_as_near_to_fp32_as_without_tiles(name, fallbacks):
    parts = Part(HEADS[name]), Part(LOSSES["z"])
    exact_loss, *_, exact = tiled_and_plain(*parts)[1]
    with torch.autocast("cpu", torch.bfloat16):
        (loss, *_, ours), (*_, theirs) = tiled_and_plain(*parts)
    assert loss.item() == pytest.approx(exact_loss.item(), rel=2e-3)
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm() < 0.05 * exact.norm()
    assert not fallbacks


@pytest.mark.parametrize(
    "settings", [{"lm_head": "softcap"}, {"loss": "zloss"}, {"loss": "smoothing"}], ids=str
)
def test_variants_take_three_products_and_one_softmax_and_hold_one_chunk(settings, ideas):
    model, (_, targets) = scrambled(ideas, VOCABULARY, **settings).train(), inputs()
    products, softmaxed, sizes = [], [], []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[1:] == (VOCABULARY,):
                sizes.append(len(result))
            if "mm" in func.__name__:
                products.append(func)
            if "softmax" in func.__name__ or "logsumexp" in func.__name__:
                softmaxed.append(len(args[0]))
            return result

    hidden = torch.randn(1, TOKENS, 48, requires_grad=True)
    with Counter():
        head_module.mean_loss(model.head, model.loss, hidden, targets, VOCABULARY).value.backward()
    assert (len(products), sum(softmaxed), max(sizes)) == (2 * 3, TOKENS, 128)


def test_dropout_before_the_product_uses_one_mask_for_all_that_follows():
    def dropping(self, x):
        kept = F.dropout(torch.ones(len(x), 1), 0.5)
        return linear(self, x * kept) - kept * linear(self, x).detach()

    hidden, targets = inputs()
    loss = head_module.mean_loss(Part(dropping), None, hidden, targets, VOCABULARY).value
    assert loss.item() == pytest.approx(math.log(VOCABULARY), abs=1e-4)


def test_noise_made_from_a_parameter_is_drawn_for_every_tile(fallbacks):
    drawn = []

    def noisy(self, x):
        logits = linear(self, x)
        drawn.append(torch.randn_like(self.bias)[0].item())
        return logits

    head_module.mean_loss(Part(noisy), None, *inputs(), VOCABULARY)
    assert len(set(drawn)) == len(drawn) > 2
    assert not fallbacks


def test_a_heads_own_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        head_module.mean_loss(
            Part(lambda s, x: linear(s, x) * (1 / 0)), None, *inputs(), VOCABULARY
        )
