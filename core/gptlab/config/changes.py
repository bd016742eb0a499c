"""How one run's settings differ from another's, in full and in a few words."""

from collections.abc import Iterable, Mapping
from typing import Any

from gptlab.config.options import Option, flag, format_value, with_derived
from gptlab.config.registry import Registry
from gptlab.config.resolve import (
    Config,
    Labels,
    Overrides,
    merge,
    parse_overrides,
    with_default_budget,
)
from gptlab.config.schema import BUDGETS, CORE_OPTIONS, SLOTS


def diff(before: Overrides, after: Overrides) -> dict[str, list[Any]]:
    """Each setting that makes `after` another experiment, as [its value before, and after]."""
    pairs = {key: [before.get(key), after.get(key)] for key in {**before, **after}}
    return {
        key: pair
        for key, pair in pairs.items()
        if pair[0] != pair[1]
        if key not in CORE_OPTIONS or CORE_OPTIONS[key].affects == "experiment"
    }


def _other_changes(before: Overrides, after: Overrides, options: Mapping[str, Option]) -> list[str]:
    """As key=value, but for variants, private settings, and those that both leave to be derived."""

    def is_derived(key: str, settings: Overrides) -> bool:
        if key not in options or not options[key].derive:
            return False
        left_open = with_derived({**settings, key: None}, [*CORE_OPTIONS.values(), options[key]])
        return settings.get(key) in (None, left_open[key])

    changed = diff(before, after)
    return [
        f"{flag(key)[2:]}={format_value(value)}"
        for key, value in after.items()
        if key in changed
        and not (key in CORE_OPTIONS and CORE_OPTIONS[key].slot and value)
        and not (key in CORE_OPTIONS and CORE_OPTIONS[key].private)
        and not (key in BUDGETS and value is None)
        and not (key not in before and key in options and value == options[key].default)
        and not (is_derived(key, after) and is_derived(key, before))
    ]


def _variant_changes(before: Overrides, after: Overrides) -> tuple[str, ...]:
    changed = diff(before, after)
    slots = [slot for slot in SLOTS if slot in changed]
    names = [f"no-{slot}" if after[slot] == "none" else after[slot] for slot in slots]
    return (
        (*names, f"qk-{after['qk_norm']}")
        if "qk_norm" in changed and after["qk_norm"]
        else (*names,)
    )


def describe_changes(
    before: Overrides, after: Overrides, options: Mapping[str, Option]
) -> list[str]:
    return [*_variant_changes(before, after), *_other_changes(before, after, options)]


def labels_for(config: Config, experiment: str, own: Iterable[Overrides]) -> Labels:
    """`own` are the experiment's layers, which need not be valid without the flags."""
    registry = config.registry
    defaults = {key: option.default for key, option in registry.options.items()}
    plain = with_default_budget(defaults | merge(parse_overrides(layer, registry) for layer in own))
    added = _variant_changes(plain, config.settings)
    return Labels(
        experiment=experiment,
        # `rmsnorm+swiglu` for the baseline with two variants; `diary+rope` for another experiment.
        name="+".join(added if experiment == "baseline" and added else [experiment, *added]),
        variants=_variant_changes(defaults, config.settings),
        changes=tuple(_other_changes(plain, config.settings, registry.options)),
    )


def protocol_settings(protocol: str, registry: Registry) -> Overrides:
    return merge(parse_overrides(layer, registry) for layer in registry.protocol(protocol).layers)


def protocol_diff(config: Config) -> list[str]:
    """Where a config is not what its protocol lays down."""
    if not (name := config.training.protocol):
        return []
    registry = config.registry
    pure = Config(registry, protocol_settings(name, registry)).settings
    return describe_changes(pure, config.settings, registry.options)
