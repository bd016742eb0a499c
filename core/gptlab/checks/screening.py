"""Checking the variants of a run or a study, in the combination and with the options used."""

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
class _CachedFindings:
    """The content of a file in the cache of screening results."""

    failed: list[Finding]


def screen(config: Config, checks: Sequence[str], ignore_cache: bool = False) -> list[Finding]:
    """Run the named `checks` on small versions of the config's model, and return the failures.

    Results are cached on disk until a variant's source changes.
    """
    (tiny, *larger), code = _tiny_models_for(config), code_fingerprints(config)
    check_code = [file_hash(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    shapes = [each.shape for each in (tiny, *larger)]
    key = fingerprint(checks, code, shapes, tiny.choices, check_code, torch.__version__)
    path, can_cache = cache_dir() / "screened" / f"{key}.json", None not in code.values()
    if can_cache and not ignore_cache:
        with suppress(GptlabError):  # absent, or damaged since
            return read_dataclass(_CachedFindings, path).failed
    suspects = [v for v in config.variants if config.registry.origin(v) != core_origin()]
    names = ", ".join(variant.name for variant in suspects) or "the model"
    note(f"Checking {names} for {'leaks' if checks == LEAKS else 'other faults'}.")
    failed = [
        f for name in checks if name != "effect" for f in _blamed_failures(name, tiny, suspects)
    ]
    if "effect" in checks:
        failed += [
            f for variant in suspects for f in _check_effect_in_any_shape(variant, [tiny, *larger])
        ]
    if checks == LEAKS:
        for each, name in itertools.product(larger, checks):
            failed = failed or [f for f in _blamed_failures(name, each, suspects) if not f.raised]
    if can_cache and not any(finding.raised for finding in failed):
        with suppress(GptlabError):  # the cache only saves time
            write_record(path, _CachedFindings(failed))
    return failed


def _tiny_models_for(config: Config) -> list[TinyModel]:
    """Return a small model with all of the config's variants, then deeper and longer ones.

    A leak may need one particular option, or two variants together.
    """
    settings, registry = config.settings, config.registry
    model_keys = set(keys_of(ModelConfig)) - {*SHAPE, "dropout"}
    choices = {
        key: value
        for key, value in settings.items()
        if key in model_keys or key in registry.owners or registry.options[key].slot
    }
    full = {key: settings[key] for key in SHAPE}
    short = full | {"layers": min(full["layers"], 4), "context": max(4, min(full["context"], 256))}
    # The number of heads is kept, since options such as the K/V heads were chosen for it.
    narrow = short | {"width": 8 * full["heads"]}
    shapes = [narrow, narrow | {"layers": full["layers"]}, short, full]
    tiny_models = [TinyModel(registry, shape, choices, config.variants[0]) for shape in shapes]
    # Take the smallest shape in which every variant can be built and is present.
    tiny = next((s for s in tiny_models if s.variants_in_use() == config.variants), tiny_models[-1])
    # A leak may lie only in a deep layer or far into the sequence. Both at once would be slow.
    deep = {"layers": full["layers"], "context": min(short["context"], 32)}
    long = {"layers": min(full["layers"], 2), "context": min(full["context"], 1024)}
    larger = [
        dataclasses.replace(tiny, shape={**tiny.shape, **shape})
        for shape in (deep, long)
        if any(shape[key] > tiny.shape[key] for key in shape)
    ]
    return [tiny, *larger]


def _check_effect_in_any_shape(variant: Variant, tiny_models: Sequence[TinyModel]) -> list[Finding]:
    """Return a failure if `variant` has no effect in any of the tiny models, or else nothing."""
    failed: list[Finding] = []
    for tiny in (each for each in tiny_models if each is tiny_models[0] or each.variants_in_use()):
        found = run_checks(dataclasses.replace(tiny, variant=variant), ["effect"])
        if all(finding.status == "passed" for finding in found):
            return []
        failed = failed or found
    return failed


def _blamed_failures(name: str, tiny: TinyModel, suspects: Sequence[Variant]) -> list[Finding]:
    """Run the check `name`. If it fails, return a finding for each suspect that is to blame."""

    def failed(tiny: TinyModel) -> list[Finding]:
        """Return the check's failure on `tiny` in a list, which is empty if it passes."""
        return [finding for finding in run_checks(tiny, [name]) if finding.status == "failed"]

    # Each of these checks looks at the whole model, so blame those without which it passes.
    found = failed(tiny)
    culprits = [v for v in suspects if found and not failed(tiny.without(v))]
    names = [variant.name for variant in culprits or suspects] or ["gptlab's own GPT-2"]
    return [dataclasses.replace(finding, variant=name) for finding in found for name in names]


def require_compatible(config: Config) -> None:
    """Raise if the config's variants cannot work together, testing them in a small model.

    Ignoring the position encoding only gives a warning, since earlier releases trained such models.
    """
    meta_model = build_meta_model(config, vocab_size=2)
    for warning in config_warnings(config, meta_model):
        note(f"Warning: {warning}.")
    if not needs_compatibility_check(meta_model):
        return
    tiny = _tiny_models_for(config)[0]
    with CPU.active(), fork_python_rng():
        if problem := check_modifiers(tiny.randomized()) or check_lr_multipliers(tiny):
            raise GptlabError(problem)
        if problem := check_position_used(tiny.randomized()):
            note(f"Warning: {problem} A study would refuse this arm.")


def config_warnings(config: Config, meta_model: GPT | None = None) -> list[str]:
    """Return warnings about side effects of a config's variants, such as untying the head."""
    meta_model = meta_model or build_meta_model(config, vocab_size=2)
    untied = check_tied_embeddings(meta_model)
    found = [untied] if untied else []
    lr_is_reduced = config.given.get("lr") is None and config.model.width > FULL_LR_MAX_WIDTH
    if lr_is_reduced and {*lr_multipliers(meta_model).values()} != {1}:
        found.append(
            f"--init {config.model.init} sets its own learning rates, on top of a default --lr "
            "that falls with the width (pass --lr)"
        )
    return found


def find_leaks(config: Config) -> list[str] | None:
    """Return the variants that let a token see its target, or None if the checks could not run."""
    failed = screen(config, LEAKS)
    leaks = [*dict.fromkeys(finding.variant for finding in failed if not finding.raised)]
    return leaks if leaks or not failed else None
