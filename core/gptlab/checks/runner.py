"""Running every check on a variant."""

import random
import traceback
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gptlab.checks.probes import CHECKS
from gptlab.checks.subject import CPU, TINY_SHAPE, Subject
from gptlab.config.layers import parse_layer
from gptlab.config.options import flag
from gptlab.config.variants import Registry, Variant
from gptlab.plugins.load import Plugin, as_plugins, load_registry
from gptlab.support.errors import GptlabError, unknown

ONLY_WARN = ("initial-loss", "overfit")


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
    outside = [variant for variant in registry if registry.origin(variant).name != "gptlab"]
    variants_to_check = [*given, *named] or outside or list(registry)
    options = parse_layer(settings, registry)
    subjects = [
        Subject(registry, TINY_SHAPE, options | {v.slot: v.name}, v) for v in variants_to_check
    ]
    # A mistake in the options is the caller's, not the variant's.
    used = [
        variant for each in subjects for variant in each.config().variants + (each.built() or [])
    ]
    for key in (key for key in options if registry.owners.get(key) not in (None, *used)):
        raise GptlabError(f"{flag(key)} belongs to no variant that is being checked.")
    return [finding for subject in subjects for finding in run_checks(subject)]


def _find(name: str, registry: Registry) -> list[Variant]:
    found = [v for v in registry if name in (v.name, f"{v.slot}={v.name}")]
    if not found:
        remedy = "\n".join(registry.failures)
        raise unknown("variant", name, dict.fromkeys(variant.name for variant in registry), remedy)
    return found


def run_checks(subject: Subject, names: Collection[str] = CHECKS) -> list[Finding]:
    # `effect` compares with the model less the variant, and a default or an inner one stays in it.
    less = subject.without(subject.variant)
    stays = "effect" in names and subject.variant in (less.built() or less.config().variants)
    with CPU.active(), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())  # the checks reseed these too
        stack.callback(np.random.set_state, np.random.get_state())
        return [_run(name, subject) for name in names if name != "effect" or not stays]


def _run(name: str, subject: Subject) -> Finding:
    variant = subject.variant
    try:
        message = CHECKS[name](subject)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        homes = {str(file) for v in subject.registry for file in subject.registry.origin(v).files}
        frame = [frames[-1], *(f for f in frames if f.filename in homes)][-1]
        message = f"It raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        return Finding(variant.name, name, "failed", message, raised=True)
    if message is None:
        return Finding(variant.name, name, "passed")
    return Finding(variant.name, name, "warning" if name in ONLY_WARN else "failed", message)
