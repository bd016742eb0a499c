"""--ablate and --factorial: taking a config's changes apart, and putting changes together."""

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
    keys_of,
    merge,
)
from gptlab_experiments.study.arms import pairs

MOST_CROSSED = 6
_NOT_ABLATED = {*BUDGETS, *keys_of(DataConfig), "eval_tokens", "init_from", "precision"}
"""Without these it would be another task, rather than a plainer way to do this one."""


def ablations(plain: Config, control: Config) -> Iterator[tuple[str, Overrides]]:
    """For each departure of `control` from `plain`, a name and the change that undoes it."""
    for key, value in changes_between(control, plain, of=control).items():
        if key in _NOT_ABLATED:
            continue
        if not _is_stack(key):
            yield f"without {pairs({flag(key)[2:]: control.settings[key]})}", {key: value}
            continue
        ours, theirs = _choices(control, key), _choices(plain, key)
        if ours == [CORE_OPTIONS[key].default]:
            yield f"without {key}={ours[0]}", {key: value}
            continue
        for choice in (choice for choice in ours if choice not in theirs):
            rest = "+".join(other for other in ours if other != choice)
            name = f"{key}={choice}" if choice == "none" else choice
            yield f"without {name}", {key: rest or value}


def combinations(control: Config, arms: Mapping[str, Config]) -> dict[tuple[str, ...], Overrides]:
    """By their names, each set of two or more arms, as one change to the control."""
    if not 2 <= len(arms) <= MOST_CROSSED:
        raise GptlabError(
            f"--factorial crosses 2 to {MOST_CROSSED} changes, not {len(arms)}, as in "
            "`run-exp study baseline rope swiglu --factorial`."
        )
    changes = {name: changes_between(control, arm, of=arm) for name, arm in arms.items()}
    for one, other in itertools.combinations(arms, 2):
        _refuse_conflict(one, other, changes)
    found: dict[tuple[str, ...], Overrides] = {}
    for size in range(2, len(arms) + 1):
        for names in itertools.combinations(arms, size):
            together = merge(changes[name] for name in names)
            for key in filter(_is_stack, together):
                together[key] = _stacked(key, control, [arms[name] for name in names])
            found[names] = together
    return found


def changes_between(before: Config, after: Config, of: Config) -> dict[str, object]:
    """The settings `of` one of the two that must be given to make `before` into `after`."""
    options, changes = before.registry.options, {}
    for key in diff(before.given, after.given):
        was, now = (side.settings.get(key, options[key].default) for side in (before, after))
        if key in of.settings and was != now:
            # What was left to be derived is left so again, where that can be said.
            is_derived = key not in after.given and options[key].optional and options[key].derive
            changes[key] = None if is_derived else now
    return changes


def _is_stack(key: str) -> bool:
    return key in CORE_OPTIONS and CORE_OPTIONS[key].slot == key


def _choices(config: Config, slot: str) -> list[str]:
    return str(config.settings[slot]).split("+")


def _stacked(slot: str, control: Config, arms: list[Config]) -> str:
    """Two arms may each add to one slot, as `gqa` and `gated` do."""
    first, stacks = _choices(control, slot), [_choices(arm, slot) for arm in arms]
    kept = [choice for choice in first if all(choice in stack for stack in stacks)]
    added = [choice for stack in stacks for choice in stack if choice not in first]
    return "+".join(dict.fromkeys(kept + added)) or CORE_OPTIONS[slot].default


def _refuse_conflict(one: str, other: str, changes: Mapping[str, Overrides]) -> None:
    ours, theirs = changes[one], changes[other]
    keys = [k for k in ours if k in theirs and ours[k] != theirs[k] and not _is_stack(k)]
    clashes = [*map(flag, keys)] or ["the budget"] * all(c.keys() & BUDGETS for c in (ours, theirs))
    for clash in clashes:
        raise GptlabError(
            f"{one} and {other} both set {clash}, so --factorial cannot combine them. "
            "Drop one, or use --vary."
        )
