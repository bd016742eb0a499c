"""Checking that an accelerator computes what the CPU does. Some are wrong without any error."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptlab.checks.tiny_model import CPU, TinyModel, fork_python_rng, reseed
from gptlab.config.registry import Registry
from gptlab.config.resolve import Config
from gptlab.data.batches import Batch
from gptlab.model.gpt import GPT
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, first_line
from gptlab.training.machine import Machine
from gptlab.training.step import Trainer

_MIN_TOLERANCE = {"logits": 0.01, "gradients": 0.01, "updates": 0.05}
"""Relative errors. TF32 rounds by 0.001, and Muon updates in bf16 wherever a card has it."""
_GROSS_TOLERANCE = {"logits": 0.2, "gradients": 0.2, "updates": math.inf}
"""The relative errors allowed with a run's variants, where rounding may pick another expert."""
_ROUNDING_FACTOR = 4
"""A device's error against fp32 may be this many times the CPU's at the same precision."""

_verified: set[tuple[object, ...]] = set()


def require_correct_device(machine: Machine, config: Config, trains: bool = True) -> None:
    """Raise if the machine's accelerator computes a tiny GPT-2 wrongly. A pass is remembered.

    Plain GPT-2 is used so that no plugin is to blame, but with the run's head size, since that
    selects the kernels.
    """
    shape = config.model.width // config.model.heads, config.model.context
    key = (machine, *shape, trains)
    if not machine.is_accelerator or key in _verified:
        return
    if problem := faulty_device(machine, config.registry, *shape, trains):
        raise GptlabError(problem)
    _verified.add(key)


def faulty_device(
    machine: Machine, registry: Registry, head_size: int, context: int, trains: bool = True
) -> str | None:
    """Run a tiny GPT-2 on the machine, and return what is wrong with its results, or None.

    With `trains`, an optimizer step is checked as well as the forward pass.
    """
    width = 2 * min(head_size, 128)
    shape = {"layers": 1, "heads": 2, "width": width, "context": max(8, min(context, 32))}
    # Larger weights would saturate the softmax, whose rounding would then excuse any error.
    gpt2 = TinyModel(registry, shape, {}, registry.get("attn", "mha"), machine, noise=width**-0.5)
    try:
        problem = disagreement(gpt2, trains)
    except RuntimeError as error:  # as when this build has no kernels for the card
        cause = first_line(error)
        if re.search("out of memory|busy", cause):
            return f"{machine.device} has no room: {cause}\nFree it, or choose another --device."
        problem = f"It fails with: {cause}"
    in_full = "" if machine.precision == "fp32" else "try --precision fp32, "
    return problem and (
        f"{machine.device} cannot be trusted with a tiny GPT-2 in {machine.precision}, under torch "
        f"{torch.__version__}. {problem}\nInstall the latest torch that supports this device, "
        f"{in_full}or use --device cpu."
    )


def require_correct_variants(tiny: TinyModel) -> None:
    """Raise if a tiny model with a run's variants is far off on its device. A pass is remembered.

    Masks, shared heads and experts select kernels that plain GPT-2 never calls.
    """
    machine, problem = tiny.machine, None
    key = machine, repr(tiny.shape), repr(tiny.choices)
    if key in _verified:
        return
    try:
        problem = disagreement(tiny, min_tolerance=_GROSS_TOLERANCE)
        if problem and _compute(tiny, CPU, trains=True, seed=1).fault:
            problem = None  # a leak of the variant's own, which `find_leaks` reports
    except Exception as error:  # if the run raises it too, that shows the variant's own traceback
        cause = first_line(error)
        note(f"warning: The variants could not be checked on {machine.device}: {cause}")
    if problem:
        raise GptlabError(
            f"{machine.device} computes plain GPT-2 correctly in {machine.precision}, but not a "
            f"tiny model with this run's variants, under torch {torch.__version__}. {problem}\n"
            f"`run-exp check NAME --device {machine.device}` tries one variant. Install the "
            "latest torch, try another --precision, or use --device cpu."
        )
    _verified.add(key)


class _Outcome(NamedTuple):
    """The logits, gradients and weight updates that one device computed for a tiny model."""

    results: dict[str, Tensor]
    fault: str | None
    """A problem that shows without comparing with the CPU."""


