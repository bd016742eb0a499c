"""Finding plugins and filling a fresh registry from them."""

import functools
import importlib.metadata
import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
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
from gptlab.data.token_cache import load_corpus
from gptlab.model.build import build_meta_model, check_choices_built
from gptlab.plugins import hooks
from gptlab.plugins.definitions import Definition
from gptlab.plugins.importing import import_file
from gptlab.plugins.provenance import core_origin, origin_of
from gptlab.plugins.reads import track_file_reads
from gptlab.support.errors import GptlabError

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
    # Before they run, so that an empty list which they then fill is known for a log.
    Definition(variant for variant in registry if registry.origin(variant).kind == "memory")
    return registry


def resolve_all(
    overrides: Sequence[Overrides],
    registry: Registry,
    may_be_unused: Collection[str] = (),
    vocab_size: int | None = None,
) -> Config:
    """Merge `overrides` into a Config that also lists the variants that others build by name.

    This is `resolve`, plus building the model on the meta device to discover those variants. A
    plugin that loads weights may need the true `vocab_size`. If that is None, the text is read.
    """

    def find_built(config: Config) -> list[Variant]:
        """Build the model on the meta device, and return every variant that it contains."""
        nonlocal vocab_size
        with track_file_reads():
            try:
                model = build_meta_model(config.with_vocabulary(vocab_size))
            except Exception:
                if vocab_size or not config.has_plugins:
                    raise
                vocab_size = _read_vocab_size(config)
                model = build_meta_model(config, vocab_size)
        check_choices_built(config, model)
        return [registry.get(slot, name) for slot, name in model.variants]

    return resolve(overrides, registry, may_be_unused, find_built).with_vocabulary(vocab_size)


def _read_vocab_size(config: Config) -> int | None:
    """Tokenize the config's text and return its vocabulary's size, or else --vocab-size."""
    with suppress(GptlabError):  # the plugin's own error comes first
        return load_corpus(config.data, config.registry).vocab_size
    return config.data.vocab_size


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
    if origin.path:
        registry.file_origins[origin.path] = origin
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
        architectures = [each for result in manager.hook.gptlab_architectures() for each in result]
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
    registry.architectures |= {each.model_type: each for each in architectures}
    listeners: list[Any] = manager.hook.gptlab_listeners.get_hookimpls()
    registry.listener_hooks += [hook.function for hook in listeners]
    if listeners and origin.path:
        registry.listener_files.add(origin.path)
    if (listeners or formats) and origin.kind == "memory":
        registry.is_in_memory = True
    protocol = getattr(plugin, "protocol", None)
    if isinstance(protocol, ExperimentBase):
        file, regimes = getattr(plugin, "__file__", None), getattr(plugin, "regimes", None)
        described = protocol.name, overrides_of(protocol), plugin.__doc__ or "", origin
        registry.add_protocol(Protocol(*described, Path(file) if file else None, regimes))
        return True
    return bool(manager.get_hookcallers(plugin))
