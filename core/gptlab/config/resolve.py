"""From layers of settings (experiment, TOML file, flags) to one valid config."""

import os
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import webencodings

from gptlab.config.options import flag, key_of, keys_of, with_derived
from gptlab.config.registry import Registry, Variant, as_flag, options_for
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

T = TypeVar("T")
Overrides = Mapping[str, Any]
"""Some settings, from one source."""


@dataclass(frozen=True, kw_only=True)
class Labels:
    """What a run is called, in its folder and on W&B."""

    experiment: str = "baseline"
    name: str = "baseline"
    """The experiment, and the variants that were added to it."""
    variants: tuple[str, ...] = ()
    """Every variant that the baseline does not have."""
    changes: tuple[str, ...] = ()
    """Other settings that are not the experiment's, as key=value."""
    study: str | None = None
    study_phase: str = "main"
    arm: str | None = None


class Config:
    """What was `given`, and the valid settings and the variants that follow from it."""

    def __init__(
        self,
        registry: Registry,
        given: Overrides,
        labels: Labels = Labels(),
        built: Sequence[Variant] = (),
    ) -> None:
        self.registry, self.given, self.labels, self._built = registry, given, labels, built
        core = {key: given.get(key, option.default) for key, option in CORE_OPTIONS.items()}
        self.settings = with_derived(with_default_budget(core), CORE_OPTIONS.values())
        """One flat mapping, keyed like the flags."""
        self.model = self._group(ModelConfig)
        self.data = self._group(DataConfig)
        self.training = self._group(TrainConfig)
        self.machine = self._group(MachineConfig)
        self.output = self._group(OutputConfig)
        self.variants = registry.selected(given)
        """Those that the settings name, and then those that they build by name."""
        self.variants += [variant for variant in built if variant not in self.variants]
        for variant in self.variants:
            self.settings = self._with_options_of(variant)

    def _group(self, kind: type[T]) -> T:
        return kind(**{key: self.settings[key] for key in keys_of(kind)})

    def _with_options_of(self, variant: Variant) -> dict[str, Any]:
        options = options_for(variant)
        own = {option.key: self.given.get(option.key, option.default) for option in options}
        return with_derived(self.settings | own, options)

    def but(self, **changes: Any) -> "Config":
        """A copy with some valid values replaced. What was derived is derived again."""
        return Config(self.registry, {**self.given, **changes}, self.labels, self._built)

    def build(self, slot: str, spec: Any, name: str | None = None) -> Any:
        """This config's one choice for `slot`, or the variant `name`."""
        variant = self.registry.get(slot, name or self.settings[slot])
        if variant.options is None:
            return variant.build(spec)
        values = self._with_options_of(variant)
        options = variant.options(**{o.field: values[o.key] for o in options_for(variant)})
        return variant.build(spec, options)


def with_default_budget(values: Overrides) -> dict[str, Any]:
    return {**values} if any(map(values.get, BUDGETS)) else {**values, "steps": DEFAULT_STEPS}


def resolve(
    layers: Sequence[Overrides],
    registry: Registry,
    spare: Collection[str] = (),
    find_built: Callable[[Config], Sequence[Variant]] = lambda config: (),
) -> Config:
    """Later layers win. The options in `spare` are dropped if their variant is not selected."""
    parsed = [parse_overrides(layer, registry) for layer in layers]
    given = merge(parsed)
    config = Config(registry, given, built=find_built(Config(registry, given)))

    def is_used(key: str, values: Overrides) -> bool:
        with suppress(GptlabError):  # lower layers need not be valid by themselves
            if registry.owners[key] in registry.selected(values):
                return True
            return registry.owners[key] in find_built(Config(registry, values))
        return False

    # An option goes quietly when a higher layer swaps its variant out. Otherwise it is a mistake.
    for key in given.keys() - config.settings.keys() - set(spare):
        lower = (merge(parsed[:end]) for end in range(1, len(parsed)))
        if key in parsed[-1] or not any(key in values and is_used(key, values) for values in lower):
            owner = registry.owners[key]
            raise GptlabError(
                f"{flag(key)} belongs to {owner.name}, which is not selected. "
                f"Add {as_flag(owner)}, or drop the option."
            )
    return config


def merge(layers: Iterable[Overrides]) -> dict[str, Any]:
    """Parsed layers as one. A budget replaces any other, and a tokenizer drops another's size."""
    values: dict[str, Any] = {}
    for layer in layers:
        replaced = list(BUDGETS) if any(map(layer.get, BUDGETS)) else []
        if (before := values.get("tokenizer")) and layer.get("tokenizer", before) != before:
            replaced.append("vocab_size")
        values = {key: value for key, value in values.items() if key not in replaced} | dict(layer)
    return values


def parse_overrides(given: Overrides, registry: Registry) -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for spelling, value in given.items():
        key = key_of(spelling)
        if key not in registry.options:
            hint = did_you_mean(flag(key), map(flag, registry.options))
            raise GptlabError(f"Unknown option {flag(key)}.{hint} `run-exp --help` lists them.")
        if key in layer:
            raise GptlabError(f"{flag(key)} is given twice. Keep one.")
        layer[key] = registry.options[key].parse(value)
        if (slot := registry.options[key].slot) and layer[key]:
            layer[key] = registry.canonical(slot, layer[key])
    if len(budgets := [flag(key) for key in BUDGETS if layer.get(key)]) > 1:
        raise GptlabError(f"{' and '.join(budgets)} both set the length of the run. Keep one.")
    if size := layer.pop("size", None):
        layer = dict(zip(SHAPE, SIZES[size], strict=True)) | layer
    return {k: _absolute(v) if v and registry.options[k].is_path else v for k, v in layer.items()}


def _absolute(source: str | tuple[str, ...]) -> Any:
    """Stored paths must still be right when a run is resumed from another directory."""
    if isinstance(source, tuple):
        return tuple(map(_absolute, source))
    # Not Path.resolve: a link's own name and extension say how to read it.
    return os.path.abspath(os.path.expanduser(source)) if is_path(source) else source  # noqa: PTH100, PTH111


def is_path(source: str) -> bool:
    return source not in (STDLIB, TINY_SHAKESPEARE) and not source.startswith(HUB)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0])
    except OSError as error:
        raise GptlabError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise GptlabError(f"{path} is not valid TOML in UTF-8: {error}.") from error
