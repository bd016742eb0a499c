"""The checks that every run and study makes, on its own combination of variants and options."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from gptlab.checks.blame import blamed_findings
from gptlab.checks.compatibility import (
    check_lr_multipliers,
    check_modifiers,
    check_position_used,
    check_tied_embeddings,
    needs_compatibility_check,
)
from gptlab.checks.device import require_correct_variants
from gptlab.checks.leaks import reads_ahead, remembers
from gptlab.checks.runner import ONLY_WARN, Finding, run_checks
from gptlab.checks.suite import CHECKS
from gptlab.checks.tiny_model import (
    CPU,
    TINY_VOCAB_SIZE,
    CannotTellError,
    TinyModel,
    fork_python_rng,
)
from gptlab.config.options import keys_of
from gptlab.config.registry import Variant
from gptlab.config.resolve import Config
from gptlab.config.schema import FULL_LR_MAX_WIDTH, MODEL_SLOTS, SHAPE, ModelConfig
from gptlab.data.batches import read_sequences
from gptlab.data.corpus import Tokens
from gptlab.model.build import build_meta_model
from gptlab.model.freeze import weights_named
from gptlab.model.gpt import GPT
from gptlab.plugins.provenance import code_fingerprints, core_origin
from gptlab.plugins.records import plugins_needed
from gptlab.storage.sources import code_changes, open_source
from gptlab.support.console import note
from gptlab.support.errors import GptlabError
from gptlab.support.files import cache_dir, file_hash, fingerprint, read_dataclass, write_record
from gptlab.support.seeds import generator_for
from gptlab.training.machine import Machine
from gptlab.training.optim import lr_multipliers

LEAKS = ("future", "other-rows", "target", "state")
FAULTS = tuple(name for name in CHECKS if name not in (*LEAKS, *ONLY_WARN))
_TOKENS = 1024
"""How many tokens of real text a trained model has edited, and as many left as they are."""


@dataclass(frozen=True)
class _CachedFindings:
    """The content of a file in the cache of findings."""

    findings: list[Finding]


def check_config(
    config: Config, checks: Sequence[str], ignore_cache: bool = False
) -> list[Finding]:
    """Run the named `checks` on small versions of the config's model. Return those not passed.

    Results are cached on disk until a variant's source changes.
    """
    if not config.machine.activation_checkpointing:
        checks = tuple(name for name in checks if name != "checkpointing")
    tiny_models = tiny, *larger = _tiny_models_for(config)
    can_cache = None not in code_fingerprints(config).values()
    if can_cache and not ignore_cache:
        with suppress(GptlabError):  # absent, or damaged since
            path = _cache_file(config, checks, tiny_models)
            return read_dataclass(_CachedFindings, path).findings
    suspects = [
        v
        for v in config.variants
        if config.registry.origin(v) != core_origin() and v.slot != "task"
    ]
    names = ", ".join(variant.name for variant in suspects) or "the model"
    note(f"Checking {names} for {'leaks' if checks == LEAKS else 'other faults'}.")
    found = [
        f for name in checks if name != "effect" for f in blamed_findings(name, tiny, suspects)
    ]
    if "effect" in checks:
        # No shape keeps one of gptlab's own optimizers or schedules from acting.
        unsure = [
            v for v in suspects if v.slot in MODEL_SLOTS or not config.registry.origin(v).is_builtin
        ]
        found += [f for variant in unsure for f in _check_effect_in_any_shape(variant, tiny_models)]
    if checks == LEAKS:
        for each, name in itertools.product(larger, checks):
            if not any(map(is_leak, found)):
                found += blamed_findings(name, each, suspects)
    if can_cache and not any(finding.raised for finding in found):
        with suppress(GptlabError):  # the cache only saves time
            write_record(_cache_file(config, checks, tiny_models), _CachedFindings(found))
    return found


def _cache_file(config: Config, checks: Sequence[str], tiny_models: Sequence[TinyModel]) -> Path:
    """Return where the findings are cached. It changes if the checks import a plugin's module."""
    key = fingerprint(
        checks,
        [(each.shape, each.choices, each.vocab_size) for each in tiny_models],
        code_fingerprints(config),
        [plugin.modules for plugin in plugins_needed(config)],
        [file_hash(file) for file in sorted(Path(__file__).parent.glob("*.py"))],
        torch.__version__,
    )
    return cache_dir() / "checked" / f"{key}.json"


def is_leak(finding: Finding) -> bool:
    """Return whether a finding shows a leak, and not just that its check could not tell."""
    return finding.check in LEAKS and finding.status == "failed" and not finding.raised


def training_leak_caveat(variant: str) -> str:
    """Return the caveat on a verdict about a variant that leaks only in training."""
    return (
        f"{variant} sees later tokens or other sequences in training, so only its validation loss "
        "compares"
    )


def _tiny_models_for(config: Config) -> list[TinyModel]:
    """Return a small model with all of the config's variants, then deeper and longer ones.

    A leak may need one particular option, or two variants together.
    """
    settings, registry = config.settings, config.registry
    model_keys = set(keys_of(ModelConfig)) - {*SHAPE, "ffn_width", "dropout"}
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
    # A plugin with a teacher may need the run's own vocabulary, and even its width.
    vocab_sizes = dict.fromkeys([TINY_VOCAB_SIZE, config.vocab_size or TINY_VOCAB_SIZE])
    tiny_models = [
        TinyModel(registry, shape, choices, config.variants[0], vocab_size=size)
        for shape, size in itertools.product(shapes, vocab_sizes)
    ]
    # Take the smallest in which every variant is present, and if possible one that runs.
    complete = (each for each in tiny_models if each.variants_in_use() == config.variants)
    tiny = next(complete, tiny_models[-1])
    if config.has_plugins and not tiny.runs():
        tiny = next((each for each in complete if each.runs()), tiny)
    # A leak may lie only in a deep layer or far into the sequence. Both at once would be slow.
    deep = {"layers": full["layers"], "context": min(short["context"], 32)}
    long = {"layers": min(full["layers"], 2), "context": min(full["context"], 1024)}
    larger = [
        _reshaped(tiny, shape)
        for shape in (deep, long)
        if any(shape[key] > tiny.shape[key] for key in shape)
    ]
    return [tiny, *larger]


