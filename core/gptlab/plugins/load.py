"""Finding plugins and filling a fresh registry from them."""

import functools
import importlib.metadata
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from gptlab.config.formats import Format
from gptlab.config.registry import (
    ExperimentBase,
    Origin,
    Protocol,
    Registry,
    Variant,
    overrides_of,
)
from gptlab.config.resolve import Config, Overrides, resolve
from gptlab.model.build import build_meta_model, check_choices_built
from gptlab.plugins import hooks
from gptlab.plugins.provenance import core_origin, origin_of
from gptlab.plugins.reads import files_read_by, forget_reads, track_file_reads
from gptlab.support.errors import GptlabError
from gptlab.support.files import file_hash, fingerprint, read_errors

Plugin = str | os.PathLike[str] | Variant | object
"""A file, one variant, or a module or other object with hooks."""


def load_registry(plugins: Iterable[Plugin] = ()) -> Registry:
    """GPT-2's parts, every installed plugin, and `plugins`."""
    registry = Registry()
    _register(registry, hooks, core_origin())
    for entry in sorted(importlib.metadata.entry_points(group="gptlab"), key=lambda e: e.name):
        _register_installed(registry, entry)
    seen: list[object] = []
    for plugin in as_plugins(plugins):
        _register_given(registry, plugin, Origin("memory", "a Python object"), seen)
    return registry


def resolve_all(
    layers: Sequence[Overrides], registry: Registry, spare: Collection[str] = ()
) -> Config:
    """`resolve`, with the variants that others build by name, which only building shows."""

    def find_built(config: Config) -> list[Variant]:
        with track_file_reads():
            model = build_meta_model(config, vocab_size=2)
        check_choices_built(config, model)
        return [registry.get(*each) for each in model.variants]

    return resolve(layers, registry, spare, find_built)


def as_plugins(given: Iterable[Plugin]) -> tuple[Plugin, ...]:
    """A lone plugin needs no list around it."""
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _register_installed(registry: Registry, entry: importlib.metadata.EntryPoint) -> None:
    """A package with no hook of its own stands for its modules, each with its own source."""
    assert entry.dist is not None
    name, version = entry.dist.name, entry.dist.version

    def imported(load: Callable[[], Any], called: str) -> Any:
        try:
            with track_file_reads():
                return load()
        except Exception as error:
            # One broken plugin should not stop the runs that do not need it.
            failure = f"{type(error).__name__}: {error}"
            registry.failures.append(f"Plugin {called} failed to import: {failure}")
            return None

    if (plugin := imported(entry.load, name)) is None:
        return
    top = sys.modules[entry.module.partition(".")[0]]
    if _register(registry, plugin, _installed(name, version, _path_of(top))):
        return
    for found in pkgutil.iter_modules(getattr(plugin, "__path__", ())):
        load = functools.partial(importlib.import_module, f"{plugin.__name__}.{found.name}")
        if not found.name.startswith("_") and (module := imported(load, f"{found.name} of {name}")):
            _register(
                registry, module, _installed(name, version, _path_of(module), plugin.__name__)
            )


_installed = functools.cache(functools.partial(origin_of, "package"))
"""Cached as modules are: this process keeps running the text that it imported."""


def _path_of(module: ModuleType) -> Path:
    return Path(
        next(iter(module.__path__)) if hasattr(module, "__path__") else str(module.__file__)
    )


def _register_given(registry: Registry, plugin: Plugin, origin: Origin, seen: list[object]) -> None:
    if isinstance(plugin, str | os.PathLike):
        path = Path(plugin).expanduser().resolve()
        plugin, origin = import_file(path)
    if plugin in seen:
        return
    seen.append(plugin)
    if origin.path and origin.path not in registry.files:
        registry.files.append(origin.path)
    if isinstance(plugin, Variant):
        registry.add(plugin, origin)
        return
    # An experiment's or a protocol's file stands for the plugins that it brings along.
    experiment = getattr(plugin, "experiment", None)
    for named in (experiment, getattr(plugin, "protocol", None)):
        for brought in getattr(named, "plugins", ()):
            _register_given(registry, brought, origin, seen)
    if not _register(registry, plugin, origin) and experiment is None:
        raise GptlabError(
            f"Plugin {origin} has no hook. Define gptlab_variants(), gptlab_listeners() or "
            "gptlab_formats() and mark it with @gptlab.hookimpl, or set "
            "`protocol = gptlab.Experiment(...)`."
        )


def _register(registry: Registry, plugin: object, origin: Origin) -> bool:
    # A manager of its own tells which plugin each variant came from.
    manager = pluggy.PluginManager("gptlab")
    manager.add_hookspecs(hooks.Hooks)
    try:
        manager.register(plugin, str(origin))
        manager.check_pending()
        variants = [variant for found in manager.hook.gptlab_variants() for variant in found]
        formats = [format for found in manager.hook.gptlab_formats() for format in found]
    except Exception as error:
        raise GptlabError(f"Plugin {origin} failed: {type(error).__name__}: {error}") from error
    hooks_given = manager.hook.gptlab_variants.get_hookimpls()
    overridable = origin.name == core_origin().name and any(hook.trylast for hook in hooks_given)
    for variant in variants:
        if not isinstance(variant, Variant):
            raise GptlabError(f"Plugin {origin} must return a list of gptlab.Variant records.")
        registry.add(variant, origin, overridable)
    for format in formats:
        if not isinstance(format, Format):
            raise GptlabError(f"Plugin {origin} must return a list of gptlab.Format records.")
        registry.add_format(format, origin)
    listeners: list[Any] = manager.hook.gptlab_listeners.get_hookimpls()
    registry.listener_hooks += [hook.function for hook in listeners]
    registry.is_in_memory |= bool(listeners or formats) and origin.kind == "memory"
    if isinstance(named := getattr(plugin, "protocol", None), ExperimentBase):
        registry.add_protocol(
            Protocol(named.name, overrides_of(named), plugin.__doc__ or "", origin)
        )
        return True
    return bool(manager.get_hookcallers(plugin))


_imported: dict[Path, tuple[ModuleType, Origin]] = {}


def import_file(path: Path) -> tuple[ModuleType, Origin]:
    """Run a user's file, and again if it or what it read changes. It can import its neighbours."""
    with read_errors(path):
        if not path.is_file():
            raise GptlabError(f"{path} does not exist, or is not a file.")
        origin, source = origin_of("file", path.name, None, path), path.read_bytes()
    if path in _imported:
        reads = files_read_by(origin).items()
        is_stale = any(not file.is_file() or file_hash(file) != was for file, was in reads)
        if _imported[path][1] == origin and not is_stale:
            return _imported[path]
        forget_reads(origin)
        neighbours = set(map(str, _imported.pop(path)[1].files))
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType) and vars(module).get("__file__") in neighbours:
                del sys.modules[name]
    name = f"gptlab_file_{fingerprint(str(path), origin.source)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))
    try:
        # Not importlib: its bytecode cache misses an edit made within the same second.
        with track_file_reads():
            exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f" at line {lines[-1]}" if lines else ""
        raise GptlabError(
            f"{path} failed to import{place}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(path.parent))
    _imported[path] = module, origin
    return module, origin
