"""The command that checks variants."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import filterfalse

import gptlab
from gptlab.checks import TINY_SHAPE, TINY_VOCAB_SIZE
from gptlab.config import Option, Registry
from gptlab_experiments.catalog import is_file
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.command import Argument, Call, command


def _options(registry: Registry) -> Iterator[Option]:
    """Yield the flags of `check`: the variants and their options, the shape, and the device."""
    for key, option in registry.options.items():
        if key in TINY_SHAPE:
            yield dataclasses.replace(option, default=TINY_SHAPE[key])
        elif key == "vocab_size":
            size = "Set the size of the vocabulary, as a variant with a teacher may need."
            yield dataclasses.replace(option, default=TINY_VOCAB_SIZE, help=size)
        elif key == "device":
            compares = "Also compare a step there with the CPU's: auto, mps, cuda or cuda:N."
            yield dataclasses.replace(option, default=None, help=compares)
        elif option.slot or key in registry.owners or key in ("bias", "mix", "precision"):
            yield option


@command(
    Argument(
        "VARIANT",
        "NAME, SLOT=NAME, A+B or a .py file. By default your plugins', or else gptlab's own.",
        "*",
    ),
    options=_options,
    first=("plugin", "device"),
)
def check(call: Call) -> int:
    """Check variants for the bugs that fake a gain or waste a long run."""
    names, files = [*filterfalse(is_file, call.arguments)], filter(is_file, call.arguments)
    findings = gptlab.check(*names, plugins=[*call.plugins, *files], **call.settings())
    passed = all(finding.status != "failed" for finding in findings)
    call.show({"passed": passed, "findings": findings}, lambda _: _print_findings(findings))
    return 0 if passed else 1


def _print_findings(findings: Sequence[gptlab.Finding]) -> None:
    """Print how many checks each variant passed, and the message of each that it did not."""
    for variant in dict.fromkeys(finding.variant for finding in findings):
        results = [finding for finding in findings if finding.variant == variant]
        problems = [finding for finding in results if finding.status != "passed"]
        printing.print_text(
            f"{variant}: {len(results) - len(problems)} of {len(results)} checks passed"
        )
        checks_by_message: dict[tuple[str, str], list[str]] = {}
        for finding in problems:
            checks_by_message.setdefault((finding.status, finding.message), []).append(
                finding.check
            )
        for (status, message), checks in checks_by_message.items():
            printing.print_text(f"  {status} {', '.join(checks)}: {message}")
