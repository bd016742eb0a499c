"""Whether an accelerator computes what the CPU does. Some give wrong numbers and no error."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptlab.checks.tiny_model import CPU, TINY_VOCAB_SIZE, TinyModel, fork_python_rng, reseed
from gptlab.config.registry import Registry
from gptlab.config.resolve import Config
from gptlab.data.batches import Batch
from gptlab.model.gpt import GPT
from gptlab.support.errors import GptlabError
from gptlab.training.machine import Machine
from gptlab.training.step import Trainer

_LEAST_ALLOWED = {"logits": 0.01, "gradients": 0.01, "updates": 0.05}
"""As shares of each. TF32 rounds by 0.001, and Muon updates in bf16 wherever a card has it."""
_TIMES_ROUNDING = 4
"""Past that, a device may be so many times as far from fp32 as the CPU is at its precision."""

_agreed: set[tuple[object, ...]] = set()


def require_correct_device(machine: Machine, config: Config, trains: bool = True) -> None:
    """In GPT-2, so that no plugin is to blame. The head size is the run's, as it picks kernels."""
    shape = config.model.width // config.model.heads, config.model.context
    if not machine.is_accelerator or (key := (machine, *shape, trains)) in _agreed:
        return
    if problem := faulty_device(machine, config.registry, *shape, trains):
        raise GptlabError(problem)
    _agreed.add(key)


def faulty_device(
    machine: Machine, registry: Registry, head_size: int, context: int, trains: bool = True
) -> str | None:
    width = 2 * min(head_size, 128)
    shape = {"layers": 1, "heads": 2, "width": width, "context": max(8, min(context, 32))}
    # Larger weights would saturate the softmax, whose rounding would then excuse any error.
    gpt2 = TinyModel(registry, shape, {}, registry.get("attn", "mha"), machine, noise=width**-0.5)
    try:
        problem = disagreement(gpt2, trains)
    except RuntimeError as error:  # as when this build has no kernels for the card
        cause = str(error).strip().partition("\n")[0]
        if re.search("out of memory|busy", cause):
            return f"{machine.device} has no room: {cause}\nFree it, or choose another --device."
        problem = f"It fails with: {cause}"
    in_full = "" if machine.precision == "fp32" else "try --precision fp32, "
    return problem and (
        f"{machine.device} cannot be trusted with a tiny GPT-2 in {machine.precision}, under torch "
        f"{torch.__version__}. {problem}\nInstall the latest torch that supports this device, "
        f"{in_full}or use --device cpu."
    )


class _Outcome(NamedTuple):
    results: dict[str, Tensor]
    fault: str | None
    """What is wrong whatever the CPU computes."""


def disagreement(subject: TinyModel, trains: bool = True) -> str | None:
    """Between one step on the subject's machine and on the CPU."""
    machine = subject.machine
    found = _outcome(subject, machine, trains, seed=1)
    if found.fault:
        return found.fault
    # With other draws, as a device has, so that a variant's own noise counts as rounding.
    rounded = _outcome(subject, dataclasses.replace(CPU, precision=machine.precision), trains, 2)
    for name, exact in _outcome(subject, CPU, trains, seed=3).results.items():
        error, rounding = (_distance(each.results[name], exact) for each in (found, rounded))
        if not error <= (allowed := max(_LEAST_ALLOWED[name], _TIMES_ROUNDING * rounding)):
            how = f"by {error:.1%}" if math.isfinite(error) else "in not being finite"
            return f"Its {name} differ from the CPU's {how}, where rounding explains {allowed:.1%}."
    return None


def _distance(found: Tensor, exact: Tensor) -> float:
    return float((found - exact).norm() / exact.norm().clamp(min=1e-30))


def _outcome(subject: TinyModel, machine: Machine, trains: bool, seed: int) -> _Outcome:
    with machine.active(), fork_python_rng():
        model, ids = subject.randomized().to(machine.device), subject.ids("device")
        # Validation runs without gradients, and may take other kernels for that.
        with torch.no_grad():
            results = {"logits": _logits(model.eval(), ids, machine)}
            leaks = _sees_the_future(model, ids, machine)
        if leaks or (trains and _sees_the_future(model.train(), ids, machine)):
            return _Outcome(results, "A token sees later ones, so its losses would be falsely low.")
        return _step(subject, machine, seed, results) if trains else _Outcome(results, None)


def _logits(model: GPT, ids: Tensor, machine: Machine) -> Tensor:
    reseed(0, machine)
    with machine.autocast():
        return model.logits(machine.to_device(ids)).detach().float().cpu()


def _sees_the_future(model: GPT, ids: Tensor, machine: Machine) -> bool:
    cut, other = ids.shape[1] // 4 | 1, ids.clone()  # odd, so inside any block of queries
    other[:, cut:] = (ids[:, cut:] + 1) % TINY_VOCAB_SIZE
    before, again, after = (_logits(model, each, machine)[:, cut - 1] for each in (ids, ids, other))
    return _distance(after, before) > max(_LEAST_ALLOWED["logits"], 2 * _distance(again, before))


def _step(subject: TinyModel, machine: Machine, seed: int, results: dict[str, Tensor]) -> _Outcome:
    trainer = Trainer(subject.randomized(), subject.config(), machine)
    batches = trainer.micro_batches(Batch.from_sequences(subject.ids("device")))
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = _joined(weights)

    def keep_gradients(_: Tensor) -> None:
        results["gradients"] = _joined([0 * w if w.grad is None else w.grad for w in weights])

    if machine.precision == "fp16":
        trainer.scaler = torch.amp.GradScaler(machine.device.type, init_scale=2.0**100)
        trainer.step(seed, batches, lr_scale=1)
        if not torch.equal(_joined(weights), before):
            return _Outcome(results, "A step whose gradients overflow is not skipped.")
        trainer.scaler.update(new_scale=64.0)
    trainer.step(seed, batches, lr_scale=1, before_clipping=keep_gradients)
    # Adam takes a whole step for a gradient that is mere rounding, so such steps count for little.
    updates = (_joined(weights) - before) * results["gradients"].abs()
    return _Outcome(results | {"updates": updates}, None)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])