def disagreement(
    tiny: TinyModel, trains: bool = True, min_tolerance: Mapping[str, float] = _MIN_TOLERANCE
) -> str | None:
    """Return how the tiny model's results on its device differ from the CPU's, beyond rounding."""
    machine = tiny.machine
    found = _compute(tiny, machine, trains, seed=1)
    if found.fault:
        return found.fault
    # With other random draws, as a device has, so that a variant's own noise counts as rounding.
    rounded = _compute(tiny, dataclasses.replace(CPU, precision=machine.precision), trains, 2)
    for name, exact in _compute(tiny, CPU, trains, seed=3).results.items():
        error, rounding = (_relative_error(each.results[name], exact) for each in (found, rounded))
        allowed = max(min_tolerance[name], _ROUNDING_FACTOR * rounding)
        if not error <= allowed:  # true of NaN too
            how = f"by {error:.1%}" if math.isfinite(error) else "in not being finite"
            return f"Its {name} differ from the CPU's {how}, where rounding explains {allowed:.1%}."
    return None


def _relative_error(found: Tensor, exact: Tensor) -> float:
    """Return the norm of `found - exact`, divided by the norm of `exact`."""
    return float((found - exact).norm() / exact.norm().clamp(min=1e-30))


def _compute(tiny: TinyModel, machine: Machine, trains: bool, seed: int) -> _Outcome:
    """Compute the tiny model's logits on `machine`, and if `trains` one training step too."""
    with machine.active(), fork_python_rng():
        model, ids = tiny.randomized().to(machine.device), tiny.ids("device")
        # Validation runs without gradients, and may take other kernels for that.
        with torch.no_grad():
            results = {"logits": _logits(model.eval(), ids, machine)}
            leaks = _sees_the_future(model, ids, machine)
        if trains and not leaks and _sees_the_future(model.train(), ids, machine):
            # That may be the variant's design, as in mixture-of-depths. The CPU then agrees.
            leaks = machine.is_accelerator and not _sees_the_future(tiny.randomized(), ids, CPU)
        if leaks:
            return _Outcome(results, "A token sees later ones, so its losses would be falsely low.")
        return (
            _with_training_step(tiny, machine, seed, results) if trains else _Outcome(results, None)
        )


def _logits(model: GPT, ids: Tensor, machine: Machine) -> Tensor:
    """Return the model's logits at the machine's precision, as fp32 on the CPU."""
    reseed(0, machine)
    with machine.autocast():
        return model.logits(machine.to_device(ids)).detach().float().cpu()


def _sees_the_future(model: GPT, ids: Tensor, machine: Machine) -> bool:
    """Return whether changing later tokens changes the logits at an earlier position."""
    cut, other = ids.shape[1] // 4 | 1, ids.clone()  # odd, so inside any block of queries
    other[:, cut:] = (ids[:, cut:] + 1) % model.spec.vocab_size
    before, again, after = (_logits(model, each, machine)[:, cut - 1] for each in (ids, ids, other))
    return _relative_error(after, before) > max(
        _MIN_TOLERANCE["logits"], 2 * _relative_error(again, before)
    )


def _with_training_step(
    tiny: TinyModel, machine: Machine, seed: int, results: dict[str, Tensor]
) -> _Outcome:
    """Take one optimizer step on `machine`, and add its gradients and updates to `results`."""
    trainer = Trainer(tiny.randomized(), tiny.config(), machine)
    batches = trainer.micro_batches(Batch.from_sequences(tiny.ids("device")))
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = _flatten(weights)

    def keep_gradients(_: Tensor) -> None:
        """Copy the gradients into `results`, before they are clipped."""
        results["gradients"] = _flatten([0 * w if w.grad is None else w.grad for w in weights])

    if machine.precision == "fp16":
        trainer.scaler = torch.amp.GradScaler(machine.device.type, init_scale=2.0**100)
        trainer.step(seed, batches, lr_scale=1)
        if not torch.equal(_flatten(weights), before):
            return _Outcome(results, "A step whose gradients overflow is not skipped.")
        trainer.scaler.update(new_scale=64.0)
    trainer.step(seed, batches, lr_scale=1, before_clipping=keep_gradients)
    # Adam takes a whole step for a gradient that is mere rounding, so such steps count for little.
    updates = (_flatten(weights) - before) * results["gradients"].abs()
    return _Outcome(results | {"updates": updates}, None)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors into one flat fp32 tensor on the CPU."""
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])
