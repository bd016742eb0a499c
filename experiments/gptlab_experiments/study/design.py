"""From a plan to its groups of arms and their configs, under --vary, --ablate and --factorial."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gptlab import GptlabError
from gptlab.api import configure
from gptlab.config import (
    BUDGETS,
    Config,
    Overrides,
    Registry,
    diff,
    flag,
    hyphenated,
    key_of,
    parse_overrides,
)
from gptlab.support import fingerprint, note
from gptlab_experiments.study import factorial
from gptlab_experiments.study.arms import Arm, format_settings
from gptlab_experiments.study.parse_arms import check_may_differ
from gptlab_experiments.study.plan import ArmDefinition, Plan
from gptlab_experiments.study.tuned_values import central_values, parse_tune

GroupConfigs = dict[Arm, Config]
"""Each arm of one group with its config, the control first."""
_MAX_GROUPS = 100


def configure_arms(plan: Plan, registry: Registry) -> list[GroupConfigs]:
    """Return a group of arms, with their configs, for each combination of --vary's values."""
    options, varied = plan.settings, _parse_vary(plan, registry)
    tuned = central_values(parse_tune(plan, registry))
    changed = {key for arm in plan.arms for change in arm.changes for key in change}
    if clashes := sorted(tuned.keys() & {*varied, *changed}):
        raise GptlabError(f"--tune chooses {flag(clashes[0])}, so no arm or --vary may set it.")
    # A variant's option that is given to all arms reaches only those that select the variant.
    variant_keys = registry.owners.keys() & {*varied, *tuned, *itertools.chain(*plan.flags)}
    arms = plan.arms
    if len(arms) == 1 and varied and not options.ablate:  # the first key's values are the arms
        key = next(iter(varied))
        arms = [
            arms[0].with_change(f"{hyphenated(key)}={text}", parse_overrides({key: text}, registry))
            for text in varied.pop(key)
        ]
    if len(arms) < (1 if options.ablate else 2):
        raise GptlabError(
            "A study needs a control and an arm, as in `run-exp study baseline rope`, "
            "or one arm and --vary or --ablate."
        )

    def configure_arm(arm: ArmDefinition, varied_values: Overrides) -> Config:
        """Resolve the arm's config, with the study's flags and this group's values of --vary."""
        may_be_unused = variant_keys.difference(*arm.changes)
        overrides = [*plan.flags, *arm.changes, {**varied_values, **tuned}]
        config = configure(arm.experiment, arm.own, overrides, registry, may_be_unused)
        if arm.is_placebo and config.training.init_from:
            raise GptlabError("placebo needs other initial weights, which --init-from rules out.")
        return config

    def configure_group(values: Sequence[str]) -> GroupConfigs:
        """Return the group in which the keys of --vary have `values`."""
        texts = dict(zip(varied, values, strict=True))
        to_config = partial(configure_arm, varied_values=parse_overrides(texts, registry))
        group = {Arm(arm.name, is_placebo=arm.is_placebo): to_config(arm) for arm in arms}
        if options.ablate:
            group |= _ablation_arms(arms[0], group, to_config)
        if options.factorial:
            group |= _factorial_arms(arms[0], group, to_config)
        vary = {hyphenated(key): registry.options[key].parse(text) for key, text in texts.items()}
        group = {
            dataclasses.replace(arm, vary=vary or None, title=format_settings(vary)): config
            for arm, config in group.items()
        }
        check_arms_differ(group)
        return group

    groups = [configure_group(values) for values in itertools.product(*varied.values())]
    configs = [config for group in groups for config in group.values()]
    if unused := sorted(variant_keys.difference(*(config.settings for config in configs))):
        raise GptlabError(
            f"{flag(unused[0])} belongs to {registry.owners[unused[0]].name}, which no arm selects."
        )
    return groups


