"""The checks. Each returns what is wrong and what to look at, or None."""

import math
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from gptlab.checks.subject import CPU, VOCABULARY, Subject
from gptlab.model.attention import Cache
from gptlab.model.cost import cost_of
from gptlab.model.gpt import GPT
from gptlab.storage.checkpoint import load_checkpoint, save_checkpoint
from gptlab.support.errors import some
from gptlab.training.evaluate import initial_loss
from gptlab.training.progress import Progress

Part = tuple[slice, slice]
"""Rows and times of a batch."""
_ALL = slice(None)


@torch.no_grad()
def _logits(model: GPT, ids: Tensor, seed: int = 0) -> Tensor:
    for reseed in (CPU.reseed, random.seed, np.random.seed):
        reseed(seed)
    return model.logits(ids)


def _differ(a: Tensor, b: Tensor) -> bool:
    """By more than rounding, which changes with the shapes of a product."""
    return not torch.allclose(a, b, rtol=0, atol=1e-4, equal_nan=True)


def _leak(subject: Subject, cuts: list[tuple[Part, Part]]) -> str | None:
    """The mode in which outputs in the first part of a cut depend on inputs in its second."""
    ids = subject.ids("leak")
    for mode in ("evaluation", "training"):
        training = mode == "training"
        for seen, hidden in cuts:
            other = ids.clone()
            other[hidden] = (ids[hidden] + 1 + subject.ids("other")[hidden] // 2) % VOCABULARY
            # Fresh models, so that state kept by one pass cannot pass for a leak.
            before, after = (_logits(subject.scrambled().train(training), x) for x in (ids, other))
            model = subject.scrambled(dropout=0.1).train(training)
            # Noise from a generator of the plugin's own changes the outputs for the same ids too.
            depends = _differ(before[seen], after[seen]) and not _differ(
                before, _logits(subject.scrambled().train(training), ids)
            )
            if depends or _gradient(model, ids, seen)[hidden].any():
                return mode
    return None


def _gradient(model: GPT, ids: Tensor, outputs: Part) -> Tensor:
    """Of some outputs by every token's embedding. It shows a leak of any size, unless detached."""
    embedded: list[Tensor] = []
    model.embedding.register_forward_hook(lambda _, __, output: embedded.append(output))
    total = model.logits(ids)[outputs].square().sum()
    # An FFT or a running sum leaves rounding where the exact gradient is zero.
    (gradient,) = torch.autograd.grad(total, embedded[0])
    return gradient.abs() > 1e-6 * gradient.abs().max()


def future(subject: Subject) -> str | None:
    last = subject.context - 1
    cuts = [((_ALL, slice(cut)), (_ALL, slice(cut, None))) for cut in (1, last // 2, last)]
    mode = _leak(subject, cuts)
    return mode and (
        f"In {mode} mode, an output depends on later tokens. Look at the causal mask, and at any "
        "mean, softmax, convolution or capacity limit that runs over time."
    )


def other_rows(subject: Subject) -> str | None:
    first, rest = (slice(1), _ALL), (slice(1, None), _ALL)
    mode = _leak(subject, [(first, rest), (rest, first)])
    return mode and (
        f"In {mode} mode, an output depends on other rows of the batch. Look for batch statistics, "
        "a reshape that mixes rows, or routing in which rows compete."
    )


@torch.no_grad()
def cache(subject: Subject) -> str | None:
    model, ids, store = subject.scrambled().eval(), subject.ids("cache"), Cache(subject.context)
    chunks = [chunk for chunk in ids.tensor_split([5, 6, 9, 10], dim=1) if chunk.numel()]
    if _differ(torch.cat([model.logits(chunk, store) for chunk in chunks], 1), model.logits(ids)):
        return (
            "Decoding in chunks differs from the full pass. Pass what later tokens need through "
            "context.remember, take positions from context.positions, and do not use is_causal "
            "after a past."
        )
    return None


def _backward(model: GPT, subject: Subject) -> Tensor:
    output = model.train()(subject.ids("inputs", rows=16), subject.ids("targets", rows=16))
    total: Tensor = sum(output.losses.values(), output.value)
    total.backward()
    return total


def gradients(subject: Subject) -> str | None:
    model = subject.scrambled()
    _backward(model, subject)
    learnable = [(name, p.grad) for name, p in model.named_parameters() if p.requires_grad]
    if dead := [name for name, grad in learnable if grad is None or not grad.any()]:
        return f"No gradient reaches {some(dead, 3)}. Look for an unused layer, a detach or argmax."
    return None


def randomness(subject: Subject) -> str | None:
    model, ids = subject.scrambled(dropout=0.1).eval(), subject.ids("randomness")
    first, *others = (_logits(model, ids, seed) for seed in range(4))
    if any(not torch.allclose(first, other, rtol=0, atol=0, equal_nan=True) for other in others):
        return (
            "Evaluation gives different outputs each time. Make dropout and noise depend on "
            "self.training; scaled_dot_product_attention applies dropout_p in any mode."
        )
    return None


def start(subject: Subject) -> str | None:
    loss, uniform = initial_loss(subject.fresh()), math.log(VOCABULARY)
    if not abs(loss - uniform) < 0.3:
        return (
            f"The untrained loss is {loss:.2f}, not near ln(vocabulary) = {uniform:.2f}. "
            "Look at the scale of initial weights and of the last norm's output."
        )
    return None


def bf16(subject: Subject) -> str | None:
    model = subject.scrambled()
    with torch.autocast("cpu", torch.bfloat16):
        total = _backward(model, subject)
    values = [total, *(p.grad for p in model.parameters() if p.grad is not None)]
    if not all(value.isfinite().all() for value in values):
        return (
            "The loss or a gradient is not finite in bf16. Compute exponentials, logarithms and "
            "divisions in fp32, with an epsilon that survives rounding."
        )
    return None


def reload(subject: Subject) -> str | None:
    ids = subject.ids("reload")
    saved, loaded = (subject.updater(subject.scrambled(seed=seed)) for seed in (0, 1))
    subject.train(saved, steps=2)
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder, "checkpoint"), saved, Progress())
        load_checkpoint(Path(folder, "checkpoint"), loaded)
    if _differ(*(_logits(updater.model.eval(), ids) for updater in (saved, loaded))):
        return "Saving and loading changes the outputs. Keep all state in parameters or buffers."
    for updater in (saved, loaded):
        subject.train(updater, steps=2)
    if _differ(*(_logits(updater.model.eval(), ids) for updater in (saved, loaded))):
        return (
            "Training goes on differently after loading. Keep state in buffers or optimizer.state."
        )
    return None


def _grouped_flops(rows: Any, weights: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(rows) * int(weights[-1])


def flops(subject: Subject) -> str | None:
    model, ids = subject.scrambled().train(), subject.ids("flops")
    unknown_to_torch = {torch.ops.aten._grouped_mm: _grouped_flops}
    # The CPU's fused attention would count as nothing.
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter,
    ):
        model.logits(ids)
    counted, declared = counter.get_total_flops() / ids.numel(), cost_of(model).flops_per_token / 3
    if abs(counted - declared) > 0.01 * counted:
        return (
            f"A token's forward pass is declared as {declared:,.0f} FLOPs and counted as "
            f"{counted:,.0f}. Give a module with products of its own an own_flops(context) "
            "method, and declare(usage=...) a layer that tokens skip or repeat."
        )
    return None


def overfit(subject: Subject) -> str | None:
    loss = subject.train(subject.updater(subject.fresh()), steps=40)
    if not loss < math.log(VOCABULARY) / 2:
        return (
            f"40 steps on one batch only reach a loss of {loss:.2f}. Look for a path that blocks "
            "or shrinks the gradient."
        )
    return None


def effect(subject: Subject) -> str | None:
    outputs = []
    for each in (subject, subject.without(subject.variant)):
        updater = each.updater(each.scrambled())
        each.train(updater, steps=6)
        outputs.append(_logits(updater.model.eval(), subject.ids("effect")))
    if torch.allclose(outputs[0], outputs[1], rtol=0, atol=1e-3):
        return (
            "After a few steps the model is the same as without this variant. Look for a result "
            "that is never used, or an override with the wrong name. If it acts only in longer "
            "windows or deeper models, pass --context or --layers."
        )
    return None


CHECKS: dict[str, Callable[[Subject], str | None]] = {
    "future": future,
    "other-rows": other_rows,
    "cache": cache,
    "gradients": gradients,
    "randomness": randomness,
    "initial-loss": start,
    "bf16": bf16,
    "reload": reload,
    "flops": flops,
    "overfit": overfit,
    "effect": effect,
}
