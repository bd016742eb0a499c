"""Which code a run depends on, so that a result can be traced and a stale one is not reused."""

import ast
import functools
import importlib.metadata
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gptlab.config.variants import Origin, Registry
from gptlab.plugins.load import CORE
from gptlab.support.files import file_hash, fingerprint


def library_versions() -> dict[str, str]:
    names = ("gptlab", "torch", "numpy", "tiktoken", "rustbpe")
    return {"python": platform.python_version()} | {name: _version(name) for name in names}


_version = functools.cache(importlib.metadata.version)


def plugins_needed(registry: Registry, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One record for each plugin that supplies a selected variant."""
    supplied: dict[Origin, list[list[str]]] = {}
    for variant in registry.selected(settings):
        supplied.setdefault(registry.origin(variant), []).append([variant.slot, variant.name])
    return [
        {
            "kind": origin.kind,
            "name": origin.name,
            "version": origin.version,
            "source": source_fingerprint(origin),
            "variants": variants,
        }
        for origin, variants in supplied.items()
    ]


def all_sources(registry: Registry) -> dict[str, str | None]:
    """Fingerprints of the `core`, and of the code behind each SLOT=NAME."""
    sources = {origin: source_fingerprint(origin) for origin in set(map(registry.origin, registry))}
    return {"core": core_fingerprint()} | {
        f"{v.slot}={v.name}": sources[registry.origin(v)] for v in registry
    }


def core_fingerprint() -> str | None:
    return source_fingerprint(CORE)


def source_fingerprint(origin: Origin) -> str | None:
    """A package's Python files, or a loose file with the neighbours that it imports."""
    if origin.path is None:
        return None
    if origin.kind == "package":
        return _package_fingerprint(origin.path)
    files = [origin.path]
    for file in files:  # grows as it goes
        for name in _imported_names(file):
            for neighbour in (f"{name}.py", name):
                found = _python_files(origin.path.parent / neighbour)
                files.extend(path for path in found if path not in files)
    return fingerprint([file_hash(path) for path in files])


@functools.cache  # as its modules are: this process keeps running the text that it imported
def _package_fingerprint(path: Path) -> str:
    return fingerprint([file_hash(file) for file in _python_files(path)])


def _python_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(path.rglob("*.py"))


def _imported_names(file: Path) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return []  # in a neighbouring folder, but never run
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return sorted({name.partition(".")[0] for name in names})
