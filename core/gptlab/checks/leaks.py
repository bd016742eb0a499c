"""Checks for a leak: a model that sees what it must predict would win any comparison."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlab.checks.tiny_model import (
    OWN_NOISE,
    CannotTellError,
    TinyModel,
    differ,
    reseed,
    seeded_logits,
)
from gptlab.data.batches import Batch
from gptlab.model.gpt import GPT
from gptlab.model.head import Prediction
from gptlab.model.modifier import modifiers_of
from gptlab.model.patching import wrap_method
from gptlab.model.slots import Extras
from gptlab.training.step import total_loss

Region = tuple[slice, slice]
"""An index into a (batch, time) tensor."""
Cut = tuple[Region, Region]
"""A region of the outputs, and a region of the inputs that those must not depend on."""
_ALL = slice(None)


class TrainingLeakError(Exception):
    """A model leaks in training, as under mixture-of-depths, but not in evaluation."""


def _check_cuts(tiny: TinyModel, cuts: list[Cut], source: str, advice: str) -> str | None:
    """Return a message if outputs depend on `source` in evaluation. Raise if only in training."""
    stages = _distinct_stages(tiny)
    for done in stages:
        if _leaks(tiny, cuts, done, training=False):
            when = "" if done == 1 else " before the end of a run"
            return f"In evaluation mode{when}, an output depends on {source}. {advice}"
    if any(_leaks(tiny, cuts, done, training=True) for done in stages):
        raise TrainingLeakError(
            f"In training mode, an output depends on {source}. In evaluation it does not, so the "
            f"validation loss is honest, and a verdict has a caveat. If that is not meant: {advice}"
        )
    return None


def _distinct_stages(tiny: TinyModel) -> list[float]:
    """Return the fractions of a run to check: its end, and more if the model changes with them."""
    stages, ids = [1, 0.5, 0], tiny.ids("leak")
    if not tiny.config().has_plugins:
        return stages[:1]
    models = [tiny.randomized(done=done) for done in stages]
    end, *earlier = (
        torch.cat([seeded_logits(model.train(mode), ids) for mode in (False, True)])
        for model in models
    )
    return stages[:1] if all(torch.equal(end, each) for each in earlier) else stages


def _leaks(tiny: TinyModel, cuts: list[Cut], done: float, training: bool) -> bool:
    """Return whether any cut's outputs depend on its inputs, when `done` of a run is over."""

    def fresh(**changes: float) -> GPT:
        """Build a new model, so that state kept by one pass cannot pass for a leak."""
        return tiny.randomized(done=done, **changes).train(training)

    ids, is_noisy = tiny.ids("leak"), False
    for seen, hidden in cuts:
        other = ids.clone()
        other[hidden] = (ids[hidden] + 1 + tiny.ids("other")[hidden] // 2) % tiny.vocab_size
        before, after = (seeded_logits(fresh(), x) for x in (ids, other))
        if differ(before[seen], after[seen]):
            # Noise from a generator of the plugin's own changes them for the same ids too.
            if not differ(before, seeded_logits(fresh(), ids)):
                return True
            is_noisy = True
        if _influential_inputs(fresh(dropout=0.1), ids, seen)[hidden].any():
            return True
    if is_noisy:
        raise CannotTellError(OWN_NOISE)
    return False


def _influential_inputs(model: GPT, ids: Tensor, outputs: Region) -> Tensor:
    """Return a mask of the token embeddings' entries on which the logits in `outputs` depend.

    It uses the gradient, which shows a leak of any size unless the leak is detached.
    """
    embedded: list[Tensor] = []
    model.embedding.register_forward_hook(lambda *call: embedded.append(Extras().take(call[2])))
    total = model.logits(ids)[outputs].square().sum()
    # An FFT or a running sum leaves rounding where the exact gradient is zero.
    (gradient,) = torch.autograd.grad(total, embedded[0])
    return gradient.abs() > 1e-6 * gradient.abs().max()


def check_future(tiny: TinyModel) -> str | None:
    """Return what is wrong if an output depends on later tokens of its sequence."""
    last = tiny.context - 1
    if last < 2:
        raise CannotTellError("It needs a --context of at least 3.")
    cuts = [((_ALL, slice(cut)), (_ALL, slice(cut, None))) for cut in (1, last // 2, last)]
    advice = (
        "Look at the causal mask, and at any mean, softmax, convolution or capacity limit that "
        "runs over time."
    )
    return _check_cuts(tiny, cuts, "later tokens", advice)


def check_other_sequences(tiny: TinyModel) -> str | None:
    """Return what is wrong if an output depends on another sequence in the batch."""
    first, rest = (slice(1), _ALL), (slice(1, None), _ALL)
    advice = (
        "Look for batch statistics, a reshape that mixes sequences, or routing in which they "
        "compete."
    )
    return _check_cuts(tiny, [(first, rest), (rest, first)], "other sequences of the batch", advice)


def check_target(tiny: TinyModel) -> str | None:
    """Return what is wrong if the loss lets the model see the targets that it must predict."""
    sequences = torch.cat([tiny.ids("target"), tiny.ids("end")[:, :1]], dim=1)
    ids, targets, _ = Batch.from_sequences(sequences)
    first, again = (_trace_loss(tiny, ids, targets) for _ in range(2))
    if differ(first.logits_after, again.logits_after):
        raise CannotTellError(OWN_NOISE)
    other = _trace_loss(tiny, ids, (targets + 1) % tiny.vocab_size)
    if differ(first.logits_after, other.logits_after) or differ(*first.reported_and_true):
        return (
            "The logits, or the loss that is reported, depend on the targets that were given. "
            "A loss must keep nothing that the head or the model reads."
        )
    changed, place = sequences.clone(), tiny.context // 2 + 1
    changed[:, place] = (sequences[:, place] + 1) % tiny.vocab_size
    batch = Batch.from_sequences(changed)
    other = _trace_loss(tiny, batch.inputs, batch.targets)
    calls = zip(first.predictions, again.predictions, other.predictions, strict=False)
    for (hidden, expected), (repeated, _), (other_hidden, other_expected) in calls:
        if expected.shape != other_expected.shape:
            raise CannotTellError("Which tokens the loss predicts depends on the text.")
        if differ(hidden, repeated):
            raise CannotTellError(OWN_NOISE)
        affected = torch.isin(expected, sequences[:, place]) & (
            other_expected == (expected + 1) % tiny.vocab_size
        )
        if affected.sum() >= len(sequences) and differ(hidden[affected], other_hidden[affected]):
            return (
                "A hidden state that the loss sends through the head has seen the token that it "
                "must predict. Look at how the targets are shifted."
            )
    return None


def check_state(tiny: TinyModel) -> str | None:
    """Return what is wrong if evaluating a text changes how the model then treats that text."""
    ids, targets = tiny.ids("state"), tiny.ids("targets")

    def started() -> GPT:
        """Return a new model after one batch of training, which may set up its state."""
        model = tiny.randomized().train()
        reseed(0)
        model(tiny.ids("inputs"), targets.clone())
        return model

    def training_loss(model: GPT) -> Tensor:
        """Return the model's training loss on the text, with any auxiliary losses."""
        reseed(0)
        return total_loss(model.train()(ids, targets.clone())).detach()

    expected, again = training_loss(started()), training_loss(started())
    model, is_noisy = started(), differ(expected, again, tolerance=0)
    if remembers(model, ids, targets, tolerance=0) or (
        not is_noisy and differ(expected, training_loss(model), tolerance=0)
    ):
        return (
            "Evaluation changes the model's state, so the model can learn the validation text. "
            "Update buffers and other state only if self.training, and draw any noise from "
            "torch's default generator."
        )
    if is_noisy:
        raise CannotTellError(OWN_NOISE)
    return None


@torch.no_grad()
def remembers(model: GPT, ids: Tensor, targets: Tensor, tolerance: float = 1e-4) -> bool:
    """Return whether the model's logits for `ids` change once it has been evaluated on them."""
    before = seeded_logits(model.eval(), ids)
    model(ids, targets)
    return differ(before, seeded_logits(model, ids), tolerance=tolerance)


@torch.no_grad()
def reads_ahead(model: GPT, ids: Tensor) -> bool:
    """Return whether a model's hidden states depend on later tokens, in an even batch of `ids`."""

    def hidden(ids: Tensor) -> Tensor:
        """Return the model's final hidden states, after seeding the global random generators."""
        reseed(0)
        return model.eval().features(ids).value

    before, length = hidden(ids), ids.shape[1]
    if differ(before, hidden(ids)):
        return False  # noise of its own, which the checks of the tiny models report
    edited = others = 0
    for cut in {max(1, length * quarter // 4) for quarter in (1, 2, 3)}:
        changed = ids.clone()
        changed[::2, cut:] = ids[1::2, cut:]
        has_moved = [*map(differ, before[:, :cut], hidden(changed)[:, :cut])]
        edited, others = edited + sum(has_moved[::2]), others + sum(has_moved[1::2])
    # Rounding can tip a near tie, such as between two experts, but as often in the other sequences.
    return edited > 3 + 3 * others


class _LossTrace(NamedTuple):
    """What a model did when it was given targets."""

    reported_and_true: tuple[Tensor, Tensor]
    logits_after: Tensor
    predictions: list[tuple[Tensor, Tensor]]
    """The hidden states and the targets of each further cross-entropy that the loss asked for."""


@torch.no_grad()
def _trace_loss(tiny: TinyModel, ids: Tensor, targets: Tensor) -> _LossTrace:
    """Give targets to a new model in training and then in evaluation, and record what it does."""
    model, predictions = tiny.randomized().train(), []
    logit_calls: list[tuple[Tensor, Tensor]] = []

    class RecordingPrediction(Prediction):
        """A Prediction that records the hidden states that a loss sends through the head."""

        def logits(self, hidden: Tensor) -> Tensor:
            """Record `hidden` and its logits, and return those as a leaf of the graph."""
            logit_calls.append((hidden.detach(), super().logits(hidden).detach().requires_grad_()))
            return logit_calls[-1][1]

        def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
            """Record `hidden` and its targets, and return their cross-entropy."""
            predictions.append((hidden.detach(), targets))
            return super().cross_entropy(hidden, targets)

    with ExitStack() as stack, torch.enable_grad():
        for modifier in modifiers_of(model.loss):
            recording = wrap_method(
                modifier, "on_prediction", lambda f, p: f(RecordingPrediction(**vars(p)))
            )
            stack.enter_context(recording)
        reseed(0)
        terms = model(ids, targets.clone()).losses.values()
        for hidden, logits in logit_calls:
            # A position's target is the token whose logit the loss most wants to raise.
            (gradient,) = torch.autograd.grad(
                sum(terms, 0 * logits.sum()), logits, retain_graph=True
            )
            predictions.append((hidden, gradient.argmin(-1)))
    before = seeded_logits(model.eval(), ids)
    reseed(0)
    reported, after = model(ids, targets).value, seeded_logits(model, ids)
    # A model that changes with every call has no true loss, and fails `check_state`.
    true = reported if differ(before, after) else F.cross_entropy(after.mT, targets)
    return _LossTrace((reported, true), after, predictions)
