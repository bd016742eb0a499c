"""A run that has been asked for: its config, and what it is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gptlab.config import Config
from gptlab.registry import Registry
from gptlab.resolve import Layer, parse_layer, resolve
from gptlab.running.fine_tuning import inherit
from gptlab.tracking import naming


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
        naming.run_name(experiment, settings, experiments_own),
        naming.variant_changes(settings, reference),
        naming.other_changes(settings, experiments_own),
    )


def _given(layers: Sequence[Layer], registry: Registry) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in parse_layer(layer, registry).items()}
