"""Making an arm of the champion with an idea on top, and planning an arm's trial.

Each arm has a registry of its own, so two ideas may give their variants the same name.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.api import configure
from gptlab.config import (
    BUDGETS,
    CORE_OPTIONS,
    SLOTS,
    Choice,
    DeviceConfig,
    OutputConfig,
    Overrides,
    Registry,
    flag,
    is_modifier,
    join_choices,
    keys_of,
    merge,
    parse_choices,
    parse_overrides,
    protocol_settings,
)
from gptlab.plugins import load_registry
from gptlab_experiments.board.sources import Idea
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.isolation import isolate_arms
from gptlab_experiments.study.parse_arms import parse_arms, plugins_of_arms
from gptlab_experiments.study.plan import ArmDefinition
from gptlab_experiments.study.scaling import apply_protocol
from gptlab_experiments.study.trials import Trial, first_trials

DEFAULT_PROTOCOL = "proxy"
_SHARED = {"protocol", "seed", "val_half", "compile", *keys_of(OutputConfig)}
"""The settings that are the board's, whatever an idea's experiment says."""


@dataclass(frozen=True)
class Setup:
    """What all the arms of one command share."""

    board: str
    """The absolute path of the board's folder, which an arm's plugin files are relative to."""
    flags: list[dict[str, Any]]
    plugins: list[str]
    """The files of --plugin."""

    def files_of(self, arm: ArmDefinition) -> list[Path]:
        """Return the paths of the arm's own plugin files."""
        return [Path(self.board, file).resolve() for file in arm.plugins]

    def with_flags(self, **flags: Any) -> "Setup":
        """Return a copy with more flags, which override the others."""
        return dataclasses.replace(self, flags=[*self.flags, flags])


def plan_trial(
    arm: ArmDefinition, setup: Setup, commits: dict[str, str] | None = None, quietly: bool = True
) -> Trial:
    """Import the arm's plugins, and return its trial at the first screening seed."""
    files = setup.files_of(arm)
    registry = load_compatible([*files, *map(Path, setup.plugins)])
    may_be_unused = registry.owners.keys() & set(itertools.chain(*setup.flags))
    own = [{"protocol": DEFAULT_PROTOCOL}, *arm.own]
    overrides = [*setup.flags, *arm.changes, {"val_half": "first"}]
    config = configure(
        arm.experiment, own, overrides, registry, may_be_unused.difference(*arm.changes)
    )
    design = Arm(arm.name, is_placebo=arm.is_placebo)
    groups = first_trials(
        [{design: config}], None, {} if commits is None else commits, quietly=quietly
    )
    located = dataclasses.replace(arm, plugins=tuple(map(str, files)))
    trial = isolate_arms(apply_protocol(groups, None), [located])[0][0]
    return dataclasses.replace(trial, phase="screening")


def join(
    idea: Idea, champion: ArmDefinition | None, slots: Mapping[str, str], setup: Setup
) -> tuple[ArmDefinition, list[str]]:
    """Import an idea, and return the arm that is the champion with its changes, and any caveats.

    `slots` are the champion's variants. With no champion, the idea is returned as it is.
    """
    earlier = setup.files_of(champion) if champion else []
    # Not just any `idea.file`, since an unrelated script must never be run.
    brought = [idea.file] if idea.is_plain_plugin else plugins_of_arms([idea.spec])
    own = [*load_registry(brought).files, *idea.plugins]
    # A file that defines one of the champion's variants anew takes the place of the champion's.
    registry = load_compatible([*own, *earlier, *map(Path, setup.plugins)])
    files = [file for file in dict.fromkeys([*earlier, *own]) if file in registry.files]
    arm = dataclasses.replace(_parse(idea, registry), file=None, plugins=tuple(map(str, files)))
    if not champion:
        return arm, []
    change, caveats = _change_of(arm, setup)
    caveats += [
        f"a variant has the same name as one of the champion's, so it replaces {file.name} there"
        for file in earlier
        if file not in files
    ]
    for slot in change.keys() & slots.keys():
        change[slot] = _stack(slot, slots[slot], change[slot], registry)
    weak, strong = (
        [{key: value for key, value in each.items() if key in registry.options} for each in sources]
        for sources in (champion.own, champion.changes)
    )
    arm = dataclasses.replace(arm, experiment=champion.experiment)
    return dataclasses.replace(arm, own=[*weak], changes=[*strong, change]), caveats