def _reshaped(tiny: TinyModel, sizes: Mapping[str, int]) -> TinyModel:
    """Return `tiny` with these sizes, or with only the larger ones if that cannot be built."""
    reshaped = dataclasses.replace(tiny, shape={**tiny.shape, **sizes})
    if reshaped.variants_in_use():
        return reshaped
    grown = {key: max(size, tiny.shape[key]) for key, size in sizes.items()}
    return dataclasses.replace(tiny, shape={**tiny.shape, **grown})


def _check_effect_in_any_shape(variant: Variant, tiny_models: Sequence[TinyModel]) -> list[Finding]:
    """Return a failure if `variant` has no effect in any of the tiny models, or else nothing."""
    failed: list[Finding] = []
    for tiny in (each for each in tiny_models if each is tiny_models[0] or each.variants_in_use()):
        found = run_checks(dataclasses.replace(tiny, variant=variant), ["effect"])
        # An exception may be a neighbour's, and the other checks find whose it is.
        if all(finding.status != "failed" or finding.raised for finding in found):
            return []
        failed = failed or found
    return failed


def require_compatible(config: Config) -> None:
    """Raise if the config's variants cannot work together, testing them in a small model.

    Ignoring the position encoding only gives a warning, since earlier releases trained such models.
    """
    meta_model = build_meta_model(config)
    for warning in config_warnings(config, meta_model):
        note(f"warning: {warning}.")
    if not needs_compatibility_check(meta_model):
        return
    tiny = _tiny_models_for(config)[0]
    # If the model cannot run at all, training will show why.
    with CPU.active(), fork_python_rng(), suppress(CannotTellError):
        if problem := check_modifiers(tiny.randomized()) or check_lr_multipliers(tiny):
            raise GptlabError(problem)
        if problem := check_position_used(tiny.randomized()):
            note(f"warning: {problem} A study would refuse this arm.")


def check_variants_on_device(config: Config, machine: Machine) -> None:
    """Raise if an accelerator computes a small model with the config's variants wrongly."""
    is_plain = all(config.registry.origin(v) == core_origin() for v in config.variants)
    if machine.is_accelerator and not is_plain:
        tiny = _tiny_models_for(config)[0]
        shape = {**tiny.shape, "context": min(tiny.context, 64)}
        noise = shape["width"] ** -0.5
        require_correct_variants(
            dataclasses.replace(tiny, shape=shape, machine=machine, noise=noise)
        )


def config_warnings(config: Config, meta_model: GPT | None = None) -> list[str]:
    """Return warnings about side effects of a config's variants, such as untying the head."""
    meta_model = meta_model or build_meta_model(config)
    untied = check_tied_embeddings(meta_model)
    found = [untied] if untied else []
    lr_is_reduced = config.given.get("lr") is None and config.model.width > FULL_LR_MAX_WIDTH
    if lr_is_reduced and {*lr_multipliers(meta_model).values()} != {1}:
        found.append(
            f"--init {config.model.init} sets its own learning rates, on top of a default --lr "
            "that falls with the width (pass --lr)"
        )
    unmatched = (c for c in config.training.frozen_slots() if not weights_named(meta_model, c))
    found += [f"--freeze {choice} matches no weight of this model" for choice in unmatched]
    init_from = config.training.init_from
    if init_from and code_changes(open_source(init_from, config.registry)):
        found.append("the weights of --init-from were trained by other code than is loaded now")
    return found


class LeakReport(NamedTuple):
    """What the checks for leaks found in a model."""

    variants: list[str]
    """The variants that let a token see its target."""
    is_certain: bool
    """False if a check could not tell."""
    in_training: list[str]
    """The variants that let a token see later ones or other sequences, but only in training."""


def find_leaks(config: Config) -> LeakReport | None:
    """Check the config's model for leaks. Return None if none was found but a check crashed."""
    found = check_config(config, LEAKS)
    leaks = [*dict.fromkeys(finding.variant for finding in found if is_leak(finding))]
    if not leaks and any(finding.raised for finding in found):
        return None
    in_training = [*dict.fromkeys(each.variant for each in found if each.only_in_training)]
    is_certain = all(is_leak(each) or each.only_in_training for each in found)
    return LeakReport(leaks, is_certain, in_training)


def find_trained_leaks(config: Config, model: GPT, text: Tokens) -> list[str]:
    """Return the plugins' variants in a trained model, if it remembers or reads ahead in `text`.

    No small model shows a memory that is read only once it is full, or a leak at certain tokens.
    Only a CPU repeats its results closely enough for this test.
    """
    if not config.has_plugins or model.device.type != "cpu":
        return []
    shape = 2, 1, min(config.model.context, 1024)
    ids, targets = torch.randint(model.spec.vocab_size, shape, generator=generator_for("state"))
    with fork_python_rng(), suppress(Exception):  # as when the run has diverged
        length = min(config.model.context, 256)
        count = 2 * (_TOKENS // length)
        starts = [index * (len(text) - length) // count for index in range(count)]
        if remembers(model, ids, targets) or reads_ahead(
            model, read_sequences(text, starts, length)
        ):
            plugins = [v for v in config.variants if not config.registry.origin(v).is_builtin]
            return [variant.name for variant in plugins if variant.slot in MODEL_SLOTS]
    return []
