"""Which code a run depends on, so that a result can be traced and a stale one is not reused."""

import ast
import functools
import importlib.metadata
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab.config.options import flag
from gptlab.config.registry import Origin, Registry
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
            for imported in _imported_names(file, package):
                for neighbour in (f"{imported}.py", imported):
                    found = _python_files(path.parent / neighbour)
                    files.extend(each for each in found if each not in files)
    source = None
    if package and name == "gptlab":
        source = numerics_version(path.parent, path.stem, source_fingerprint(files))
    # Stored runs know other plugins by exactly these hashes, so they must never change.
    hash_of = _without_docstrings if package else file_hash
    source = source or fingerprint([hash_of(file) for file in files])
    return Origin(kind, name, version, path, source, tuple(files))


def _without_docstrings(file: Path) -> str:
    tree = parse_file(file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return ast.unparse(tree)


def _python_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(path.rglob("*.py"))


def _imported_names(file: Path, package: str) -> list[str]:
    nodes = list(ast.walk(parse_file(file)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        names += [f"{node.module or package}.{alias.name}" for alias in node.names]
    return sorted(
        {name.removeprefix(f"{package}.").partition(".")[0] for name in names if name[0] != "."}
    )


def code_fingerprints(config: Config) -> dict[str, str | None]:
    """Fingerprints of the `core`, and of each plugin's SLOT=NAME and the files that it has read.

    None for code that has no file.
    """
    found = {"core": core_origin().source}
    for variant in config.variants:
        origin = config.registry.origin(variant)
        if origin != core_origin():
            found[f"{variant.slot}={variant.name}"] = origin.source
        for file, content in files_read_by(origin).items():
            # Relative where it can be, so that a project can move.
            is_beside = origin.path and file.is_relative_to(origin.path.parent)
            name = file.relative_to(origin.path.parent) if origin.path and is_beside else file
            found[f"file {name.as_posix()} of {variant.name}"] = content[:16]
    return found


def library_versions() -> dict[str, str]:
    names = ("gptlab", "torch", "numpy", "tiktoken", "rustbpe")
    return {"python": platform.python_version()} | {name: _version(name) for name in names}


_version = functools.cache(importlib.metadata.version)


@dataclass(frozen=True)
class PluginRecord:
    kind: Literal["package", "file", "memory"]
    name: str
    version: str | None
    source: str | None
    variants: tuple[tuple[str, str], ...]
    """Those that a run uses, each as its slot and its name."""


def plugins_needed(config: Config) -> list[PluginRecord]:
    supplied: dict[Origin, list[tuple[str, str]]] = {}
    for variant in config.variants:
        origin = config.registry.origin(variant)
        supplied.setdefault(origin, []).append((variant.slot, variant.name))
    return [
        PluginRecord(origin.kind, origin.name, origin.version, origin.source, (*variants,))
        for origin, variants in supplied.items()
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
    """In which each name means what it did when `folder` was trained.

    A stored file only names its plugins. Running one always takes the user's own --plugin.
    """
    ours = {(variant.slot, variant.name): variant for variant in registry.overridable}

    def was_ours(plugin: PluginRecord, name: tuple[str, str]) -> bool:
        origin = registry.overridable[ours[name]]
        now = registry.get(*name) if name in registry else ours[name]
        if now != ours[name] and registry.origin(now).name == origin.name:
            return plugin.source == origin.source  # a user's file that lies among gptlab's own
        return (plugin.kind, plugin.name) == (origin.kind, origin.name)

    used = [(plugin, name) for plugin in plugins for name in plugin.variants if name in ours]
    registry = registry.with_builtins(ours[name] for plugin, name in used if was_ours(plugin, name))
    namesakes = [name for plugin, name in used if not was_ours(plugin, name)]

    def is_absent(name: tuple[str, str]) -> bool:
        return name not in registry or (name in namesakes and registry.get(*name) == ours[name])

    missing = []
    for plugin in plugins:
        absent = [f"{flag(s)} {n}" for s, n in plugin.variants if is_absent((s, n))]
        remedy = {
            "package": f"install the package {plugin.name}, if you trust it",
            "file": f"pass --plugin with the path of {plugin.name}, if you trust it",
            "memory": "it was defined in Python; pass it in plugins=[...] or with --plugin",
        }[plugin.kind]
        missing += [f"  {', '.join(absent)}: {remedy}."] if absent else []
    if missing:
        lines = [f"{folder} needs plugins that are not loaded:", *missing, *registry.failures]
        raise GptlabError("\n".join(lines))
    return registry
