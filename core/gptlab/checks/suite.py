"""The checks. Each returns what is wrong and what to look at, or None."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from gptlab.checks.compatibility import check_lr_multipliers, check_modifiers, check_position_used
from gptlab.checks.leaks import future, other_rows, target
from gptlab.checks.tiny_model import TINY_VOCAB_SIZE, TinyModel, differ, reseed, seeded_logits
from gptlab.model.cache import Cache
from gptlab.model.cost import cost_of
from gptlab.model.gpt import GPT
from gptlab.model.slots import Extras
from gptlab.storage.checkpoint import load_checkpoint, save_checkpoint
from gptlab.support.errors import short_list
from gptlab.support.seeds import generator_for
from gptlab.training.evaluate import initial_loss
from gptlab.training.progress import Progress
from gptlab.training.step import total_loss

_NOT_FINITE = "Look for a root, a logarithm or a division at zero, or a query that sees no key."


def combination(subject: TinyModel) -> str | None:
    return (
        check_modifiers(subject.randomized())
        or check_lr_multipliers(subject)
        or check_position_used(subject.randomized())
    )


def positions(subject: TinyModel) -> str | None:
    if check_position_used(subject.randomized()):
        return None  # `combination` has failed on it
    return check_position_used(subject.randomized(), ("transform", "bias"))


@torch.no_grad()
def cache(subject: TinyModel) -> str | None:
    model, ids, store = subject.randomized().eval(), subject.ids("cache"), Cache(subject.context)
    chunks = [chunk for chunk in ids.tensor_split([5, 6, 9, 10], dim=1) if chunk.numel()]
    if differ(torch.cat([model.logits(chunk, store) for chunk in chunks], 1), model.logits(ids)):
        return (
            "Decoding in chunks differs from the full pass. Pass what later tokens need through "
            "context.remember or context.state, take positions from context.positions, and do not "
            "use is_causal after a past."
        )
    return None


@torch.no_grad()
def loss_rows(subject: TinyModel) -> str | None:
    targets = subject.ids("targets").flatten()
    logits = torch.randn(len(targets), TINY_VOCAB_SIZE, generator=generator_for("check", "logits"))
    logits[: len(logits) // 2] *= 3

    def mean(rows: slice) -> Tensor:
        reseed(0)
        output = Extras().attach(subject.randomized().loss(logits[rows].clone(), targets[rows]))
        total: Tensor = sum(output.losses.values(), output.value.mean())
        return total

    halves = slice(len(logits) // 2), slice(len(logits) // 2, None)
    if differ(mean(slice(None)), (mean(halves[0]) + mean(halves[1])) / 2):
        return (
            "A row's loss depends on other rows, or on chance, and a CPU passes only a few rows at "
            "a time. For the whole batch, use prediction.logits in a modifier's on_prediction."
        )
    return None


def _backward(model: GPT, subject: TinyModel) -> Tensor:
    output = model.train()(subject.ids("inputs", rows=16), subject.ids("targets", rows=16))
    total = total_loss(output)
    total.backward()
    return total


def gradients(subject: TinyModel) -> str | None:
    model = subject.randomized()
    for seed in range(16):  # one pass may leave a layer out by chance
        reseed(seed)
        _backward(model, subject)
        found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        if any(not grad.isfinite().all() for grad in found.values() if grad is not None):
            return f"A gradient is not finite. {_NOT_FINITE}"
        if not (dead := [name for name, grad in found.items() if grad is None or not grad.any()]):
            return None
    return (
        f"No gradient reaches {short_list(dead, 3)}. Look for an unused layer, a detach or argmax."
    )


def randomness(subject: TinyModel) -> str | None:
    model, ids = subject.randomized(dropout=0.1).eval(), subject.ids("randomness")
    first, *others = (seeded_logits(model, ids, seed) for seed in range(4))
    if any(not torch.allclose(first, other, rtol=0, atol=0, equal_nan=True) for other in others):
        return (
            "Evaluation gives different outputs each time. Make dropout and noise depend on "
            "self.training; scaled_dot_product_attention applies dropout_p in any mode."
        )
    return None


def start(subject: TinyModel) -> str | None:
    loss, uniform = initial_loss(subject.fresh()), math.log(TINY_VOCAB_SIZE)
    if not abs(loss - uniform) < 0.3:
        return (
            f"The untrained loss is {loss:.2f}, not near ln(vocabulary) = {uniform:.2f}. "
            "Look at the scale of initial weights and of the last norm's output."
        )
    return None


def bf16(subject: TinyModel) -> str | None:
    model = subject.randomized()
    with torch.autocast("cpu", torch.bfloat16):
        total = _backward(model, subject)
    values = [total, *(p.grad for p in model.parameters() if p.grad is not None)]
    if not all(value.isfinite().all() for value in values):
        return (
            "The loss or a gradient is not finite in bf16. Compute exponentials, logarithms and "
            "divisions in fp32, with an epsilon that survives rounding."
        )
    return None


def reload(subject: TinyModel) -> str | None:
    ids = subject.ids("reload")
    saved, loaded = (subject.trainer(subject.randomized(seed=seed)) for seed in (0, 1))
    subject.train(saved, steps=2)
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder, "checkpoint"), saved, Progress())
        load_checkpoint(Path(folder, "checkpoint"), loaded)
    if differ(*(seeded_logits(trainer.model.eval(), ids) for trainer in (saved, loaded))):
        return "Saving and loading changes the outputs. Keep all state in parameters or buffers."
    for trainer in (saved, loaded):
        subject.train(trainer, steps=2)
    if differ(*(seeded_logits(trainer.model.eval(), ids) for trainer in (saved, loaded))):
        return (
            "Training goes on differently after loading. Keep state in buffers or optimizer.state."
        )
    return None


def _grouped_flops(rows: Any, weights: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(rows) * int(weights[-1])


def flops(subject: TinyModel) -> str | None:
    model, ids = subject.randomized().train(), subject.ids("flops")
    unknown_to_torch = {torch.ops.aten._grouped_mm: _grouped_flops}
    # The CPU's fused attention would count as nothing.
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter,
        torch.no_grad(),  # or the chunked loss would compute its gradients too
    ):
        model(ids, subject.ids("targets"))
    counted, declared = counter.get_total_flops() / ids.numel(), cost_of(model).flops_per_token / 3
    if abs(counted - declared) > 0.01 * counted:
        return (
            f"A token's forward pass is declared as {declared:,.0f} FLOPs and counted as "
            f"{counted:,.0f}. Give a module with products of its own an own_flops(context) "
            "method, and declare(usage=...) a layer that tokens skip or repeat."
        )
    return None


def overfit(subject: TinyModel) -> str | None:
    loss = subject.train(subject.trainer(subject.fresh()), steps=40)
    if not math.isfinite(loss):
        return f"The loss on one batch is not finite within 40 steps. {_NOT_FINITE}"
    if loss >= math.log(TINY_VOCAB_SIZE) / 2:
        return (
            f"40 steps on one batch only reach a loss of {loss:.2f}. Look for a path that blocks "
            "or shrinks the gradient."
        )
    return None


def effect(subject: TinyModel) -> str | None:
    outputs = []
    for each in (subject, subject.without(subject.variant)):
        trainer = each.trainer(each.randomized())
        each.train(trainer, steps=6)
        outputs.append(seeded_logits(trainer.model.eval(), subject.ids("effect")))
    # A loss acts only through the gradient, and a light one would need many steps to show.
    tolerance = 1e-5 if subject.variant.slot == "loss" else 1e-3
    if torch.allclose(outputs[0], outputs[1], rtol=0, atol=tolerance):
        return (
            "After a few steps the model is the same as without this variant. Look for a result "
            "that is never used, or an override with the wrong name. If it acts only in longer "
            "windows or deeper models, pass --context or --layers."
        )
    return None


CHECKS: dict[str, Callable[[TinyModel], str | None]] = {
    "future": future,
    "other-rows": other_rows,
    "target": target,
    "combination": combination,
    "positions": positions,
    "cache": cache,
    "loss-rows": loss_rows,
    "gradients": gradients,
    "randomness": randomness,
    "initial-loss": start,
    "bf16": bf16,
    "reload": reload,
    "flops": flops,
    "overfit": overfit,
    "effect": effect,
}
