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
from gptlab.plugins.reads import files_read_by
from gptlab.support.errors import GptlabError
from gptlab.support.files import file_hash, fingerprint

_AFFECTS_NUMBERS = (
    *("model", "training", "support/seeds.py", "plugins/hooks.py"),
    *("data/batches.py", "data/corpus.py", "data/tokenizer.py"),
    *("storage/checkpoint.py", "storage/huggingface.py"),
)
"""The rest of the core only leads to settings and text, which are fingerprinted themselves."""
_EXCEPT = ("__init__.py", "generate.py", "memory.py", "signals.py")


@functools.cache  # as its modules are: this process keeps running the text that it imported
def core_origin() -> Origin:
    root = Path(__file__).parents[1]
    # A part that has moved fails here, rather than dropping out of the fingerprint.
    files = [
        file for part in _AFFECTS_NUMBERS for file in _python_files(root / part) or [root / part]
    ]
    source = fingerprint([_without_prose(file) for file in files if file.name not in _EXCEPT])
    return Origin("package", "gptlab", _version("gptlab"), root, source)


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return ast.parse("")  # in a neighbouring folder, but never run


def _without_prose(file: Path) -> str:
    tree = _parsed(file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None  # a docstring
    return ast.unparse(tree)


def origin_of(kind: Any, name: str, version: str | None, path: Path, package: str = "") -> Origin:
    """Of a folder, or of a file with the neighbours that it imports, in `package` if it has one."""
    files = _python_files(path)
    for file in files if package or kind == "file" else ():  # grows as it goes
        for imported in _imported_names(file, package):
            for neighbour in (f"{imported}.py", imported):
                found = _python_files(path.parent / neighbour)
                files.extend(each for each in found if each not in files)
    # Stored runs know other plugins by their bytes.
    source = fingerprint([*map(_without_prose if package else file_hash, files)])
    return Origin(kind, name, version, path, source, (*files,))


def _python_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(path.rglob("*.py"))


def _imported_names(file: Path, package: str) -> list[str]:
    nodes = list(ast.walk(_parsed(file)))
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
