"""From an experiment's layers and the user's to a config with a name."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from gptlab.config.changes import labels_for
from gptlab.config.layers import Config, Layer, merge, parse_layer
from gptlab.config.options import flag, show
from gptlab.config.schema import CORE_OPTIONS, MODEL_SLOTS
from gptlab.config.variants import Registry, options_for
from gptlab.plugins.load import resolve_all
from gptlab.storage.sources import open_source
from gptlab.support.errors import GptlabError


def configure(
    experiment: str,
    own: Sequence[Layer],
    overrides: Sequence[Layer],
    registry: Registry,
    spare: Collection[str] = (),
) -> Config:
    """`own` are the experiment's layers, and `overrides` those of a TOML file, flags or an arm."""
    registry.announce()
    named = merge(parse_layer(layer, registry) for layer in [*own, *overrides]).get("protocol")
    own = [*registry.protocol(named).layers, *own] if named else own
    config = resolve_all(*_with_inherited([*own, *overrides], registry), spare)
    config.labels = labels_for(config, experiment, own)
    return config


def _with_inherited(
    layers: Sequence[Layer], registry: Registry
) -> tuple[Sequence[Layer], Registry]:
    """With the settings of --init-from among them, and its names meaning what they did there."""
    parsed = [parse_layer(layer, registry) for layer in layers]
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
                f"{flag(key)} {show(layer[key])} conflicts with --init-from, which decides it "
                f"({show(value)}). Drop {flag(key)}."
            )
    # An experiment may swap a variant or set the rate, but its shape gives way to the weights'.
    parts = [variant for variant in source.config.variants if variant.slot in MODEL_SLOTS]
    choices = [option for option in CORE_OPTIONS.values() if option.slot in MODEL_SLOTS]
    choices += [option for variant in parts for option in options_for(variant)]
    lowest = {option.key: settings[option.key] for option in choices} | dict(source.defaults)
    shape = (
        fixed | inherited("shape") | ({} if has_tokenizer else {"vocab_size": source.vocab_size})
    )
    return [lowest, *layers[:index], shape, *layers[index:]], source.config.registry
