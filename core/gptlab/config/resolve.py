"""Resolving overrides from an experiment, a TOML file and flags into one valid config."""

import os
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import webencodings

from gptlab.config.choices import parse_choices
from gptlab.config.options import flag, key_of, keys_of, with_derived
from gptlab.config.registry import Registry, Variant, as_flag, is_modifier, options_for
from gptlab.config.schema import (
    BUDGETS,
    CORE_OPTIONS,
    DEFAULT_STEPS,
    HUB,
    SHAPE,
    SIZES,
    STDLIB,
    TINY_SHAKESPEARE,
    DataConfig,
    MachineConfig,
    ModelConfig,
    OutputConfig,
    TrainConfig,
)
from gptlab.support.errors import GptlabError, did_you_mean
from gptlab.support.files import ABSENT_IF_NONE

_MAX_TOML_DEPTH = 16

T = TypeVar("T")
Overrides = Mapping[str, Any]
"""Settings from one source, such as the flags, which override those from lower sources."""


@dataclass(frozen=True, kw_only=True)
class Labels:
    """The names that describe a run, in its folder and on W&B."""

    experiment: str = "baseline"
    name: str = "baseline"
    """The experiment, and the variants that were added to it."""
    variants: tuple[str, ...] = ()
    """Every variant that the baseline does not have."""
    changes: tuple[str, ...] = ()
    """The other settings that differ from the experiment's, as key=value."""
    study: str | None = None
    study_phase: str = "main"
    study_regime: str | None = field(default=None, metadata=ABSENT_IF_NONE)
    arm: str | None = None


class Config:
    """A run's complete and validated settings, and the variants that they select.

    `given` holds only the settings that were set explicitly. `built` lists the variants that other
    variants build by name, which the settings do not show.
    """

    def __init__(
        self,
        registry: Registry,
        given: Overrides,
        labels: Labels = Labels(),
        built: Sequence[Variant] = (),
        vocab_size: int | None = None,
        end_of_text: int | None = -1,
    ) -> None:
        self.registry = registry
        self.given = given
        self.labels = labels
        self._built = built
        self.vocab_size = vocab_size
        """The size of the vocabulary, once the text has been read."""
        self.end_of_text = end_of_text
        """The id of that token. Until the text has been read it is -1, for the last one."""
        core = {key: given.get(key, option.default) for key, option in CORE_OPTIONS.items()}
        self.settings = with_derived(with_default_budget(core), CORE_OPTIONS.values())
        """Every setting in one flat dict, keyed like the flags."""
        self.model = self._group(ModelConfig)
        self.data = self._group(DataConfig)
        self.training = self._group(TrainConfig)
        self.machine = self._group(MachineConfig)
        self.output = self._group(OutputConfig)
        self.variants = registry.selected(given)
        """The variants that the settings name, followed by those that these build by name."""
        self.variants += [variant for variant in built if variant not in self.variants]
        for variant in self.variants:
            self.settings = self._with_options_of(variant)

    def _group(self, kind: type[T]) -> T:
        """Return an instance of the settings dataclass `kind`, filled in from this config."""
        return kind(**{key: self.settings[key] for key in keys_of(kind)})

    def _with_options_of(self, variant: Variant) -> dict[str, Any]:
        """Return this config's settings together with the values of `variant`'s options."""
        options = options_for(variant)
        values = {option.key: self.given.get(option.key, option.default) for option in options}
        return with_derived(self.settings | values, options)

    @property
    def tokens_per_step(self) -> int:
        """The tokens in a step's batch, unless a sampler changes its shape."""
        return self.training.sequences_per_step * self.model.context

    def but(self, **changes: Any) -> "Config":
        """Return a copy with some settings replaced, and the derived ones computed again."""
        given = {**self.given, **changes}
        vocabulary = self.vocab_size, self.end_of_text
        return Config(self.registry, given, self.labels, self._built, *vocabulary)

    def with_vocabulary(self, size: int | None, end_of_text: int | None = -1) -> "Config":
        """Return a copy that knows the size of its vocabulary, and perhaps its end-of-text id."""
        return Config(self.registry, self.given, self.labels, self._built, size, end_of_text)

    @property
    def has_plugins(self) -> bool:
        """Whether any of its variants is not gptlab's own."""
        return not all(self.registry.origin(variant).is_builtin for variant in self.variants)

    def build(self, slot: str, spec: Any, name: str | None = None) -> Any:
        """Build the variant selected for `slot`, or the variant `name`, with its options."""
        variant = self.registry.get(slot, name or self.settings[slot])
        if variant.options is None:
            return variant.build(spec)
        values = self._with_options_of(variant)
        options = variant.options(**{o.field: values[o.key] for o in options_for(variant)})
        return variant.build(spec, options)


def with_default_budget(values: Overrides) -> dict[str, Any]:
    """Return `values` with the default number of steps, unless they already set a run's length."""
    if any(values.get(key) for key in BUDGETS):
        return dict(values)
    return {**values, "steps": DEFAULT_STEPS}


