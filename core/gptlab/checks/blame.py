"""Finding which of a model's variants are at fault when a check of the whole model fails."""

import dataclasses
from collections.abc import Sequence

from gptlab.checks.runner import Finding, run_checks
from gptlab.checks.tiny_model import TinyModel
from gptlab.config.registry import Variant


def blamed_findings(name: str, tiny: TinyModel, suspects: Sequence[Variant]) -> list[Finding]:
    """Run the check `name`. Unless it passes, return a finding for each suspect that is to blame.

    The culprits are then taken out and the check is run again, since there may be a second fault.
    """
    findings: list[Finding] = []
    while (found := _run(name, tiny)).status != "passed" and not (findings and found.raised):
        culprits = _culprits(found, tiny, suspects)
        if not culprits:
            return findings or [dataclasses.replace(found, variant="the model")]
        findings += [dataclasses.replace(found, variant=variant.name) for variant in culprits]
        suspects = [variant for variant in suspects if variant not in culprits]
        for variant in culprits:
            tiny = tiny.without(variant)
    return findings


def _run(name: str, tiny: TinyModel) -> Finding:
    return run_checks(tiny, [name])[0]


def _culprits(found: Finding, tiny: TinyModel, suspects: Sequence[Variant]) -> list[Variant]:
    """Take out each suspect without which the check fails in the same way, and return the rest.

    If a plugin fails only together with a built-in variant, the plugin alone is returned.
    """
    needed = []
    for variant in suspects:
        if _is_same_failure(found, _run(found.check, tiny.without(variant))):
            tiny = tiny.without(variant)
        else:
            needed.append(variant)
    return [each for each in needed if not tiny.registry.origin(each).is_builtin] or needed


def _is_same_failure(first: Finding, second: Finding) -> bool:
    """Return whether two findings have one status, and any exception comes from one line."""
    places = [each.raised and each.message.partition(": ")[0] for each in (first, second)]
    kinds = [(each.status, each.only_in_training) for each in (first, second)]
    return kinds[0] == kinds[1] and places[0] == places[1]
