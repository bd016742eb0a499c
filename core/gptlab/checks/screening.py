"""Checking the variants of a config as it has them, once for each version of their source."""

import dataclasses
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from gptlab.checks.compatibility import (
    check_lr_multipliers,
    check_modifiers,
    check_position_used,
    check_tied_embeddings,
    needs_compatibility_check,
)
from gptlab.checks.runner import ONLY_WARN, Finding, run_checks
from gptlab.checks.suite import CHECKS
from gptlab.checks.tiny_model import CPU, TinyModel, fork_python_rng
from gptlab.config.options import keys_of
from gptlab.config.registry import Variant
from gptlab.config.resolve import Config
from gptlab.config.schema import FULL_LR_MAX_WIDTH, SHAPE, ModelConfig
from gptlab.model.build import build_meta_model
from gptlab.model.gpt import GPT
from gptlab.plugins.provenance import code_fingerprints, core_origin
from gptlab.support.console import note
from gptlab.support.errors import GptlabError
from gptlab.support.files import cache_dir, file_hash, fingerprint, read_dataclass, write_record
from gptlab.training.optim import lr_multipliers

LEAKS = ("future", "other-rows", "target")
FAULTS = tuple(name for name in CHECKS if name not in (*LEAKS, *ONLY_WARN))


@dataclass(frozen=True)
class _Cached:
    failed: list[Finding]


def screen(config: Config, checks: Sequence[str], again: bool = False) -> list[Finding]:
    """Those of `checks` that fail."""
    (subject, *further), code = _subjects(config), code_fingerprints(config)
    own_code = [file_hash(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    tried = [each.shape for each in (subject, *further)]
    key = fingerprint(checks, code, tried, subject.choices, own_code, torch.__version__)
    path, is_lasting = cache_dir() / "screened" / f"{key}.json", None not in code.values()
    if is_lasting and not again:
        with suppress(GptlabError):  # absent, or damaged since
            return read_dataclass(_Cached, path).failed
    suspects = [v for v in config.variants if config.registry.origin(v) != core_origin()]
    names = ", ".join(variant.name for variant in suspects) or "the model"
    note(f"Checking {names} for {'leaks' if checks == LEAKS else 'other faults'}.")
    failed = [f for name in checks if name != "effect" for f in _failures(name, subject, suspects)]
    if "effect" in checks:
        failed += [f for variant in suspects for f in _idle(variant, [subject, *further])]
    for each, name in itertools.product(further, checks if checks == LEAKS else ()):
        failed = failed or [f for f in _failures(name, each, suspects) if not f.raised]
    if is_lasting and not any(finding.raised for finding in failed):
        with suppress(GptlabError):  # it is only a saving
            write_record(path, _Cached(failed))
    return failed


def _subjects(config: Config) -> list[TinyModel]:
    """Small models with all its choices: a leak may lie behind one option, or need two variants."""
    settings, registry = config.settings, config.registry
    model_keys = set(keys_of(ModelConfig)) - {*SHAPE, "dropout"}
    choices = {
        key: value
        for key, value in settings.items()
        if key in model_keys or key in registry.owners or registry.options[key].slot
    }
    own = {key: settings[key] for key in SHAPE}
    short = own | {"layers": min(own["layers"], 4), "context": max(4, min(own["context"], 256))}
    # With its own heads, for which options such as the K/V heads were chosen.
    narrow = short | {"width": 8 * own["heads"]}
    shapes = [narrow, narrow | {"layers": own["layers"]}, short, own]
    subjects = [TinyModel(registry, shape, choices, config.variants[0]) for shape in shapes]
    # Unless a variant cannot be built so small, or comes only in a deeper model.
    subject = next((s for s in subjects if s.built() == config.variants), subjects[-1])
    # A leak may lie only in a deep layer or far into the window. Both at once would be slow.
    deep = {"layers": own["layers"], "context": min(short["context"], 32)}
    long = {"layers": min(own["layers"], 2), "context": min(own["context"], 1024)}
    further = [
        dataclasses.replace(subject, shape={**subject.shape, **shape})
        for shape in (deep, long)
        if any(shape[key] > subject.shape[key] for key in shape)
    ]
    return [subject, *further]


def _idle(variant: Variant, subjects: Sequence[TinyModel]) -> list[Finding]:
    """It may act only in a deep layer, or far into the window, so every shape is tried."""
    failed: list[Finding] = []
    for subject in (each for each in subjects if each is subjects[0] or each.built()):
        found = run_checks(dataclasses.replace(subject, variant=variant), ["effect"])
        if all(finding.status == "passed" for finding in found):
            return []
        failed = failed or found
    return failed


def _failures(name: str, subject: TinyModel, suspects: Sequence[Variant]) -> list[Finding]:
    def failed(subject: TinyModel) -> list[Finding]:
        return [finding for finding in run_checks(subject, [name]) if finding.status == "failed"]

    # Each of these checks looks at the whole model, so blame those without which it passes.
    found = failed(subject)
    guilty = [v for v in suspects if found and not failed(subject.without(v))]
    names = [variant.name for variant in guilty or suspects] or ["gptlab's own GPT-2"]
    return [dataclasses.replace(finding, variant=name) for finding in found for name in names]


def require_compatible(config: Config) -> None:
    """Before a run, in a small model. Ignored positions only warn, as a release trains them."""
    shapes = build_meta_model(config, vocab_size=2)
    for doubt in _doubts(config, shapes):
        note(f"Warning: {doubt}.")
    if not needs_compatibility_check(shapes):
        return
    subject = _subjects(config)[0]
    with CPU.active(), fork_python_rng():
        if problem := check_modifiers(subject.randomized()) or check_lr_multipliers(subject):
            raise GptlabError(problem)
        if problem := check_position_used(subject.randomized()):
            note(f"Warning: {problem} A study would refuse this arm.")


def config_warnings(config: Config) -> list[str]:
    """What a config does beyond what it says."""
    return _doubts(config, build_meta_model(config, vocab_size=2))


def _doubts(config: Config, shapes: GPT) -> list[str]:
    found = [*filter(None, [check_tied_embeddings(shapes)])]
    has_fallen = config.given.get("lr") is None and config.model.width > FULL_LR_MAX_WIDTH
    if has_fallen and {*lr_multipliers(shapes).values()} != {1}:
        found.append(
            f"--init {config.model.init} sets rates of its own, on top of a default --lr that "
            "falls with the width (pass --lr)"
        )
    return found


def find_leaks(config: Config) -> list[str] | None:
    """The variants through which a token sees what it must predict. None if that is unknown."""
    failed = screen(config, LEAKS)
    leaks = [*dict.fromkeys(finding.variant for finding in failed if not finding.raised)]
    return leaks if leaks or not failed else None
