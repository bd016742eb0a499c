"""The checks that `run-exp check` runs. Each returns a message if it fails, or else None."""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointError
from torch.utils.flop_counter import FlopCounterMode

from gptlab.checks.compatibility import check_lr_multipliers, check_modifiers, check_position_used
from gptlab.checks.leaks import check_future, check_other_sequences, check_state, check_target
from gptlab.checks.tiny_model import (
    OWN_NOISE,
    CannotTellError,
    TinyModel,
    differ,
    reseed,
    seeded_logits,
)
from gptlab.model.cache import Cache
from gptlab.model.cost import forward_flops
from gptlab.model.gpt import GPT
from gptlab.model.roles import parameter_slices
from gptlab.model.slots import Extras
from gptlab.storage.checkpoint import load_checkpoint, save_checkpoint
from gptlab.support.errors import short_list
from gptlab.support.seeds import generator_for
from gptlab.training.evaluate import initial_loss
from gptlab.training.progress import Progress
from gptlab.training.step import Trainer, total_loss

_NOT_FINITE = "Look for a root, a logarithm or a division at zero, or a query that sees no key."


def check_combination(tiny: TinyModel) -> str | None:
    """Return what is wrong if one of the model's variants ignores or breaks another."""
    return (
        check_modifiers(tiny.randomized())
        or check_lr_multipliers(tiny)
        or check_position_used(tiny.randomized())
    )


def check_positions(tiny: TinyModel) -> str | None:
    """Return what is wrong if the attention would ignore a rotation or a bias from --pos."""
    if check_position_used(tiny.randomized()):
        raise CannotTellError("The model already ignores its own --pos.")
    return check_position_used(tiny.randomized(), ("transform", "bias"))


@torch.no_grad()
def check_cache(tiny: TinyModel) -> str | None:
    """Return what is wrong if decoding with the KV cache gives other logits than one full pass."""
    model, ids, store = tiny.randomized().eval(), tiny.ids("cache"), Cache(tiny.context)
    cuts = [5, 6, 9, 10] if tiny.context > 10 else [1, 3]
    chunks = [chunk for chunk in ids.tensor_split(cuts, dim=1) if chunk.numel()]
    if len(chunks) < 2:
        raise CannotTellError("It needs a --context of at least 2.")
    if differ(torch.cat([model.logits(chunk, store) for chunk in chunks], 1), model.logits(ids)):
        return (
            "Decoding in chunks differs from the full pass. Pass what later tokens need through "
            "context.remember or context.state, take positions from context.positions, and do not "
            "use is_causal after a past."
        )
    return None


