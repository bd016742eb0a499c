"""`run-exp check`: choosing the variants to check, and running every check on each."""

import dataclasses
import re
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch

from gptlab.checks.batches import DATA_CHECKS
from gptlab.checks.compatibility import check_modifiers
from gptlab.checks.device import disagreement, faulty_device
from gptlab.checks.leaks import TrainingLeakError
from gptlab.checks.suite import CHECKS
from gptlab.checks.tiny_model import (
    CPU,
    TINY_SHAPE,
    TINY_VOCAB_SIZE,
    CannotTellError,
    TinyModel,
    fork_python_rng,
)
from gptlab.config.choices import Choice, join_choices, parse_choices
from gptlab.config.options import flag, key_of, keys_of, parse_into
from gptlab.config.registry import Registry, Variant, is_modifier
from gptlab.config.resolve import parse_overrides
from gptlab.config.schema import SLOTS, DeviceConfig
from gptlab.plugins.load import Plugin, as_plugins, load_registry
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, unknown_name_error
from gptlab.training.machine import Machine
from gptlab.training.step import with_gradients

ONLY_WARN = ("positions", "initial-loss", "overfit")


@dataclass(frozen=True)
class Finding:
    """The result of one check on one variant."""

    variant: str
    check: str
    status: Literal["passed", "warning", "failed"]
    message: str = ""
    raised: bool = False
    """Whether the check could not finish, because the variant raised an exception."""
    only_in_training: bool = False
    """Whether it found a leak that evaluation does not have, so that validation is still honest."""


@with_gradients
def check(
    *variants: str | Variant, plugins: Iterable[Plugin] = (), **settings: Any
) -> list[Finding]:
    """Check variants for common bugs, as `run-exp check` does, and return the findings.

    A variant is a `Variant`, a name, `A+B` or `SLOT=NAME`. `settings` are flags.
    """
    given = [variant for variant in variants if isinstance(variant, Variant)]
    registry = load_registry(plugins)
    if unloaded := [variant for variant in given if variant not in list(registry)]:
        registry = load_registry([*as_plugins(plugins), *unloaded])
    options = parse_overrides(settings, registry)
    device_options = {key: options.pop(key) for key in keys_of(DeviceConfig) if key in options}
    machine = Machine.choose(parse_into(DeviceConfig, {"device": "cpu"} | device_options))
    tiny_models = [_tiny_model_for(registry, options, variant) for variant in given]
    for name in (name for name in variants if isinstance(name, str)):
        tiny_models += _tiny_models_named(name, registry, options)
    tiny_models = tiny_models or _default_tiny_models(registry, options)
    # A mistake in the options is the caller's, not the variant's.
    used = [
        variant
        for each in tiny_models
        for variant in each.config().variants + (each.variants_in_use() or [])
    ]
    unused = [key for key in options if registry.owners.get(key) not in (None, *used)]
    if unused:
        raise GptlabError(f"{flag(unused[0])} belongs to no variant that is being checked.")
    findings = [finding for tiny in tiny_models for finding in run_checks(tiny)]
    if device_options and not machine.is_accelerator:
        note("The device is the CPU, so there is nothing to compare with the CPU.")
    return findings + (_check_on_device(machine, tiny_models) if machine.is_accelerator else [])


def _check_on_device(machine: Machine, tiny_models: Sequence[TinyModel]) -> list[Finding]:
    """Compare each tiny model on an accelerator with the CPU, unless plain GPT-2 fails there."""
    name = str(machine.device)
    if problem := faulty_device(machine, tiny_models[0].registry, head_size=64, context=32):
        return [Finding(name, "device", "failed", problem)]
    moved = (dataclasses.replace(tiny, machine=machine) for tiny in tiny_models)
    return [
        Finding(name, "device", "passed"),
        *(_run_check("device", disagreement, s) for s in moved),
    ]


def _tiny_model_for(registry: Registry, options: Mapping[str, Any], variant: Variant) -> TinyModel:
    """Return a tiny model with `options`, in which `variant` is selected.

    A modifier is stacked on what `options` select for its slot. Any other variant replaces that.
    """
    slot = variant.slot
    choices = [*parse_choices(options[slot])] if slot in options else []
    if variant.name not in (choice.name for choice in choices):
        if not is_modifier(variant):
            choices = [c for c in choices if c.layers or is_modifier(registry.get(slot, c.name))]
        choices.append(Choice(variant.name))
    settings = {**options, slot: join_choices(*choices)}
    shape = {**TINY_SHAPE, "layers": _min_layers(settings)}
    vocab_size = settings.pop("vocab_size", None) or TINY_VOCAB_SIZE
    return TinyModel(registry, shape, settings, variant, vocab_size=vocab_size)


