"""Choosing the plugin files that each trial imports, so that one arm's cannot affect another."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from gptlab.config import Registry
from gptlab.plugins import PLUGIN_INPUT, file_fingerprints, load_registry, side_effects
from gptlab.storage import open_source
from gptlab.support import holds_only_settings
from gptlab_experiments.study.launch.exclusive import must_train_here
from gptlab_experiments.study.migrations import arm_files
from gptlab_experiments.study.plan import ArmDefinition
from gptlab_experiments.study.trials import Trial, TrialGroups


def isolate_arms(groups: TrialGroups, arms: Sequence[ArmDefinition]) -> TrialGroups:
    """Return the trials with the files that each imports, and with inputs that cover just those."""
    registry = groups[0][0].config.registry
    if not registry.files:
        return groups
    files_of = {arm.name: _loaded(arm_files(arm, arms[0]), registry) for arm in arms}
    shared = _shared_files(registry, set().union(*files_of.values()))
    registry_with = functools.cache(load_registry)

    def isolate(trial: Trial) -> Trial:
        """Return the trial with its files. An arm that the study made has those of its parts."""
        if trial.needs_this_process or must_train_here(trial.config):
            return dataclasses.replace(trial, plugins=registry.files)  # they are all imported here
        names = [trial.arm.name] if trial.arm.name in files_of else [arms[0].name, *trial.arm.parts]
        own = {file for name in names for file in files_of[name] if _acts(file, registry)}
        wanted = _providers(trial) | own | shared
        files = tuple(file for file in registry.files if file in wanted)
        # Loading a file also loads those that its experiment lists.
        acting = file_fingerprints(side_effects(trial.config, registry_with(files)))
        inputs = {k: v for k, v in trial.inputs.items() if not k.startswith(PLUGIN_INPUT)}
        # A listener that every arm has is taken to be watching only.
        for file in (own | (shared - registry.listener_files)) - _providers(trial):
            inputs[PLUGIN_INPUT + file.name] = registry.file_origins[file].contents_fingerprint
        return dataclasses.replace(trial, plugins=files, inputs=inputs | acting)

    return [[isolate(trial) for trial in group] for group in groups]


def _loaded(stored: Sequence[str], registry: Registry) -> set[Path]:
    """Return the loaded files that these paths name. One that has moved is known by its name."""
    files = set(registry.files)
    moved = {Path(path).name for path in stored if Path(path) not in files}
    return {file for file in files if str(file) in stored or file.name in moved}


def _acts(file: Path, registry: Registry) -> bool:
    """Return whether a file may do anything to a run that uses none of its variants or readers."""
    origin = registry.file_origins[file]
    if origin.has_side_effects or file in registry.listener_files:
        return True
    offers = registry.variant_files | {each.path for _, each in registry.formats.values()}
    # Code that nothing offers is there for some effect, as in `handle = register(hook)`.
    return file not in offers and not holds_only_settings(origin.contents[file])


def _shared_files(registry: Registry, arms_files: set[Path]) -> set[Path]:
    """Return the files that every trial imports: a listener's, say, or a protocol's."""
    # The side effects of a file with variants belong to the arms that select one of them.
    origins = (each for each in registry.file_origins.values() if each.has_side_effects)
    for_some = arms_files | ({origin.path for origin in origins} & registry.variant_files)
    return {file for file in registry.files if _acts(file, registry) and file not in for_some}


def _providers(trial: Trial) -> set[Path | None]:
    """Return the files of the trial's variants and readers, and those of its --init-from model."""
    config, registry = trial.config, trial.config.registry
    configs = [config]
    if config.training.init_from:
        configs.append(open_source(config.training.init_from, registry).config)
    files = {each.registry.origin(v).path for each in configs for v in each.variants}
    readers = trial.prepared.corpus.readers
    return files | {
        origin.path for _, origin in registry.formats.values() if origin.name in readers
    }