def _parse(idea: Idea, registry: Registry) -> ArmDefinition:
    """Return an idea as a change to the baseline. A plain plugin selects all its variants."""
    if not idea.is_plain_plugin:
        return parse_arms(["baseline", idea.spec], registry)[1]
    offered = (variant for variant in registry if registry.origin(variant).path == idea.file)
    by_slot = itertools.groupby(offered, key=lambda variant: variant.slot)
    settings = {slot: "+".join(each.name for each in variants) for slot, variants in by_slot}
    return ArmDefinition(idea.name, idea.name, [parse_overrides(settings, registry)], [])


def _change_of(arm: ArmDefinition, setup: Setup) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that an idea changes, and a caveat for each that a flag overrides."""
    if fixed := sorted(_SHARED & merge(arm.changes).keys()):
        raise GptlabError(f"A board's arms have the same {flag(fixed[0])}, so no idea may set it.")
    flags, own = merge(setup.flags), merge(arm.own)
    beaten = {*flags, *(BUDGETS if flags.keys() & BUDGETS else ())} - _SHARED
    caveats = [
        f"the command's flags override its {flag(key)}"
        for key, value in own.items()
        if key in beaten - set(keys_of(DeviceConfig)) and value != flags.get(key)
    ]
    kept = {key: value for key, value in own.items() if key not in beaten | _SHARED}
    return merge([kept, *arm.changes]), caveats


def _stack(slot: str, champion: str, idea: str, registry: Registry) -> str:
    """Return a slot's value with the idea's variants added to the champion's.

    A modifier is stacked, and a base replaces the base. The slot's default replaces everything.
    """

    def modifies(choice: Choice) -> bool:
        """Return whether the choice names a modifier."""
        return is_modifier(registry.get(slot, choice.name))

    if idea == CORE_OPTIONS[slot].default:
        return idea
    added = parse_choices(idea)
    replaces_base = any(not (each.layers or modifies(each)) for each in added)
    kept = [
        each
        for each in parse_choices(champion)
        if each.name not in (other.name for other in added)
        and (modifies(each) or not replaces_base)
    ]
    return registry.canonical(slot, join_choices(*kept, *added))


def slots_of(trial: Trial) -> dict[str, str]:
    """Return the value of each of the trial's slots. A run on text has no task."""
    return {slot: value for slot in SLOTS if (value := trial.config.settings[slot]) is not None}


def load_compatible(files: Sequence[Path]) -> Registry:
    """Load plugin files, leaving out each that defines what an earlier one has defined."""
    with suppress(GptlabError):
        return load_registry(files)
    kept: list[Path] = []
    for file in files:
        load_registry([file])  # a file that fails by itself is an error
        with suppress(GptlabError):
            kept = load_registry([*kept, file]).files
    return load_registry(kept)


def simplify(arm: ArmDefinition, trial: Trial, all_flags: Sequence[Overrides]) -> ArmDefinition:
    """Return the arm with the settings that its trial uses, such that they stand by themselves.

    It takes on the variant of each of its options, and the flags' options for each of its variants.
    """
    settings, owners = trial.config.settings, trial.config.registry.owners
    own, changes, flags = (
        {key: value for key, value in merge(sources).items() if key in settings}
        for sources in (arm.own, arm.changes, all_flags)
    )
    slots = {owners[key].slot for key in own | changes if key in owners}
    own = {slot: settings[slot] for slot in sorted(slots)} | own
    own |= {k: v for k, v in flags.items() if k in owners and owners[k].slot in own | changes}
    own = {key: value for key, value in own.items() if key not in changes}
    return dataclasses.replace(arm, own=[own], changes=[changes])


def files_needed(arm: ArmDefinition, trial: Trial, setup: Setup) -> list[Path]:
    """Return the plugin files that the arm itself needs, and not just its flags or protocol."""
    config, registry = trial.config, trial.config.registry
    protocol = config.training.protocol
    shared = merge([protocol_settings(protocol, registry) if protocol else {}, *setup.flags])
    own = merge([*arm.own, *arm.changes])
    only_shared = registry.selected({key: shared[key] for key in shared if key not in own})
    variants = set(config.variants) - set(only_shared)
    wanted = {*setup.files_of(arm), *(registry.origin(variant).path for variant in variants)}
    return [file for file in trial.plugins if file in wanted]
