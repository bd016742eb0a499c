"""--ablate and --factorial: undoing a config's changes one by one, and combining changes."""

import itertools
from collections.abc import Iterator, Mapping

from gptlab import GptlabError
from gptlab.config import (
    BUDGETS,
    CORE_OPTIONS,
    Config,
    DataConfig,
    Overrides,
    diff,
    flag,
    hyphenated,
    keys_of,
    merge,
)
from gptlab_experiments.study.arms import format_settings

MAX_FACTORS = 6
_NOT_ABLATED = {*BUDGETS, *keys_of(DataConfig), "eval_tokens", "init_from", "precision"}
"""Undoing one of these would change the task, rather than the way of doing it."""


def ablations(baseline: Config, control: Config) -> Iterator[tuple[str, Overrides]]:
    """Yield a name and an undoing change for each way that `control` differs from `baseline`."""
    for key, value in _changes_between(control, baseline, limited_to=control).items():
        if key in _NOT_ABLATED:
            continue
        if not _is_slot(key):
            setting = format_settings({hyphenated(key): control.settings[key]})
            yield f"without {setting}", {key: value}
            continue
        variants = _variants_in(control, key)
        if variants == [CORE_OPTIONS[key].default]:
            yield f"without {key}={variants[0]}", {key: value}
            continue
        for variant in variants:
            if variant not in _variants_in(baseline, key):
                rest = "+".join(other for other in variants if other != variant)
                if rest and key == "optimizer" and variant == variants[0]:
                    rest = f"{_variants_in(baseline, key)[0]}+{rest}"  # or its base would be kept
                name = f"{key}={variant}" if variant == "none" else variant
                yield f"without {name}", {key: rest or value}


def combinations(control: Config, arms: Mapping[str, Config]) -> dict[tuple[str, ...], Overrides]:
    """Map the names of each set of two or more arms to their combined change to `control`."""
    if not 2 <= len(arms) <= MAX_FACTORS:
        raise GptlabError(
            f"--factorial combines 2 to {MAX_FACTORS} changes, not {len(arms)}, as in "
            "`run-exp study baseline rope swiglu --factorial`."
        )
    changes = {name: _changes_between(control, arm, limited_to=arm) for name, arm in arms.items()}
    for first, second in itertools.combinations(arms, 2):
        _check_combinable(first, second, changes)
    combined: dict[tuple[str, ...], Overrides] = {}
    for size in range(2, len(arms) + 1):
        for names in itertools.combinations(arms, size):
            change = merge(changes[name] for name in names)
            for slot in filter(_is_slot, change):
                change[slot] = _combine_variants(slot, control, [arms[name] for name in names])
            combined[names] = change
    return combined


def _changes_between(before: Config, after: Config, limited_to: Config) -> dict[str, object]:
    """Return the overrides that turn `before` into `after`, for the keys that `limited_to` has."""
    changes = {}
    for key in diff(before.given, after.given):
        option = before.registry.options[key]
        old, new = (config.settings.get(key, option.default) for config in (before, after))
        if key in limited_to.settings and old != new:
            # A setting that `after` derives from others becomes None, so that it is derived again.
            is_derived = key not in after.given and option.optional and option.derive
            changes[key] = None if is_derived else new
    return changes


def _is_slot(key: str) -> bool:
    """Return whether the setting `key` selects variants, as --attn does."""
    return key in CORE_OPTIONS and CORE_OPTIONS[key].slot == key


def _variants_in(config: Config, slot: str) -> list[str]:
    """Return the names of the variants that `config` selects in `slot`: ["gqa", "window"]."""
    return str(config.settings[slot]).split("+")


def _combine_variants(slot: str, control: Config, arms: list[Config]) -> str:
    """Return the value of `slot` with every arm's additions and removals, such as "gqa+gated"."""
    in_control = _variants_in(control, slot)
    in_arms = [_variants_in(arm, slot) for arm in arms]
    kept = [variant for variant in in_control if all(variant in names for names in in_arms)]
    added = [variant for names in in_arms for variant in names if variant not in in_control]
    return "+".join(dict.fromkeys(kept + added)) or CORE_OPTIONS[slot].default


def _check_combinable(first: str, second: str, changes: Mapping[str, Overrides]) -> None:
    """Raise if the arms named `first` and `second` give one setting two values, or two budgets."""
    one, other = changes[first], changes[second]
    keys = [key for key in one if key in other and one[key] != other[key] and not _is_slot(key)]
    if keys:
        clash = flag(keys[0])
    elif one.keys() & BUDGETS and other.keys() & BUDGETS:
        clash = "the budget"
    else:
        return
    raise GptlabError(
        f"{first} and {second} both set {clash}, so --factorial cannot combine them. "
        "Drop one, or use --vary."
    )
