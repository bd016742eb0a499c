"""Recording which code a run depends on, so that a result from other code is not reused."""

import ast
import functools
import importlib.metadata
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gptlab.config.registry import Origin, Registry
from gptlab.config.resolve import Config
from gptlab.plugins.numerics import CORE_FOLDER, core_files, numerics_version
from gptlab.plugins.reads import files_read_by
from gptlab.support.files import file_hash, fingerprint
from gptlab.support.source_code import parse_file, source_fingerprint

PLUGIN_INPUT = "plugin "
"""How the names of `file_fingerprints` begin among a run's inputs."""
KEPT_WEIGHTS_INPUT = "kept weights"
"""The name among a run's inputs of the weights that its plugins freeze or load."""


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
    contents = {file: file.read_bytes() for file in files}
    return Origin(kind, name, version, path, source, tuple(files), contents)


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

    The keys are `core`, `SLOT=NAME`, `file PATH of NAME`, and `plugin NAME` for another file that
    has side effects. Code that has no file gets None.
    """
    fingerprints = {"core": core_origin().source}
    fingerprints |= file_fingerprints(side_effects(config, config.registry))
    for variant in config.variants:
        origin = config.registry.origin(variant)
        if origin != core_origin():
            fingerprints[f"{variant.slot}={variant.name}"] = origin.source
        for file, content_hash in files_read_by(origin).items():
            if origin.path and file.is_relative_to(origin.path.parent):
                file = file.relative_to(origin.path.parent)  # so that the project can be moved
            fingerprints[f"file {file.as_posix()} of {variant.name}"] = content_hash[:16]
    return fingerprints


def side_effects(config: Config, registry: Registry) -> list[Origin]:
    """Return the registry's files that have side effects, and none of the config's variants."""
    providers = {config.registry.origin(variant).path for variant in config.variants}
    origins = registry.file_origins.values()
    return [each for each in origins if each.has_side_effects and each.path not in providers]


def file_fingerprints(origins: Iterable[Origin]) -> dict[str, str]:
    """Return a fingerprint of each plugin file and the files that it read, under `plugin NAME`."""
    by_name: dict[str, list[object]] = {}
    for origin in dict.fromkeys(origins):
        by_name.setdefault(origin.name, []).append([origin.source, *files_read_by(origin).values()])
    return {f"{PLUGIN_INPUT}{name}": fingerprint(parts) for name, parts in by_name.items()}


def library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that can affect a run's results."""
    names = ("gptlab", "torch", "numpy", "tiktoken", "rustbpe")
    return {"python": platform.python_version()} | {name: _version(name) for name in names}


_version = functools.cache(importlib.metadata.version)
