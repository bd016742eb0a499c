"""The checks for a model that sees what it must predict, and so would win any comparison."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlab.checks.tiny_model import TINY_VOCAB_SIZE, TinyModel, differ, reseed, seeded_logits
from gptlab.data.batches import Batch
from gptlab.model.gpt import GPT
from gptlab.model.head import Prediction
from gptlab.model.modifier import modifiers_of
from gptlab.model.patching import wrap_method
from gptlab.model.slots import Extras

Part = tuple[slice, slice]
"""Rows and times of a batch."""
_ALL = slice(None)


def _leak(subject: TinyModel, cuts: list[tuple[Part, Part]]) -> str | None:
    """The mode in which outputs in the first part of a cut depend on inputs in its second."""
    ids = subject.ids("leak")
    for mode in ("evaluation", "training"):
        training = mode == "training"
        for seen, hidden in cuts:
            other = ids.clone()
            other[hidden] = (ids[hidden] + 1 + subject.ids("other")[hidden] // 2) % TINY_VOCAB_SIZE
            # Fresh models, so that state kept by one pass cannot pass for a leak.
            before, after = (
                seeded_logits(subject.randomized().train(training), x) for x in (ids, other)
            )
            model = subject.randomized(dropout=0.1).train(training)
            # Noise from a generator of the plugin's own changes the outputs for the same ids too.
            depends = differ(before[seen], after[seen]) and not differ(
                before, seeded_logits(subject.randomized().train(training), ids)
            )
            if depends or _gradient(model, ids, seen)[hidden].any():
                return mode
    return None


def _gradient(model: GPT, ids: Tensor, outputs: Part) -> Tensor:
    """Of some outputs by every token's embedding. It shows a leak of any size, unless detached."""
    embedded: list[Tensor] = []
    model.embedding.register_forward_hook(lambda *call: embedded.append(Extras().take(call[2])))
    total = model.logits(ids)[outputs].square().sum()
    # An FFT or a running sum leaves rounding where the exact gradient is zero.
    (gradient,) = torch.autograd.grad(total, embedded[0])
    return gradient.abs() > 1e-6 * gradient.abs().max()


def future(subject: TinyModel) -> str | None:
    last = subject.context - 1
    cuts = [((_ALL, slice(cut)), (_ALL, slice(cut, None))) for cut in (1, last // 2, last)]
    mode = _leak(subject, cuts)
    return mode and (
        f"In {mode} mode, an output depends on later tokens. Look at the causal mask, and at any "
        "mean, softmax, convolution or capacity limit that runs over time."
    )


def other_rows(subject: TinyModel) -> str | None:
    first, rest = (slice(1), _ALL), (slice(1, None), _ALL)
    mode = _leak(subject, [(first, rest), (rest, first)])
    return mode and (
        f"In {mode} mode, an output depends on other rows of the batch. Look for batch statistics, "
        "a reshape that mixes rows, or routing in which rows compete."
    )


def target(subject: TinyModel) -> str | None:
    window = torch.cat([subject.ids("target"), subject.ids("end")[:, :1]], dim=1)
    ids, targets, _ = Batch.from_sequences(window)
    first, again = (_given_targets(subject, ids, targets) for _ in range(2))
    if differ(first.logits_after, again.logits_after):
        return None  # noise of its own, which nothing can be told from
    other = _given_targets(subject, ids, (targets + 1) % TINY_VOCAB_SIZE)
    if differ(first.logits_after, other.logits_after) or differ(*first.reported_and_true):
        return (
            "The logits, or the loss that is reported, depend on the targets that were given. "
            "A loss must keep nothing that the head or the model reads."
        )
    changed, place = window.clone(), subject.context // 2 + 1
    changed[:, place] = (window[:, place] + 1) % TINY_VOCAB_SIZE
    batch = Batch.from_sequences(changed)
    other = _given_targets(subject, batch.inputs, batch.targets)
    calls = zip(first.predictions, again.predictions, other.predictions, strict=False)
    for (hidden, wanted), (repeated, _), (other_hidden, other_wanted) in calls:
        if wanted.shape != other_wanted.shape or differ(hidden, repeated):
            continue
        rows = torch.isin(wanted, window[:, place]) & (
            other_wanted == (wanted + 1) % TINY_VOCAB_SIZE
        )
        if rows.sum() >= len(window) and differ(hidden[rows], other_hidden[rows]):
            return (
                "A state that the loss sends through the head has seen the very token that it "
                "must predict. Look at how the targets are shifted."
            )
    return None


class _Trained(NamedTuple):
    reported_and_true: tuple[Tensor, Tensor]
    logits_after: Tensor
    predictions: list[tuple[Tensor, Tensor]]
    """The hidden states and the targets of each further cross-entropy that the loss asked for."""


@torch.no_grad()
def _given_targets(subject: TinyModel, ids: Tensor, targets: Tensor) -> _Trained:
    """A fresh model that is shown them in training, and then in validation."""
    model, predictions = subject.randomized().train(), []

    made: list[tuple[Tensor, Tensor]] = []

    class Spy(Prediction):
        def logits(self, hidden: Tensor) -> Tensor:
            made.append((hidden.detach(), super().logits(hidden).detach().requires_grad_()))
            return made[-1][1]

        def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
            predictions.append((hidden.detach(), targets))
            return super().cross_entropy(hidden, targets)

    with ExitStack() as stack, torch.enable_grad():
        for modifier in modifiers_of(model.loss):
            spying = wrap_method(modifier, "on_prediction", lambda f, p: f(Spy(**vars(p))))
            stack.enter_context(spying)
        reseed(0)
        terms = model(ids, targets).losses.values()
        for hidden, logits in made:
            # A row's target is the token whose logit the loss most wants to raise.
            (pull,) = torch.autograd.grad(sum(terms, 0 * logits.sum()), logits, retain_graph=True)
            predictions.append((hidden, pull.argmin(-1)))
    before = seeded_logits(model.eval(), ids)
    reseed(0)
    reported, after = model(ids, targets).value, seeded_logits(model, ids)
    # A model that changes with every call has no true loss to hold it to.
    true = reported if differ(before, after) else F.cross_entropy(after.mT, targets)
    return _Trained((reported, true), after, predictions)