@torch.no_grad()
def check_loss_rows(tiny: TinyModel) -> str | None:
    """Return what is wrong if the loss changes when its logits are passed in chunks."""
    targets = tiny.ids("targets").flatten()
    logits = torch.randn(len(targets), tiny.vocab_size, generator=generator_for("check", "logits"))
    logits[: len(logits) // 2] *= 3

    def mean_loss(rows: slice) -> Tensor:
        """Return the total training loss of some rows of the logits."""
        reseed(0)
        output = Extras().attach(
            tiny.randomized().loss(logits[rows].clone(), targets[rows].clone())
        )
        total: Tensor = sum(output.losses.values(), output.value.mean())
        return total

    halves = slice(len(logits) // 2), slice(len(logits) // 2, None)
    if differ(mean_loss(slice(None)), (mean_loss(halves[0]) + mean_loss(halves[1])) / 2):
        return (
            "A token's loss depends on other tokens, or on chance, and on a CPU the loss gets only "
            "a few tokens at a time. For the whole batch, use prediction.logits in a modifier's "
            "on_prediction."
        )
    return None


def _backward(model: GPT, tiny: TinyModel, key: str = "inputs") -> Tensor:
    """Run a forward and a backward pass on the random tokens of `key`, and return the loss."""
    output = model.train()(tiny.ids(key, batch_size=16), tiny.ids("targets", batch_size=16))
    total = total_loss(output)
    total.backward()
    return total


def check_gradients(tiny: TinyModel) -> str | None:
    """Return what is wrong if a parameter's gradient is not finite, or is always zero."""
    reached: set[str] = set()
    # One pass may leave a layer out by chance, and one router may never choose an expert.
    for attempt in range(32):
        # And a weight may be used in only a part of the run.
        model = tiny.randomized(attempt, done=1 - attempt / 32, seed=attempt)
        reseed(attempt)
        _backward(model, tiny, f"inputs {attempt}")
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = {name: p.grad for name, p in weights.items() if p.grad is not None}
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            return f"A gradient is not finite. {_NOT_FINITE}"
        reached |= {name for name, gradient in gradients.items() if gradient.any()}
        dead = [name for name in weights if name not in reached]
        if not dead:
            return None
    experts = {getattr(p.module, p.name) for p in parameter_slices(model) if p.role.usage < 1}
    used = {weights[name] for name in weights.keys() & reached}
    if experts & used and all(weights[name] in experts for name in dead):
        raise CannotTellError(f"No token was sent to {short_list(dead, 3)}.")
    return (
        f"No gradient reaches {short_list(dead, 3)}. Look for an unused layer, a detach or argmax. "
        "Freeze a weight that should not train with requires_grad_(False)."
    )


def check_checkpointing(tiny: TinyModel) -> str | None:
    """Return what is wrong if activation checkpointing changes the gradients or the state."""

    def outcome(recomputes: bool) -> Tensor:
        """Return the gradients of one pass, the buffers after it, and the next pass's logits."""
        model = tiny.randomized(dropout=0.1)
        model.recompute_activations = recomputes
        reseed(0)
        _backward(model, tiny)
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        model.recompute_activations = False
        tensors = [*gradients, *model.buffers(), seeded_logits(model, tiny.ids("next"))]
        # Compressed, so that a large buffer cannot hide a change in a small gradient.
        return torch.cat([tensor.flatten().real.float().asinh() for tensor in tensors])

    plain = outcome(recomputes=False)
    with suppress(CheckpointError):
        recomputed = outcome(recomputes=True)
        if plain.shape == recomputed.shape and not differ(plain, recomputed, tolerance=1e-5):
            return None
    if differ(plain, outcome(recomputes=False), tolerance=1e-5):
        raise CannotTellError(OWN_NOISE)
    return (
        "Under --activation-checkpointing, which runs each block twice, it fails or trains "
        "differently. Change no state in forward, and draw noise from torch's default generator."
    )


def check_randomness(tiny: TinyModel) -> str | None:
    """Return what is wrong if the model's output in evaluation mode depends on the random seed."""
    model, ids = tiny.randomized(dropout=0.1).eval(), tiny.ids("randomness")
    first, *others = (seeded_logits(model, ids, seed) for seed in range(4))
    if any(differ(first, other, tolerance=0) for other in others):
        return (
            "Evaluation gives different outputs each time. Make dropout and noise depend on "
            "self.training; scaled_dot_product_attention applies dropout_p in any mode."
        )
    return None


def check_initial_loss(tiny: TinyModel) -> str | None:
    """Return what is wrong if the untrained model's loss is far from ln(vocabulary size)."""
    loss, uniform = initial_loss(tiny.initialised()), math.log(tiny.vocab_size)
    if not abs(loss - uniform) < 0.3:
        return (
            f"The untrained loss is {loss:.2f}, not near ln(vocabulary) = {uniform:.2f}. "
            "Look at the scale of initial weights and of the last norm's output."
        )
    return None


def check_bf16(tiny: TinyModel) -> str | None:
    """Return what is wrong if the loss or a gradient is not finite under bf16 autocast."""
    model = tiny.randomized()
    with torch.autocast("cpu", torch.bfloat16):
        total = _backward(model, tiny)
    values = [total, *(p.grad for p in model.parameters() if p.grad is not None)]
    if not all(value.isfinite().all() for value in values):
        return (
            "The loss or a gradient is not finite in bf16. Compute exponentials, logarithms and "
            "divisions in fp32, with an epsilon that survives rounding."
        )
    return None


def check_reload(tiny: TinyModel) -> str | None:
    """Return what is wrong if a checkpoint does not restore the model or its training exactly."""
    ids = tiny.ids("reload")
    steps = 12 if tiny.config().has_plugins else 2  # some state is used only every few steps
    saved, loaded = (tiny.trainer(tiny.randomized(seed=seed), steps) for seed in (0, 1))
    tiny.train(saved)
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder, "checkpoint"), saved, Progress(steps))
        load_checkpoint(Path(folder, "checkpoint"), loaded)
    if differ(_evaluated_logits(saved, ids), _evaluated_logits(loaded, ids)):
        return "Saving and loading changes the outputs. Keep all state in parameters or buffers."
    for trainer in (saved, loaded):
        tiny.train(trainer)
    if differ(_evaluated_logits(saved, ids), _evaluated_logits(loaded, ids)):
        return (
            "Training goes on differently after loading. Keep state in buffers, optimizer.state or "
            "update.state."
        )
    return None


