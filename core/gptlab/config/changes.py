"""Finding and describing the differences between two runs' settings."""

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
    """Return the settings that differ, as `{key: [value before, value after]}`.

    Settings that do not define an experiment, such as the seed or the device, are left out.
    """
    changes = {}
    for key in {**before, **after}:
        defines_experiment = key not in CORE_OPTIONS or CORE_OPTIONS[key].affects == "experiment"
        if defines_experiment and before.get(key) != after.get(key):
            changes[key] = [before.get(key), after.get(key)]
    return changes


def _has_derived_value(key: str, settings: Overrides, options: Mapping[str, Option]) -> bool:
    """Return whether the setting `key` is unset, or equals what the other settings would derive."""
    if key not in options or not options[key].derive:
        return False
    derived = with_derived({**settings, key: None}, [*CORE_OPTIONS.values(), options[key]])
    return settings.get(key) in (None, derived[key])


def _other_changes(before: Overrides, after: Overrides, options: Mapping[str, Option]) -> list[str]:
    """Describe each changed setting that is not a choice of variant, as in `width=256`.

    Settings that reveal the user's files are left out, and so are derived ones, such as a default
    --min-lr that follows --lr.
    """
    changes = diff(before, after)
    descriptions = []
    for key, value in after.items():
        if key not in changes:
            continue
        core_option = CORE_OPTIONS.get(key)
        if core_option and (core_option.private or (core_option.slot and value)):
            continue
        if key in BUDGETS and value is None:
            continue  # another budget has replaced it
        if key not in before and key in options and value == options[key].default:
            continue  # a newly selected variant's option, at its default
        if _has_derived_value(key, after, options) and _has_derived_value(key, before, options):
            continue
        descriptions.append(f"{flag(key).removeprefix('--')}={format_value(value)}")
    return descriptions


def _variant_changes(before: Overrides, after: Overrides) -> tuple[str, ...]:
    """Return the names of the variants that `after` selects in place of those in `before`."""
    changes = diff(before, after)
    slots = [slot for slot in SLOTS if slot in changes and after[slot]]
    names = [f"no-{slot}" if after[slot] == "none" else after[slot] for slot in slots]
    if "qk_norm" in changes and after["qk_norm"]:
        names.append(f"qk-{after['qk_norm']}")
    return tuple(names)


def describe_changes(
    before: Overrides, after: Overrides, options: Mapping[str, Option]
) -> list[str]:
    """Describe how `after` differs from `before`, as in `["rmsnorm", "width=256"]`."""
    return [*_variant_changes(before, after), *_other_changes(before, after, options)]


def labels_for(
    config: Config, experiment: str, experiment_overrides: Iterable[Overrides]
) -> Labels:
    """Name a run after its experiment, and after the ways in which `config` differs from that."""
    registry = config.registry
    defaults = {key: option.default for key, option in registry.options.items()}
    # No Config is built, since an experiment's settings need not be valid without the flags.
    merged = merge(parse_overrides(overrides, registry) for overrides in experiment_overrides)
    experiment_settings = with_default_budget(defaults | merged)
    added = _variant_changes(experiment_settings, config.settings)
    return Labels(
        experiment=experiment,
        # `rmsnorm+swiglu` for the baseline with two variants; `diary+rope` for another experiment.
        name="+".join(added if experiment == "baseline" and added else [experiment, *added]),
        variants=_variant_changes(defaults, config.settings),
        changes=tuple(_other_changes(experiment_settings, config.settings, registry.options)),
    )


def protocol_settings(protocol: str, registry: Registry) -> Overrides:
    """Return the settings that the named protocol sets."""
    return merge(parse_overrides(each, registry) for each in registry.protocol(protocol).overrides)


def protocol_diff(config: Config) -> list[str]:
    """Describe each setting in which `config` departs from its --protocol, if it has one."""
    protocol, registry = config.training.protocol, config.registry
    if not protocol:
        return []
    expected = Config(registry, protocol_settings(protocol, registry)).settings
    return describe_changes(expected, config.settings, registry.options)
