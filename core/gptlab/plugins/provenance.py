"""Which code a run depends on, so that a result can be traced and a stale one is not reused."""

import ast
import functools
import importlib.metadata
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gptlab.config import Config, Origin, Registry, flag
from gptlab.support import GptlabError, file_hash, fingerprint

CORE = Origin("package", "gptlab", importlib.metadata.version("gptlab"), Path(__file__).parents[1])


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
        PluginRecord(
            origin.kind, origin.name, origin.version, source_fingerprint(origin), (*variants,)
        )
        for origin, variants in supplied.items()
    ]


def require_plugins(folder: Path, plugins: Iterable[PluginRecord], registry: Registry) -> None:
    """A stored file only names its plugins. Running one always takes the user's own --plugin."""
    missing = []
    for plugin in plugins:
        absent = [f"{flag(s)} {n}" for s, n in plugin.variants if (s, n) not in registry]
        remedy = {
            "package": f"install the package {plugin.name}, if you trust it",
            "file": f"pass --plugin with the path of {plugin.name}, if you trust it",
            "memory": "it was defined in Python; pass it in plugins=[...] or with --plugin",
        }[plugin.kind]
        missing += [f"  {', '.join(absent)}: {remedy}."] if absent else []
    if missing:
        lines = [f"{folder} needs plugins that are not loaded:", *missing, *registry.failures]
        raise GptlabError("\n".join(lines))


def code_of(config: Config) -> dict[str, str | None]:
    """Fingerprints of the `core`, and of the code behind each SLOT=NAME. None if it has no file."""
    origins = {f"{v.slot}={v.name}": config.registry.origin(v) for v in config.variants}
    return {name: source_fingerprint(origin) for name, origin in ({"core": CORE} | origins).items()}


def core_fingerprint() -> str:
    return str(source_fingerprint(CORE))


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