def _evaluated_logits(trainer: Trainer, ids: Tensor) -> Tensor:
    """Return the logits for `ids` under the weights that validation would use."""
    with trainer.modes.evaluating():
        return seeded_logits(trainer.model.eval(), ids)


def _grouped_flops(rows: Any, weights: Any, *_: Any, **__: Any) -> int:
    """Return the FLOPs of a grouped matrix product, given the shapes of its two operands."""
    return 2 * math.prod(rows) * int(weights[-1])


def check_flops(tiny: TinyModel) -> str | None:
    """Return what is wrong if the model's declared FLOPs differ from those that torch counts."""
    model, ids = tiny.randomized().train(), tiny.ids("flops")
    model.requires_grad_(False)  # torch's counter fails if a module is given a view of a weight

    def count(copies: int) -> float:
        """Count the FLOPs of a pass over `copies` of the ids, for each token of one copy."""
        unknown_to_torch = {torch.ops.aten._grouped_mm: _grouped_flops}
        reseed(0)
        # The CPU's fused attention would count as nothing.
        with (
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter,
            torch.no_grad(),  # or the chunked loss would compute its gradients too
        ):
            model(ids.repeat(copies, 1), tiny.ids("targets").repeat(copies, 1))
        return float(counter.get_total_flops() / ids.numel())

    counted, declared = count(1), forward_flops(model)
    if abs(counted - declared) > 0.01 * counted:
        counted = count(2) - counted  # without products of weights alone, which no token pays for
    if abs(counted - declared) > 0.01 * counted:
        return (
            f"A token's forward pass is declared as {declared:,.0f} FLOPs and counted as "
            f"{counted:,.0f}. Give a module with products of its own an own_flops(context) "
            "method, and declare(usage=...) a layer that tokens skip or repeat."
        )
    return None


def check_overfit(tiny: TinyModel) -> str | None:
    """Return what is wrong if the model cannot overfit one batch in 40 steps."""
    loss = tiny.train(tiny.trainer(tiny.initialised(), steps=40))
    if not math.isfinite(loss):
        return f"The loss on one batch is not finite within 40 steps. {_NOT_FINITE}"
    if loss >= math.log(tiny.vocab_size) / 2:
        return (
            f"40 steps on one batch only reach a loss of {loss:.2f}. Look for a path that blocks "
            "or shrinks the gradient."
        )
    return None


def check_effect(tiny: TinyModel) -> str | None:
    """Return what is wrong if a few steps give the same model with the variant as without."""

    def trained_logits(each: TinyModel) -> Tensor:
        """Return a model's logits after a few steps."""
        reseed(0)
        trainer = each.trainer(each.randomized(), steps=6)
        each.train(trainer)
        return _evaluated_logits(trainer, tiny.ids("effect"))

    logits, without = trained_logits(tiny), tiny.without(tiny.variant)
    if not without.runs():
        raise CannotTellError("The model cannot run without this variant.")
    # A loss acts only through the gradient, and a light one would need many steps to show.
    tolerance = 1e-5 if tiny.variant.slot == "loss" else 1e-3
    if tiny.config().has_plugins and differ(logits, trained_logits(tiny), tolerance=tolerance):
        raise CannotTellError(OWN_NOISE)
    if torch.allclose(logits, trained_logits(without), rtol=0, atol=tolerance):
        return (
            "After a few steps the model is the same as without this variant. Look for a result "
            "that is never used, or an override with the wrong name. If it acts only in longer "
            "sequences, deeper models or on some ids, pass --context, --layers or --vocab-size. If "
            "it acts only past a threshold or after 6 steps, check it with those lowered."
        )
    return None


CHECKS: dict[str, Callable[[TinyModel], str | None]] = {
    "future": check_future,
    "other-rows": check_other_sequences,
    "target": check_target,
    "state": check_state,
    "combination": check_combination,
    "positions": check_positions,
    "cache": check_cache,
    "loss-rows": check_loss_rows,
    "gradients": check_gradients,
    "checkpointing": check_checkpointing,
    "randomness": check_randomness,
    "initial-loss": check_initial_loss,
    "bf16": check_bf16,
    "reload": check_reload,
    "flops": check_flops,
    "overfit": check_overfit,
    "effect": check_effect,
}
