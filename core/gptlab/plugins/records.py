"""What a run stores about its plugins, and comparing that with the plugins that are loaded now."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gptlab.config.options import flag
from gptlab.config.registry import Origin, Registry, Variant, is_numerics_version
from gptlab.config.resolve import Config
from gptlab.plugins.definitions import Definition
from gptlab.plugins.provenance import side_effects
from gptlab.plugins.reads import source_loaded_by
from gptlab.support.errors import GptlabError
from gptlab.support.files import fingerprint


@dataclass(frozen=True)
class PluginRecord:
    """What a run's config.json stores about one plugin that the run uses."""

    kind: Literal["package", "file", "memory"]
    name: str
    version: str | None
    source: str | None
    variants: tuple[tuple[str, str], ...]
    """The plugin's variants in the run, as (slot, name). Empty if it only has side effects."""
    modules: tuple[tuple[str, str], ...] | None = None
    """The modules that it loaded beyond `source`, as (path from its folder, hash), if known."""
    definition: str | None = None
    """A hash of the variants' code, if the plugin has no file."""

    @property
    def code(self) -> str | None:
        """A hash of all its code, or None if that is not known."""
        own = self.source or self.definition
        return fingerprint(own, self.modules) if self.modules else own

    @property
    def label(self) -> str:
        """The plugin's name in a message. One with no file goes by its variants."""
        flags = ", ".join(f"{flag(slot)} {name}" for slot, name in self.variants)
        return flags if self.kind == "memory" else self.name


def _variants_by_origin(config: Config) -> dict[Origin, list[Variant]]:
    """Return each plugin that affects a run of `config`, with the variants that it provides."""
    found: dict[Origin, list[Variant]] = {}
    for variant in config.variants:
        found.setdefault(config.registry.origin(variant), []).append(variant)
    return found | {origin: [] for origin in side_effects(config, config.registry)}


def plugins_needed(config: Config) -> list[PluginRecord]:
    """Return a record of each plugin that provides a variant of `config` or has side effects."""
    return [
        PluginRecord(
            origin.kind,
            origin.name,
            origin.version,
            origin.source,
            tuple((variant.slot, variant.name) for variant in variants),
            tuple(sorted(_other_modules(origin, source_loaded_by(origin)).items())),
            Definition(variants).fingerprint if origin.kind == "memory" else None,
        )
        for origin, variants in _variants_by_origin(config).items()
    ]


def _other_modules(origin: Origin, loaded: Mapping[Path, bytes]) -> dict[str, str]:
    """Return the hash of each `loaded` module that is not among the plugin's `files`, by path."""
    covered, found = {file.resolve() for file in origin.files}, {}
    for file, source in loaded.items():
        if origin.path and file.resolve() not in covered:
            # Relative, so that the project can be moved.
            is_near = file.anchor == origin.path.anchor
            path = Path(os.path.relpath(file, origin.path.parent)) if is_near else file
            found[path.as_posix()] = _hash(source)
    return found


