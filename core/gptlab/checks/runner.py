"""Running every check on a variant."""

import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gptlab.checks.probes import CHECKS
from gptlab.checks.subject import CPU, TINY_SHAPE, VOCABULARY, Subject
from gptlab.config import Registry, Variant, flag, parse_layer
from gptlab.model import outline
from gptlab.plugins import Plugin, as_plugins, load_registry
from gptlab.support import GptlabError, unknown

LEAKS = ("future", "other-rows")
_ONLY_WARN = ("initial-loss", "overfit")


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
    """`run-exp check`. A variant is a record, a name or SLOT=NAME; `settings` are its options."""
    given = [variant for variant in variants if isinstance(variant, Variant)]
    registry = load_registry(plugins)
    if unloaded := [variant for variant in given if variant not in list(registry)]:
        registry = load_registry([*as_plugins(plugins), *unloaded])
    named = [found for name in variants if isinstance(name, str) for found in _find(name, registry)]
    subjects = [*given, *named] or foreign(registry, registry) or list(registry)
    options = parse_layer(settings, registry)
    used: set[str] = set()
    findings = []
    for variant in subjects:
        selected = registry.selected(options | {variant.slot: variant.name})
        own = {k: v for k, v in options.items() if registry.owners.get(k) in (None, *selected)}
        used |= own.keys()
        findings += check_variant(variant, registry, own | {variant.slot: variant.name})
    for key in options.keys() - used:
        raise GptlabError(f"{flag(key)} belongs to no variant that is being checked.")
    return findings


def _find(name: str, registry: Registry) -> list[Variant]:
    found = [v for v in registry if name in (v.name, f"{v.slot}={v.name}")]
    if not found:
        remedy = "\n".join(registry.failures)
        raise unknown("variant", name, dict.fromkeys(variant.name for variant in registry), remedy)
    return found


def foreign(variants: Iterable[Variant], registry: Registry) -> list[Variant]:
    """Those that did not come with gptlab."""
    return [variant for variant in variants if registry.origin(variant).name != "gptlab"]


def check_variant(
    variant: Variant,
    registry: Registry,
    choices: Mapping[str, Any],
    shapes: Sequence[Mapping[str, Any]] = ({},),
) -> list[Finding]:
    """In the first of `shapes`, each a change to the tiny one, that the variant can be built in."""
    without = {
        key: value
        for key, value in choices.items()
        if (registry.options[key].slot, value) != (variant.slot, variant.name)
    }
    remaining = registry.selected(without)
    without = {k: v for k, v in without.items() if registry.owners.get(k) in (None, *remaining)}
    subjects = [Subject(registry, TINY_SHAPE | dict(shape), choices, without) for shape in shapes]
    subject = next(filter(_can_be_built, subjects), subjects[-1])
    # GPT-2's own parts are what `effect` compares with.
    names = [name for name in CHECKS if name != "effect" or variant not in remaining]
    with CPU.active():
        subject.config()  # a mistake in the options is the caller's, not the variant's
        return [_run(name, subject, variant) for name in names]


def _can_be_built(subject: Subject) -> bool:
    try:
        outline(subject.config(), VOCABULARY)
    except Exception:
        return False
    return True


def _run(name: str, subject: Subject, variant: Variant) -> Finding:
    try:
        message = CHECKS[name](subject)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        home = str(subject.registry.origin(variant).path)
        frame = [frames[-1], *(f for f in frames if f.filename.startswith(home))][-1]
        message = f"It raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        return Finding(variant.name, name, "failed", message, raised=True)
    if message is None:
        return Finding(variant.name, name, "passed")
    return Finding(variant.name, name, "warning" if name in _ONLY_WARN else "failed", message)
