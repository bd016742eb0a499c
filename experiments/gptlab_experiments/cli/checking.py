"""The command that checks variants."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import App, Parameter

import gptlab
from gptlab.checks import SHAPE
from gptlab.config import Registry
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.flags import NO_COMMON, Common, flags_for, with_flags


def add_commands(app: App, registry: Registry) -> None:
    def check(
        *variants: Annotated[
            str,
            Parameter(
                help="NAME or SLOT=NAME. By default every outside variant, or all if there is none."
            ),
        ],
        flags: Any = None,
        common: Common = NO_COMMON,
    ) -> int:
        """Look for the bugs that fake a gain or waste a night."""
        findings = gptlab.check(*variants, plugins=common.plugins(), **common.settings(flags))
        passed = all(finding.status != "failed" for finding in findings)
        if common.json:
            printing.print_json({"passed": passed, "findings": [vars(f) for f in findings]})
        else:
            _print(findings)
        return 0 if passed else 1

    keys = [
        key for key, option in registry.options.items() if option.slot or key in registry.owners
    ]
    options = [registry.options[key] for key in [*keys, "bias"]]
    options += [dataclasses.replace(registry.options[key], default=SHAPE[key]) for key in SHAPE]
    app.command(with_flags(check, flags_for(options, registry)))


def _print(findings: Sequence[gptlab.Finding]) -> None:
    for variant in dict.fromkeys(finding.variant for finding in findings):
        own = [finding for finding in findings if finding.variant == variant]
        problems = [finding for finding in own if finding.status != "passed"]
        printing.print_text(f"{variant}: {len(own) - len(problems)} of {len(own)} checks passed")
        alike: dict[tuple[str, str], list[str]] = {}
        for finding in problems:
            alike.setdefault((finding.status, finding.message), []).append(finding.check)
        for (status, message), checks in alike.items():
            printing.print_text(f"  {status} {', '.join(checks)}: {message}")
