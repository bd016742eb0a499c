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
"""The path of a Python file, a single variant, or a module or other object with hooks."""


def load_registry(plugins: Iterable[Plugin] = ()) -> Registry:
    """Return a new registry with GPT-2's own parts, every installed plugin, and `plugins`."""
    registry = Registry()
    _register_hooks(registry, hooks, core_origin())
    for entry in sorted(importlib.metadata.entry_points(group="gptlab"), key=lambda e: e.name):
        _register_installed(registry, entry)
    seen: list[object] = []
    for plugin in as_plugins(plugins):
        _register_user_plugin(registry, plugin, Origin("memory", "a Python object"), seen)
    return registry


def resolve_all(
    overrides: Sequence[Overrides], registry: Registry, may_be_unused: Collection[str] = ()
) -> Config:
    """Merge `overrides` into a Config that also lists the variants that others build by name.

    This is `resolve`, plus building the model on the meta device to discover those variants.
    """

    def find_built(config: Config) -> list[Variant]:
        """Build the model on the meta device, and return every variant that it contains."""
        with track_file_reads():
            model = build_meta_model(config, vocab_size=2)
        check_choices_built(config, model)
        return [registry.get(slot, name) for slot, name in model.variants]

    return resolve(overrides, registry, may_be_unused, find_built)


def as_plugins(plugins: Iterable[Plugin]) -> tuple[Plugin, ...]:
    """Return `plugins` as a tuple, accepting a single plugin in place of a list."""
    if isinstance(plugins, Iterable) and not isinstance(plugins, str):
        return tuple(plugins)
    return (plugins,)


def _register_installed(registry: Registry, entry: importlib.metadata.EntryPoint) -> None:
    """Import and register the plugin at an installed package's entry point.

    If it is a package with no hooks, each of its public modules is registered as a plugin.
    """
    assert entry.dist is not None
    name, version = entry.dist.name, entry.dist.version
    plugin = _try_import(registry, entry.load, name)
    if plugin is None:
        return
    top_package = sys.modules[entry.module.partition(".")[0]]
    if _register_hooks(registry, plugin, _package_origin(name, version, _path_of(top_package))):
        return
    for module_info in pkgutil.iter_modules(getattr(plugin, "__path__", ())):
        if module_info.name.startswith("_"):
            continue
        load = functools.partial(importlib.import_module, f"{plugin.__name__}.{module_info.name}")
        if module := _try_import(registry, load, f"{module_info.name} of {name}"):
            origin = _package_origin(name, version, _path_of(module), plugin.__name__)
            _register_hooks(registry, module, origin)


def _try_import(registry: Registry, load: Callable[[], Any], plugin_name: str) -> Any:
    """Return `load()`. If it raises, add the error to `registry.failures` and return None."""
    try:
        with track_file_reads():
            return load()
    except Exception as error:
        # One broken plugin should not stop the runs that do not need it.
        failure = f"{type(error).__name__}: {error}"
        registry.failures.append(f"Plugin {plugin_name} failed to import: {failure}")
        return None


@functools.cache  # like its modules: this process keeps running the source that it imported
def _package_origin(name: str, version: str, path: Path, package: str = "") -> Origin:
    """Return the origin of an installed plugin, with a fingerprint of its source."""
    return origin_of("package", name, version, path, package)


def _path_of(module: ModuleType) -> Path:
    """Return a package's folder, or a plain module's file."""
    if hasattr(module, "__path__"):
        return Path(next(iter(module.__path__)))
    return Path(str(module.__file__))


def _register_user_plugin(
    registry: Registry, plugin: Plugin, origin: Origin, seen: list[object]
) -> None:
    """Register a file, a variant or an object that the user passed, unless it is in `seen`."""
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
    # A file that defines an experiment or a protocol also loads the plugins that these list.
    experiment = getattr(plugin, "experiment", None)
    for definition in (experiment, getattr(plugin, "protocol", None)):
        for dependency in getattr(definition, "plugins", ()):
            _register_user_plugin(registry, dependency, origin, seen)
    if not _register_hooks(registry, plugin, origin) and experiment is None:
        raise GptlabError(
            f"Plugin {origin} has no hook. Define gptlab_variants(), gptlab_listeners() or "
            "gptlab_formats() and mark it with @gptlab.hookimpl, or set "
            "`protocol = gptlab.Experiment(...)`."
        )


def _register_hooks(registry: Registry, plugin: object, origin: Origin) -> bool:
    """Register a plugin's variants, formats, listeners and protocol. Return whether it has any."""
    # Each plugin gets its own manager, so that the origin of each variant is known.
    manager = pluggy.PluginManager("gptlab")
    manager.add_hookspecs(hooks.Hooks)
    try:
        manager.register(plugin, str(origin))
        manager.check_pending()
        variants = [variant for result in manager.hook.gptlab_variants() for variant in result]
        formats = [format for result in manager.hook.gptlab_formats() for format in result]
    except Exception as error:
        raise GptlabError(f"Plugin {origin} failed: {type(error).__name__}: {error}") from error
    variant_hooks = manager.hook.gptlab_variants.get_hookimpls()
    overridable = origin.name == core_origin().name and any(hook.trylast for hook in variant_hooks)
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
    if (listeners or formats) and origin.kind == "memory":
        registry.is_in_memory = True
    protocol = getattr(plugin, "protocol", None)
    if isinstance(protocol, ExperimentBase):
        registry.add_protocol(
            Protocol(protocol.name, overrides_of(protocol), plugin.__doc__ or "", origin)
        )
        return True
    return bool(manager.get_hookcallers(plugin))


_imported_files: dict[Path, tuple[ModuleType, Origin]] = {}


def import_file(path: Path) -> tuple[ModuleType, Origin]:
    """Import a user's Python file, which may import other files in its folder.

    The module is cached until the file, a file that it imports, or a file that it read changes.
    """
    with read_errors(path):
        if not path.is_file():
            raise GptlabError(f"{path} does not exist, or is not a file.")
        origin = origin_of("file", path.name, None, path)
        source = path.read_bytes()
    if path in _imported_files:
        module, cached_origin = _imported_files[path]
        if cached_origin == origin and not _has_read_changed_file(origin):
            return module, cached_origin
        del _imported_files[path]
        forget_reads(origin)
        _unload_modules(cached_origin.files)
    module = _execute_module(f"gptlab_file_{fingerprint(str(path), origin.source)}", path, source)
    _imported_files[path] = module, origin
    return module, origin


def _has_read_changed_file(origin: Origin) -> bool:
    """Return whether a data file that the plugin read has since been changed or deleted."""
    return any(
        not file.is_file() or file_hash(file) != old_hash
        for file, old_hash in files_read_by(origin).items()
    )


def _unload_modules(files: Iterable[Path]) -> None:
    """Remove the modules of these source files from `sys.modules`, so that they import anew."""
    paths = set(map(str, files))
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") in paths:
            del sys.modules[name]


def _execute_module(name: str, path: Path, source: bytes) -> ModuleType:
    """Run `source` as a new module, and turn any error into a GptlabError that names its line."""
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path.append(str(path.parent))
    try:
        # importlib's bytecode cache would miss an edit made within the same second.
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
    return module
