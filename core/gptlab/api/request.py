"""A run that has been asked for: its config, and what it is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gptlab.config.diff import other_changes, run_name, variant_changes
from gptlab.config.resolve import Layer, parse_layer, resolve
from gptlab.config.schema import Config
from gptlab.config.variants import Registry
from gptlab.storage.fine_tuning import inherit


@dataclass(frozen=True)
class Request:
    config: Config
    experiment: str
    name: str
    """The experiment, and the variants that were added to it."""
    variants: list[str]
    """Every variant that the baseline does not have."""
    changes: list[str]
    """Other settings that are not the experiment's, as key=value."""
    study: str | None = None
    study_phase: str = "main"
    arm: str | None = None


def make_request(
    experiment: str, own: Sequence[Layer], overrides: Sequence[Layer], registry: Registry
) -> Request:
    """`own` are the experiment's layers, and `overrides` those of a TOML file, flags or an arm."""
    config = resolve(inherit([*own, *overrides], registry), registry)
    settings = config.settings()
    defaults = {key: option.default for key, option in registry.options.items()}
    for key, value in config.variant_options.items():
        if (derive := registry.options[key].derive) and value == derive(config.model):
            defaults[key] = value
    reference = defaults | resolve([], registry).settings()
    # Only parsed, since an experiment may be whole only with its flags.
    experiments_own = (
        reference | dict.fromkeys(["lr", "min_lr", "qkv_bias"]) | _given(own, registry)
    )
    return Request(
        config,
        experiment,
        run_name(experiment, settings, experiments_own),
        variant_changes(settings, reference),
        other_changes(settings, experiments_own),
    )


def _given(layers: Sequence[Layer], registry: Registry) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in parse_layer(layer, registry).items()}
