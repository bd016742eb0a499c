"""From layers of settings (experiment, TOML file, flags) to one valid, frozen config."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import webencodings

from gptlab.config.options import flag, key_of, options_of
from gptlab.config.schema import (
    BUDGETS,
    DEFAULT_STEPS,
    GROUPS,
    SHAPE,
    SIZES,
    Config,
    ModelConfig,
    default_rate,
    is_path,
)
from gptlab.config.variants import Registry, options_for
from gptlab.support.errors import GptlabError, suggestion

Layer = Mapping[str, Any]


def resolve(layers: Iterable[Layer], registry: Registry) -> Config:
    """Later layers win."""
    values = merge(layers, registry)
    if not any(values.get(key) for key in BUDGETS):
        values["steps"] = DEFAULT_STEPS
    values.setdefault("lr", default_rate(values.get("width", ModelConfig.width)))
    groups = {name: _instance(group, values) for name, group in GROUPS.items()}
    own = [option for variant in registry.selected(values) for option in options_for(variant)]
    config = Config(**groups, variant_options={o.key: values.get(o.key, o.default) for o in own})

    derived = {
        key: derive(config.model)
        for key, value in config.settings().items()
        if value is None and (derive := registry.options[key].derive)
    }
    if config.training.min_lr is None:
        derived["min_lr"] = float(f"{config.training.lr / 10:.12g}")
    groups = {name: _instance(group, values | derived) for name, group in GROUPS.items()}
    variant_options = {
        key: derived.get(key, value) for key, value in config.variant_options.items()
    }
    return Config(**groups, variant_options=variant_options)


def _instance(group: type, values: Layer) -> Any:
    return group(**{o.key: values[o.key] for o in options_of(group) if o.key in values})


def merge(layers: Iterable[Layer], registry: Registry) -> dict[str, Any]:
    """The settings that were given, parsed, with no defaults filled in."""
    values: dict[str, Any] = {}
    applied: set[str] = set()
    for given in layers:
        layer = parse_layer(given, registry)
        replaced: list[str] = []
        if any(layer.get(key) for key in BUDGETS):
            replaced += BUDGETS
        if layer.get("tokenizer", values.get("tokenizer")) != values.get("tokenizer"):
            replaced += ["vocab_size"] if values.get("tokenizer") else []
        values = {key: value for key, value in values.items() if key not in replaced} | layer
        selected = registry.selected(values)
        applied |= {key for key in values if registry.owners.get(key) in selected}

    # An option goes quietly when a higher layer swaps its variant out. Otherwise it is a mistake.
    selected = registry.selected(values)
    for key, owner in registry.owners.items():
        if key in values and owner not in selected:
            if key not in applied or key in layer:
                raise GptlabError(
                    f"{flag(key)} belongs to {owner.name}, which is not selected. "
                    f"Add --{owner.slot} {owner.name}, or drop the option."
                )
            del values[key]
    return values


def parse_layer(given: Layer, registry: Registry) -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for spelling, value in given.items():
        key = key_of(spelling)
        if key not in registry.options:
            hint = suggestion(flag(key), map(flag, registry.options))
            raise GptlabError(f"Unknown option {flag(key)}.{hint} `run-exp --help` lists them.")
        if key in layer:
            raise GptlabError(f"{flag(key)} is given twice. Keep one.")
        layer[key] = registry.options[key].parse(value)
    if len(budgets := [flag(key) for key in BUDGETS if layer.get(key)]) > 1:
        raise GptlabError(f"{' and '.join(budgets)} both set the length of the run. Keep one.")
    if size := layer.pop("size", None):
        layer = dict(zip(SHAPE, SIZES[size], strict=True)) | layer
    # Stored paths must still be right when a run is resumed from another directory.
    if layer.get("data"):
        layer["data"] = tuple(_absolute(source) for source in layer["data"])
    if layer.get("init_from"):
        layer["init_from"] = _absolute(layer["init_from"])
    return layer


def _absolute(source: str) -> str:
    # Not Path.resolve: a link's own name and extension say how to read it.
    return os.path.abspath(os.path.expanduser(source)) if is_path(source) else source  # noqa: PTH100, PTH111


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0])
    except OSError as error:
        raise GptlabError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise GptlabError(f"{path} is not valid TOML in UTF-8: {error}.") from error