def _parse_vary(plan: Plan, registry: Registry) -> dict[str, list[str]]:
    """Return each key of --vary with its values as typed. Raise if something else sets the key."""
    set_by = {key: "an arm" for arm in plan.arms for change in arm.changes for key in change}
    varied: dict[str, list[str]] = {}
    num_groups = 1
    for text in plan.settings.vary or ():
        name, equals, listed = text.partition("=")
        key = key_of(name)
        values = [value.strip() for value in listed.strip(", ").split(",")]
        changes = [parse_overrides({key: value}, registry) for value in values if equals]
        for change in changes:
            check_may_differ(change)
        if len({fingerprint(change) for change in changes}) < max(2, len(values)):
            raise GptlabError("--vary takes a key and two or more different values: width=64,128.")
        affected = BUDGETS if key in BUDGETS else changes[0]
        if clashes := sorted(set_by.keys() & affected):
            raise GptlabError(f"Both --vary and {set_by[clashes[0]]} set {flag(key)}. Keep one.")
        set_by |= dict.fromkeys(affected, "another --vary")
        varied[key] = values
        num_groups *= len(values)
    if num_groups > _MAX_GROUPS:
        raise GptlabError(
            f"--vary would make {num_groups} groups of arms, and the limit is {_MAX_GROUPS}. "
            "Give fewer values."
        )
    if plan.settings.tune_lr and "lr" in set_by:
        raise GptlabError(
            "--tune-lr chooses each arm's learning rate, so no arm or --vary may set lr."
        )
    return varied


def _ablation_arms(
    control: ArmDefinition, group: GroupConfigs, to_config: Callable[[ArmDefinition], Config]
) -> GroupConfigs:
    """Return the arms that --ablate adds to `group`: the control without each of its changes."""
    control_config = next(iter(group.values()))
    protocol = {"protocol": control_config.training.protocol}
    baseline = to_config(ArmDefinition("", "baseline", [protocol], []))
    added = {}
    for name, change in factorial.ablations(baseline, control_config):
        try:
            config = to_config(control.with_change(name, change))
        except GptlabError as error:
            note(f"There is no arm {name}: {error}")
            continue
        if not any(_same_settings(config, other) for other in group.values()):
            added[Arm(name)] = config
    if len(group) + len(added) < 2:
        raise GptlabError(
            f"{control.name} has no change from the baseline for --ablate to take away. Flags "
            "apply to every arm, so give the changes as the control: "
            "`run-exp study norm=rmsnorm,pos=rope --ablate`."
        )
    return added


def _factorial_arms(
    control: ArmDefinition, group: GroupConfigs, to_config: Callable[[ArmDefinition], Config]
) -> GroupConfigs:
    """Return the arms that --factorial adds to `group`: each combination of its arms' changes."""
    (_, control_config), *others = group.items()
    singles = {arm.name: config for arm, config in others if not arm.is_placebo}
    added = {}
    for parts, change in factorial.combinations(control_config, singles).items():
        arm = Arm(" + ".join(parts), parts=parts)
        try:
            added[arm] = to_config(control.with_change(arm.name, change))
        except GptlabError as error:
            raise GptlabError(f"--factorial cannot make {arm.name}. {error}") from None
    return added


def check_arms_differ(group: Mapping[Arm, Config]) -> None:
    """Raise if two arms of a group have the same name or the same settings."""
    for first, second in itertools.combinations(group, 2):
        if first.name == second.name:
            raise GptlabError(f"Two arms are called {first.name}. Drop or rename one.")
        if _same_settings(group[first], group[second]):
            raise GptlabError(
                f"{first.label} and {second.label} resolve to the same config, so there is "
                "nothing to compare. Flags and --match apply to every arm; `placebo` "
                "measures noise."
            )


def _same_settings(*configs: Config) -> bool:
    """Return whether two configs have equal settings, taking an unset tokenizer to be bpe."""
    return not diff(*(c.settings | {"tokenizer": c.data.tokenizer or "bpe"} for c in configs))