def _hash(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def merge_records(
    stored: Sequence[PluginRecord], current: Iterable[PluginRecord]
) -> list[PluginRecord]:
    """Return a run's `stored` records, with the plugins and modules that have since trained it."""
    records = list(stored)
    for new in (each for each in current if not is_numerics_version(each.source)):
        same = [
            old
            for old in records
            if (old.name, old.source) == (new.name, new.source)
            and old.definition in (None, new.definition)
        ]
        if not same:
            records.append(new)
        elif same[0].modules is not None:
            modules = tuple(sorted({*same[0].modules, *(new.modules or ())}))
            records[records.index(same[0])] = dataclasses.replace(same[0], modules=modules)
    return records


def source_files(config: Config) -> Iterator[tuple[Path, bytes]]:
    """Yield the source of the config's plugins, each file with a path under its plugin's hash."""
    for origin, variants in _variants_by_origin(config).items():
        if origin.kind == "memory":
            definition = Definition(variants)
            if text := definition.source():
                yield Path(definition.fingerprint, "definitions.py"), text.encode()
        elif origin.path and not origin.is_builtin:
            loaded = source_loaded_by(origin)
            files = [file for file in loaded if file.anchor == origin.path.anchor]
            root = os.path.commonpath([origin.path.parent, *files])  # so that ../ imports work
            for file in files:
                yield str(origin.source) / file.relative_to(root), loaded[file]


def changed_plugins(stored: Iterable[PluginRecord], registry: Registry) -> list[PluginRecord]:
    """Return those of a run's plugins whose code is no longer what the run recorded."""
    return [plugin for plugin in stored if not _is_unchanged(plugin, registry)]


def _is_unchanged(plugin: PluginRecord, registry: Registry) -> bool:
    """Return whether `registry` has the code that `plugin` records, as far as the record tells."""
    variants = [registry.get(slot, name) for slot, name in plugin.variants]
    if plugin.kind == "memory":
        return plugin.definition in (None, Definition(variants).fingerprint)
    origins = [*map(registry.origin, variants)]
    if is_numerics_version(plugin.source):
        return all(origin.is_builtin for origin in origins)  # a later version runs it as it was
    matches = (
        origin.source == plugin.source and _has_same_modules(plugin, origin)
        for origin in origins or registry.file_origins.values()
    )
    return all(matches) if origins else any(matches)


def _has_same_modules(plugin: PluginRecord, origin: Origin) -> bool:
    """Return whether a plugin has imported no other modules than a run's, and would find those."""
    if plugin.modules is None or origin.path is None:
        return True
    imported = _other_modules(origin, origin.contents)
    # By file name, since a library of the user's need not move with the project.
    stored, now = (
        {(Path(path).name, hash) for path, hash in modules}
        for modules in (plugin.modules, imported.items())
    )
    for path, old_hash in plugin.modules:
        file = origin.path.parent / path
        if file.is_file():  # it may be imported only once the model runs
            is_same = imported.get(path, _hash(file.read_bytes())) == old_hash
        else:
            is_same = (file.name, old_hash) in now
        if not is_same:
            return False
    return now <= stored


def registry_for(folder: Path, plugins: Sequence[PluginRecord], registry: Registry) -> Registry:
    """Return a registry in which each variant's name means what it did when `folder` was trained.

    Raise if one of the `plugins` that the run or study recorded is not loaded. A stored file never
    causes code to be imported: only the user's own --plugin does.
    """
    builtins = {(variant.slot, variant.name): variant for variant in registry.overridable}
    used_builtins, replaced_builtins = [], []
    for plugin in plugins:
        for key in plugin.variants:
            if key not in builtins:
                continue
            if _is_record_of_builtin(plugin, builtins[key], registry):
                used_builtins.append(builtins[key])
            else:
                replaced_builtins.append(builtins[key])
    registry = registry.with_builtins(used_builtins)

    missing = []
    for plugin in plugins:
        flags = [
            f"{flag(slot)} {name}"
            for slot, name in plugin.variants
            if (slot, name) not in registry or registry.get(slot, name) in replaced_builtins
        ]
        if not plugin.variants and plugin.name not in (file.name for file in registry.files):
            flags = ["for its side effects"]
        if flags:
            missing.append(f"  {', '.join(flags)}: {_how_to_load(plugin)}.")
    if missing:
        lines = [f"{folder} needs plugins that are not loaded:", *missing, *registry.failures]
        raise GptlabError("\n".join(lines))
    return registry


def _is_record_of_builtin(plugin: PluginRecord, builtin: Variant, registry: Registry) -> bool:
    """Return whether a stored run used this built-in variant, and not a plugin's of that name."""
    origin = registry.overridable[builtin]
    if (builtin.slot, builtin.name) in registry:
        current = registry.get(builtin.slot, builtin.name)
        if current != builtin and registry.origin(current).name == origin.name:
            # A user's file has been put among gptlab's own, so only the source tells them apart.
            return plugin.source == origin.source
    return (plugin.kind, plugin.name) == (origin.kind, origin.name)


def _how_to_load(plugin: PluginRecord) -> str:
    """Return the advice to print when a stored run needs `plugin` and it is not loaded."""
    return {
        "package": f"install the package {plugin.name}, if you trust it",
        "file": f"pass --plugin with the path of {plugin.name}, if you trust it",
        "memory": "it was defined in Python; pass it in plugins=[...] or with --plugin",
    }[plugin.kind]