def _min_layers(settings: Mapping[str, Any]) -> int:
    """Return the fewest layers in which every `@` of the settings selects a layer.

    The number is even, for stacks that pair their layers.
    """
    choices = [
        choice for slot in SLOTS if settings.get(slot) for choice in parse_choices(settings[slot])
    ]
    depths = range(TINY_SHAPE["layers"], 65, 2)
    fitting = (n for n in depths if all(any(map(each.covers, range(n))) for each in choices))
    return next(fitting, depths[0])


def _tiny_models_named(
    text: str, registry: Registry, options: Mapping[str, Any]
) -> list[TinyModel]:
    """Return a tiny model for each variant that `text` names, such as `attn=gqa+window`."""
    slot, _, value = text.rpartition("=")
    names = [choice.name for choice in parse_choices(value)]
    slots = [s for s in SLOTS if key_of(slot) in (s, "") and all((s, n) in registry for n in names)]
    if not slots:
        known = dict.fromkeys(variant.name for variant in registry)
        wrong = next((name for name in names if name not in known), text)
        raise unknown_name_error("variant", wrong, known, "\n".join(registry.failures))
    return [
        _tiny_model_for(
            registry, {**options, **_stack_setting(slot, value)}, registry.get(slot, name)
        )
        for slot in slots
        for name in dict.fromkeys(names)
    ]


def _stack_setting(slot: str, value: str) -> dict[str, str]:
    """Return `{slot: value}` if `value` stacks variants or names layers, or else an empty dict."""
    return {slot: value} if "+" in value or "@" in value else {}


def _default_tiny_models(registry: Registry, options: Mapping[str, Any]) -> list[TinyModel]:
    """Return the tiny models to check when the user names no variant.

    They are for the user's plugins and the variants that `options` stack. If there are none, they
    are for every built-in variant that works with `options`.
    """
    stacked = [
        registry.get(slot, choice.name)
        for slot in SLOTS
        if _stack_setting(slot, options.get(slot) or "")
        for choice in parse_choices(options[slot])
    ]
    outside = [variant for variant in registry if registry.origin(variant).name != "gptlab"]
    if chosen := [*dict.fromkeys([*outside, *stacked])]:
        return [_tiny_model_for(registry, options, variant) for variant in chosen]
    tiny_models = [_tiny_model_for(registry, options, variant) for variant in registry]
    return [each for each in tiny_models if not (options and _is_refused(each))]


def _is_refused(tiny: TinyModel) -> bool:
    """Return whether the model can be built, but one of its modifiers does not fit its base."""
    with suppress(CannotTellError):
        return bool(tiny.variants_in_use() and check_modifiers(tiny.initialised()))
    return False


def run_checks(tiny: TinyModel, names: Collection[str] = CHECKS) -> list[Finding]:
    """Run the named checks on a tiny model, on the CPU, and return their findings."""
    # `effect` compares with the model without the variant. A default, or a variant that another
    # one builds, cannot be removed.
    without = tiny.without(tiny.variant)
    if "effect" in names and tiny.variant in (
        without.variants_in_use() or without.config().variants
    ):
        names = [name for name in names if name != "effect"]
    checks: Mapping[str, Any] = DATA_CHECKS.get(tiny.variant.slot, CHECKS)
    with CPU.active(), fork_python_rng(), torch.enable_grad():
        return [_run_check(name, checks[name], tiny) for name in names if name in checks]


def _run_check(
    name: str, check_function: Callable[[TinyModel], str | None], tiny: TinyModel
) -> Finding:
    """Run one check. An exception becomes a failed finding that names the plugin's line."""
    variant = tiny.variant
    try:
        message = check_function(tiny)
    except TrainingLeakError as leak:
        return Finding(variant.name, name, "warning", str(leak), only_in_training=True)
    except CannotTellError as reason:
        return Finding(variant.name, name, "warning", f"This check cannot tell. {reason}")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        plugin_files = {str(file) for v in tiny.registry for file in tiny.registry.origin(v).files}
        frame = [frames[-1], *(f for f in frames if f.filename in plugin_files)][-1]
        message = f"It raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        if re.search(rf"\b{TINY_VOCAB_SIZE}\b", str(error)):
            message += f"\nThe vocabulary has {tiny.vocab_size} tokens here. See --vocab-size."
        return Finding(variant.name, name, "failed", message, raised=True)
    if message is None:
        return Finding(variant.name, name, "passed")
    return Finding(variant.name, name, "warning" if name in ONLY_WARN else "failed", message)
