"""Recording which code a run depends on, so that a result from other code is not reused."""

import ast
import functools
import importlib.metadata
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab.config.options import flag
from gptlab.config.registry import Origin, Registry, Variant
from gptlab.config.resolve import Config
from gptlab.plugins.numerics import CORE_FOLDER, core_files, numerics_version
from gptlab.plugins.reads import files_read_by
from gptlab.support.errors import GptlabError
from gptlab.support.files import file_hash, fingerprint
from gptlab.support.source_code import parse_file, source_fingerprint


@functools.cache  # like its modules: this process keeps running the source that it imported
def core_origin() -> Origin:
    """Return the origin of GPT-2's own parts, whose `source` is the version of their numerics."""
    source = source_fingerprint(core_files())
    version = numerics_version(CORE_FOLDER, "core", source)
    return Origin("package", "gptlab", _version("gptlab"), CORE_FOLDER, version or source)


def origin_of(kind: Any, name: str, version: str | None, path: Path, package: str = "") -> Origin:
    """Return the origin of a plugin's folder, or of its file and the neighbours that it imports.

    `package` names the installed package that the file or folder is a module of.
    """
    files = _python_files(path)
    if package or kind == "file":
        for file in files:  # the list grows as imports are found
            for module in _imported_names(file, package):
                for neighbour in (f"{module}.py", module):
                    neighbour_files = _python_files(path.parent / neighbour)
                    files.extend(each for each in neighbour_files if each not in files)
    source = None
    if package and name == "gptlab":
        source = numerics_version(path.parent, path.stem, source_fingerprint(files))
    # Stored runs know other plugins by exactly these hashes, so they must never change.
    hash_of = _without_docstrings if package else file_hash
    source = source or fingerprint([hash_of(file) for file in files])
    return Origin(kind, name, version, path, source, tuple(files))


def _without_docstrings(file: Path) -> str:
    """Return a file's source in a normal form, without comments and with docstrings blanked."""
    tree = parse_file(file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return ast.unparse(tree)


def _python_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, the .py files under a folder, or nothing for a missing path."""
    return [path] if path.is_file() else sorted(path.rglob("*.py"))


def _imported_names(file: Path, package: str) -> list[str]:
    """Return the top-level modules that `file` imports. Those in `package` count as top-level."""
    names = []
    for node in ast.walk(parse_file(file)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module or package}.{alias.name}" for alias in node.names]
    return sorted(
        {name.removeprefix(f"{package}.").partition(".")[0] for name in names if name[0] != "."}
    )


def code_fingerprints(config: Config) -> dict[str, str | None]:
    """Return fingerprints of the core, of each selected variant, and of the files that they read.

    The keys are `core`, `SLOT=NAME` and `file PATH of NAME`. Code that has no file gets None.
    """
    fingerprints = {"core": core_origin().source}
    for variant in config.variants:
        origin = config.registry.origin(variant)
        if origin != core_origin():
            fingerprints[f"{variant.slot}={variant.name}"] = origin.source
        for file, content_hash in files_read_by(origin).items():
            if origin.path and file.is_relative_to(origin.path.parent):
                file = file.relative_to(origin.path.parent)  # so that the project can be moved
            fingerprints[f"file {file.as_posix()} of {variant.name}"] = content_hash[:16]
    return fingerprints


def library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that can affect a run's results."""
    names = ("gptlab", "torch", "numpy", "tiktoken", "rustbpe")
    return {"python": platform.python_version()} | {name: _version(name) for name in names}


_version = functools.cache(importlib.metadata.version)


@dataclass(frozen=True)
class PluginRecord:
    """What a run's config.json stores about one plugin that the run uses."""

    kind: Literal["package", "file", "memory"]
    name: str
    version: str | None
    source: str | None
    variants: tuple[tuple[str, str], ...]
    """The plugin's variants that the run uses, each as (slot, name)."""


def plugins_needed(config: Config) -> list[PluginRecord]:
    """Return a record of each plugin that provides one of the config's variants."""
    variants_by_origin: dict[Origin, list[tuple[str, str]]] = {}
    for variant in config.variants:
        origin = config.registry.origin(variant)
        variants_by_origin.setdefault(origin, []).append((variant.slot, variant.name))
    return [
        PluginRecord(origin.kind, origin.name, origin.version, origin.source, tuple(variants))
        for origin, variants in variants_by_origin.items()
    ]


def changed_plugins(stored: Sequence[PluginRecord], registry: Registry) -> list[str]:
    """Return the names of a run's plugins whose source is no longer what it recorded."""
    changed = [
        plugin.name
        for plugin in stored
        for slot, name in plugin.variants
        if registry.origin(registry.get(slot, name)).source != plugin.source
    ]
    return list(dict.fromkeys(changed))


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