def resolve(
    overrides: Sequence[Overrides],
    registry: Registry,
    may_be_unused: Collection[str] = (),
    find_built: Callable[[Config], Sequence[Variant]] = lambda config: (),
) -> Config:
    """Merge `overrides` into a validated Config, with later ones winning.

    An option of a variant that is not selected raises, unless its key is in `may_be_unused` or a
    later override replaced that variant. `find_built` returns the variants that others build.
    """
    parsed = [parse_overrides(each, registry) for each in overrides]
    _keep_base_optimizer(parsed, registry)
    given = merge(parsed)
    config = Config(registry, given, built=find_built(Config(registry, given)))

    def is_used(key: str, values: Overrides) -> bool:
        """Return whether `values` set the option `key`, and select the variant that owns it."""
        if key not in values:
            return False
        with suppress(GptlabError):  # the earlier overrides need not be valid by themselves
            if registry.owners[key] in registry.selected(values):
                return True
            return registry.owners[key] in find_built(Config(registry, values))
        return False

    for key in given.keys() - config.settings.keys() - set(may_be_unused):
        earlier_merges = (merge(parsed[:end]) for end in range(1, len(parsed)))
        if key in parsed[-1] or not any(is_used(key, values) for values in earlier_merges):
            owner = registry.owners[key]
            raise GptlabError(
                f"{flag(key)} belongs to {owner.name}, which is not selected. "
                f"Add {as_flag(owner)}, or drop the option."
            )
    return config


def _keep_base_optimizer(parsed: Sequence[dict[str, Any]], registry: Registry) -> None:
    """Put the optimizer so far in front of an --optimizer that names only modifiers.

    Under a protocol that uses Muon, `ema` would otherwise also swap that for AdamW.
    """
    base = CORE_OPTIONS["optimizer"].default
    for overrides in (each for each in parsed if "optimizer" in each):
        first = parse_choices(overrides["optimizer"])[0].name
        if ("optimizer", first) in registry and is_modifier(registry.get("optimizer", first)):
            overrides["optimizer"] = f"{base}+{overrides['optimizer']}"
        else:
            base = first


def merge(all_overrides: Iterable[Overrides]) -> dict[str, Any]:
    """Merge parsed overrides into one dict, with later ones winning.

    A budget replaces an earlier budget of any kind, and a new tokenizer drops --vocab-size.
    """
    values: dict[str, Any] = {}
    for overrides in all_overrides:
        if any(overrides.get(key) for key in BUDGETS):
            for key in BUDGETS:
                values.pop(key, None)
        tokenizer = values.get("tokenizer")
        if tokenizer and overrides.get("tokenizer", tokenizer) != tokenizer:
            values.pop("vocab_size", None)
        values.update(overrides)
    return values


def parse_overrides(overrides: Overrides, registry: Registry) -> dict[str, Any]:
    """Convert raw settings to standard keys and typed values, and raise if any is invalid.

    --size is expanded into the settings that it is short for, and paths are made absolute.
    """
    values: dict[str, Any] = {}
    for spelling, raw_value in overrides.items():
        key = key_of(spelling)
        if key not in registry.options:
            hint = did_you_mean(flag(key), map(flag, registry.options))
            raise GptlabError(f"Unknown option {flag(key)}.{hint} `run-exp --help` lists them.")
        if key in values:
            raise GptlabError(f"{flag(key)} is given twice. Keep one.")
        option = registry.options[key]
        value = option.parse(raw_value)
        if value and option.slot:
            value = registry.canonical(option.slot, value)
        if value and option.is_path:
            value = _make_absolute(value)
        values[key] = value
    budgets = [flag(key) for key in BUDGETS if values.get(key)]
    if len(budgets) > 1:
        raise GptlabError(f"{' and '.join(budgets)} both set the length of the run. Keep one.")
    if size := values.pop("size", None):
        values = dict(zip(SHAPE, SIZES[size], strict=True)) | values
    return values


def _make_absolute(source: str | tuple[str, ...]) -> Any:
    """Make a path, or each of several, absolute, so that a run can resume from any directory."""
    if isinstance(source, tuple):
        return tuple(map(_make_absolute, source))
    if not is_path(source):
        return source
    # Path.resolve would follow a link, whose own name and extension decide how it is read.
    return os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111


def is_path(source: str) -> bool:
    """Return whether `source` is a local path, and not a built-in corpus or a name on the hub."""
    return source not in (STDLIB, TINY_SHAKESPEARE) and not source.startswith(HUB)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a --config file, which may begin with a byte order mark."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
        settings = tomllib.loads(text)
        _check_depth(settings, _MAX_TOML_DEPTH)
        return settings
    except RecursionError:
        raise GptlabError(
            f"{path} nests its arrays or tables too deeply. A setting is one value, or an array of "
            "values."
        ) from None
    except OSError as error:
        raise GptlabError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise GptlabError(f"{path} is not valid TOML in UTF-8: {error}.") from error


def _check_depth(value: Any, levels: int) -> None:
    """Raise RecursionError if `value` nests lists and dicts more than `levels` deep."""
    # Dotted keys nest without limit, and a message that quoted such a value would overflow too.
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)
