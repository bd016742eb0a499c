"""From an experiment's layers and the user's to a config with a name."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from gptlab.config.changes import labels_for
from gptlab.config.options import flag, format_value, keys_of
from gptlab.config.registry import Registry, options_for
from gptlab.config.resolve import Config, Overrides, merge, parse_overrides
from gptlab.config.schema import CORE_OPTIONS, MODEL_SLOTS, MachineConfig, OutputConfig
from gptlab.plugins.load import resolve_all
from gptlab.storage.sources import RunSource, open_source
from gptlab.support.errors import GptlabError


def configure(
    experiment: str,
    own: Sequence[Overrides],
    overrides: Sequence[Overrides],
    registry: Registry,
    spare: Collection[str] = (),
) -> Config:
    """`own` are the experiment's layers, and `overrides` those of a TOML file, flags or an arm."""
    registry.announce()
    given = merge(parse_overrides(layer, registry) for layer in [*own, *overrides])
    named = given.get("protocol")
    own = [*registry.protocol(named).layers, *own] if named else own
    config = resolve_all(*_with_inherited([*own, *overrides], registry), spare)
    config.labels = labels_for(config, experiment, own)
    if experiment == "baseline" and config.training.init_from and not given.get("data"):
        source = open_source(config.training.init_from, registry)
        if isinstance(source, RunSource) and source.record.experiment != experiment:
            config.labels = labels_for(config, source.record.experiment, [source.config.settings])
    return config


def _with_inherited(
    layers: Sequence[Overrides], registry: Registry
) -> tuple[Sequence[Overrides], Registry]:
    """With the settings of --init-from among them, and its names meaning what they did there."""
    parsed = [parse_overrides(layer, registry) for layer in layers]
    index = max((i for i, layer in enumerate(parsed) if "init_from" in layer), default=None)
    if index is None or not parsed[index]["init_from"]:
        return layers, registry
    source = open_source(parsed[index]["init_from"], registry)
    settings, has_tokenizer = source.config.settings, source.tokenizer() is not None

    def inherited(*kinds: str) -> dict[str, Any]:
        return {key: settings[key] for key, o in CORE_OPTIONS.items() if o.inherit in kinds}

    fixed = inherited("fixed", "vocabulary") if has_tokenizer else inherited("fixed")
    for layer, (key, value) in itertools.product(parsed[index:], fixed.items()):
        if layer.get(key, value) != value:
            raise GptlabError(
                f"{flag(key)} {format_value(layer[key])} conflicts with --init-from, which decides "
                "it "
                f"({format_value(value)}). Drop {flag(key)}."
            )
    # An experiment may swap a variant or set the rate, but its shape gives way to the weights'.
    parts = [variant for variant in source.config.variants if variant.slot in MODEL_SLOTS]
    choices = [option for option in CORE_OPTIONS.values() if option.slot in MODEL_SLOTS]
    choices += [option for variant in parts for option in options_for(variant)]
    lowest = {option.key: settings[option.key] for option in choices} | dict(source.defaults)
    if isinstance(source, RunSource) and not merge(parsed).get("data"):
        lowest, layers = _to_train_longer(source), [_without_data(layer) for layer in parsed]
    shape = (
        fixed | inherited("shape") | ({} if has_tokenizer else {"vocab_size": source.vocab_size})
    )
    return [lowest, *layers[:index], shape, *layers[index:]], source.config.registry


def _to_train_longer(source: RunSource) -> dict[str, Any]:
    """All that says what a run learnt from and how, with the next seed for other batches."""
    config = source.config
    loaded = {origin.name for _, origin in config.registry.formats.values()}
    for name in set(source.folder.read_data_files().readers) - loaded:
        raise GptlabError(f"The plugin {name} read the text of {source.name}. Add its --plugin.")
    own_to_a_run = {*keys_of(MachineConfig), *keys_of(OutputConfig), "eval_every", "protocol"}
    kept = {key: value for key, value in config.settings.items() if key not in own_to_a_run}
    for key in (key for key in [*kept] if config.registry.options[key].derive):
        if config.but(**{key: None}).settings[key] == kept[key]:
            del kept[key]  # so that it follows what the flags change
    return kept | {"seed": config.training.seed + 1}


def _without_data(layer: Overrides) -> Overrides:
    """An experiment for the user's own text sets it to None."""
    return {key: value for key, value in layer.items() if key != "data"}
