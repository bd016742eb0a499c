"""Running every check on a variant."""

import dataclasses
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gptlab.checks.compatibility import check_modifiers
from gptlab.checks.device import disagreement, faulty_device
from gptlab.checks.suite import CHECKS
from gptlab.checks.tiny_model import CPU, TINY_SHAPE, TinyModel, fork_python_rng
from gptlab.config.choices import Choice, join_choices, parse_choices
from gptlab.config.options import flag, key_of, keys_of, parse_into
from gptlab.config.registry import Registry, Variant, is_modifier
from gptlab.config.resolve import parse_overrides
from gptlab.config.schema import SLOTS, DeviceConfig
from gptlab.plugins.load import Plugin, as_plugins, load_registry
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, unknown_name_error
from gptlab.training.machine import Machine

ONLY_WARN = ("positions", "initial-loss", "overfit")


@dataclass(frozen=True)
class Finding:
    variant: str
    check: str
    status: Literal["passed", "warning", "failed"]
    message: str = ""
    raised: bool = False
    """Whether the check could not finish, because the variant raised an exception."""


def check(
    *variants: str | Variant, plugins: Iterable[Plugin] = (), **settings: Any
) -> list[Finding]:
    """`run-exp check`. A variant is a record, a name, A+B or SLOT=NAME. `settings` are flags."""
    given = [variant for variant in variants if isinstance(variant, Variant)]
    registry = load_registry(plugins)
    if unloaded := [variant for variant in given if variant not in list(registry)]:
        registry = load_registry([*as_plugins(plugins), *unloaded])
    options = parse_overrides(settings, registry)
    where = {key: options.pop(key) for key in keys_of(DeviceConfig) if key in options}
    machine = Machine.choose(parse_into(DeviceConfig, {"device": "cpu"} | where))
    subjects = [_subject(registry, options, variant) for variant in given]
    for name in (name for name in variants if isinstance(name, str)):
        subjects += _find(name, registry, options)
    subjects = subjects or _by_default(registry, options)
    # A mistake in the options is the caller's, not the variant's.
    used = [
        variant for each in subjects for variant in each.config().variants + (each.built() or [])
    ]
    for key in (key for key in options if registry.owners.get(key) not in (None, *used)):
        raise GptlabError(f"{flag(key)} belongs to no variant that is being checked.")
    findings = [finding for subject in subjects for finding in run_checks(subject)]
    if where and not machine.is_accelerator:
        note("The device is the CPU, so there is nothing to compare with the CPU.")
    return findings + (_on_device(machine, subjects) if machine.is_accelerator else [])


def _on_device(machine: Machine, subjects: Sequence[TinyModel]) -> list[Finding]:
    """No variant is blamed for what GPT-2 gets wrong there too."""
    name = str(machine.device)
    if problem := faulty_device(machine, subjects[0].registry, head_size=64, context=32):
        return [Finding(name, "device", "failed", problem)]
    moved = (dataclasses.replace(subject, machine=machine) for subject in subjects)
    return [Finding(name, "device", "passed"), *(_run("device", disagreement, s) for s in moved)]


def _subject(registry: Registry, options: Mapping[str, Any], variant: Variant) -> TinyModel:
    """It joins the stack that the flags give its slot, in the place of any rival."""
    slot = variant.slot
    choices = [*parse_choices(options[slot])] if slot in options else []
    if variant.name not in (choice.name for choice in choices):
        if not is_modifier(variant):
            choices = [c for c in choices if c.layers or is_modifier(registry.get(slot, c.name))]
        choices.append(Choice(variant.name))
    settings = {**options, slot: join_choices(*choices)}
    return TinyModel(registry, {**TINY_SHAPE, "layers": _depth(settings)}, settings, variant)


def _depth(settings: Mapping[str, Any]) -> int:
    """The least that has a layer for every choice. It is even, for stacks that pair layers."""
    choices = [
        choice for slot in SLOTS if slot in settings for choice in parse_choices(settings[slot])
    ]
    depths = range(TINY_SHAPE["layers"], 65, 2)
    fitting = (n for n in depths if all(any(map(each.covers, range(n))) for each in choices))
    return next(fitting, depths[0])


def _find(text: str, registry: Registry, options: Mapping[str, Any]) -> list[TinyModel]:
    slot, _, value = text.rpartition("=")
    names = [choice.name for choice in parse_choices(value)]
    slots = [s for s in SLOTS if key_of(slot) in (s, "") and all((s, n) in registry for n in names)]
    if not slots:
        known = dict.fromkeys(variant.name for variant in registry)
        wrong = next((name for name in names if name not in known), text)
        raise unknown_name_error("variant", wrong, known, "\n".join(registry.failures))
    return [
        _subject(registry, {**options, **_stack(slot, value)}, registry.get(slot, name))
        for slot in slots
        for name in dict.fromkeys(names)
    ]


def _stack(slot: str, value: str) -> dict[str, str]:
    """The setting, unless it is one plain name."""
    return {slot: value} if "+" in value or "@" in value else {}


def _by_default(registry: Registry, options: Mapping[str, Any]) -> list[TinyModel]:
    """The outside variants and those that the flags stack, or else all that the flags allow."""
    stacked = [
        registry.get(slot, choice.name)
        for slot in SLOTS
        if _stack(slot, options.get(slot, ""))
        for choice in parse_choices(options[slot])
    ]
    outside = [variant for variant in registry if registry.origin(variant).name != "gptlab"]
    if chosen := [*dict.fromkeys([*outside, *stacked])]:
        return [_subject(registry, options, variant) for variant in chosen]
    subjects = [_subject(registry, options, variant) for variant in registry]
    return [
        each
        for each in subjects
        if not (options and each.built() and check_modifiers(each.fresh()))
    ]


def run_checks(subject: TinyModel, names: Collection[str] = CHECKS) -> list[Finding]:
    # `effect` compares with the model less the variant, and a default or an inner one stays in it.
    less = subject.without(subject.variant)
    stays = "effect" in names and subject.variant in (less.built() or less.config().variants)
    with CPU.active(), fork_python_rng():
        return [_run(n, CHECKS[n], subject) for n in names if n != "effect" or not stays]


def _run(name: str, problem_of: Callable[[TinyModel], str | None], subject: TinyModel) -> Finding:
    variant = subject.variant
    try:
        message = problem_of(subject)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        homes = {str(file) for v in subject.registry for file in subject.registry.origin(v).files}
        frame = [frames[-1], *(f for f in frames if f.filename in homes)][-1]
        message = f"It raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        return Finding(variant.name, name, "failed", message, raised=True)
    if message is None:
        return Finding(variant.name, name, "passed")
    return Finding(variant.name, name, "warning" if name in ONLY_WARN else "failed", message)
