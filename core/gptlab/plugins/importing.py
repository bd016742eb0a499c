"""Importing a user's file so that it gets its own helpers, whatever was imported before it.

Python keeps one module for each name, so a second `import helper` would get the first plugin's.
"""

import dataclasses
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from gptlab.config.registry import Origin
from gptlab.plugins.provenance import origin_of
from gptlab.plugins.reads import (
    files_read_by,
    forget_loads,
    is_users_file,
    record_module,
    source_loaded_by,
    track_file_reads,
)
from gptlab.support.errors import GptlabError
from gptlab.support.files import file_hash, fingerprint, read_errors
from gptlab.support.source_code import has_side_effects


class _Imported(NamedTuple):
    """A plugin file that this process has imported."""

    module: ModuleType
    origin: Origin
    helpers: dict[str, ModuleType]
    """The user's other modules that it imported, by name."""
    folders: list[str]
    """What it put in front on `sys.path`."""


_imported: dict[Path, _Imported] = {}
_added_to_path: set[str] = set()
"""The folders that plugins have left on `sys.path`."""


def import_file(path: Path) -> tuple[ModuleType, Origin]:
    """Import a user's Python file, which may import other files in its folder.

    The module is cached until the file, a module that it loaded, or a file that it read changes.
    """
    with read_errors(path):
        if not path.is_file():
            raise GptlabError(f"{path} does not exist, or is not a file.")
        origin = origin_of("file", path.name, None, path)
    cached = _imported.get(path)
    if cached and cached.origin.source == origin.source and not _has_changed(cached.origin):
        _prefer(cached)
        return cached.module, cached.origin
    for each in [*_imported]:
        if each == path or _has_changed(_imported[each].origin):
            _unload(each)
    name = f"gptlab_file_{fingerprint(str(path), origin.source)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    with _own_imports(path.parent) as helpers:
        _execute(module, path, origin.contents[path])
    contents = source_loaded_by(origin)
    acts = any(map(has_side_effects, contents.values()))
    origin = dataclasses.replace(origin, contents=contents, has_side_effects=acts)
    folders = list(itertools.takewhile(_added_to_path.__contains__, sys.path))
    _imported[path] = _Imported(module, origin, helpers, folders)
    _prefer(_imported[path])
    return module, origin


def _prefer(plugin: _Imported) -> None:
    """Let an import inside one of the plugin's functions find its modules, and not another's."""
    others = [each.origin for each in _imported.values() if each is not plugin]
    late = {file for each in others for file in source_loaded_by(each).keys() - each.contents}
    for name, module in _users_modules().items() if late else ():
        if _file_of(module) in late:
            del sys.modules[name]
    of_plugins = [None, *(each for other in _imported.values() for each in other.helpers.values())]
    for name, module in plugin.helpers.items():
        if sys.modules.get(name) in of_plugins:  # the calling program's own modules stay
            sys.modules[name] = module
    sys.path[:] = *plugin.folders, *(entry for entry in sys.path if entry not in plugin.folders)


def _has_changed(origin: Origin) -> bool:
    """Return whether a module or a data file that the plugin loaded has changed or is gone."""
    sources, data = source_loaded_by(origin).items(), files_read_by(origin).items()
    return any(not file.is_file() or file.read_bytes() != old for file, old in sources) or any(
        not file.is_file() or file_hash(file) != old for file, old in data
    )


def _unload(path: Path) -> None:
    """Forget an imported plugin and its modules, except those that another plugin still uses."""
    _, origin, helpers, _ = _imported.pop(path)
    in_use = {file for each in _imported.values() for file in each.origin.contents}
    files = source_loaded_by(origin).keys() - in_use
    forget_loads([path, *files])
    for name, module in _users_modules().items():
        if module is helpers.get(name) or _file_of(module) in files:
            del sys.modules[name]


def _execute(module: ModuleType, path: Path, source: bytes) -> None:
    """Run `source` in `module`, and turn any error into a GptlabError that names its line."""
    try:
        with track_file_reads():
            exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f" at line {lines[-1]}" if lines else ""
        raise GptlabError(
            f"{path} failed to import{place}: {type(error).__name__}: {error}"
        ) from error


@contextmanager
def _own_imports(folder: Path) -> Iterator[dict[str, ModuleType]]:
    """Hide other plugins' modules, and search `folder`. Yield the modules that are then imported.

    The dict is filled on exit. If the block raises, those modules are unloaded instead.
    """
    others = [module for each in _imported.values() for module in each.helpers.values()]
    hidden = {
        name: sys.modules.pop(name)
        for name, module in _users_modules().items()
        if module in others or _is_shadowed(name, module, folder)
    }
    visible, helpers = _users_modules(), dict[str, ModuleType]()
    finder = _Finder(folder, [*others, *hidden.values()])
    try:
        with _searching(folder, finder):
            yield helpers
        helpers |= {name: each for name, each in _users_modules().items() if name not in visible}
    finally:
        for name in _users_modules().keys() - visible.keys() - helpers.keys():
            del sys.modules[name]
        # The calling program gets its own modules back. Among plugins, the latest has the name.
        for name, module in hidden.items():
            if module not in others or name not in helpers:
                sys.modules[name] = module


@contextmanager
def _searching(folder: Path, finder: "_Finder") -> Iterator[None]:
    """Put `folder` first on the import path, and take off what other plugins have put there."""
    before, wrote_no_bytecode = sys.path.copy(), sys.dont_write_bytecode
    start = [entry for entry in before if entry not in _added_to_path]
    sys.path[:] = str(folder), *start
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    sys.dont_write_bytecode = True  # that cache would miss an edit made within the same second
    PathFinder.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
        sys.meta_path.remove(finder)
        after = _without_one(sys.path, str(folder))
        _added_to_path.update(set(after) - set(start))
        sys.path[:] = *after, *(entry for entry in before if entry not in after)


def _without_one(entries: Sequence[str], entry: str) -> list[str]:
    """Return `entries` without the first copy of `entry`."""
    index = entries.index(entry) if entry in entries else len(entries)
    return [*entries[:index], *entries[index + 1 :]]


class _Finder(Loader):
    """Finds a plugin's imports. A file that is already loaded is not run a second time."""

    def __init__(self, folder: Path, loaded: Sequence[ModuleType]) -> None:
        self._folder = str(folder)
        self._loaded: Mapping[tuple[str, Path | None], ModuleType] = {
            (module.__name__, _file_of(module)): module for module in loaded
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return where the module `name` is, or None to leave the search to Python."""
        # A file beside the plugin, such as random.py, must not replace a library.
        library = PathFinder.find_spec(name, path or _without_one(sys.path, self._folder))
        if library and library.origin and not is_users_file(library.origin):
            return library
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and (name, Path(spec.origin).resolve()) in self._loaded:
            return ModuleSpec(name, self, origin=spec.origin)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Put the module that is already loaded in place of the new, empty `module`."""
        assert module.__spec__
        file = str(module.__spec__.origin)
        sys.modules[module.__name__] = self._loaded[module.__name__, Path(file).resolve()]
        record_module(file)


def _users_modules() -> dict[str, ModuleType]:
    """Return the loaded modules that are the user's own, by name."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType and name != "__main__" and is_users_file(_place_of(module))
    }


def _place_of(module: ModuleType) -> str:
    """Return a module's file, a namespace package's folder, or "<none>"."""
    if file := vars(module).get("__file__"):
        return str(file)
    folders = getattr(vars(module).get("__path__"), "_path", ())  # iterating would search again
    return str(next(iter(folders), "<none>"))


def _file_of(module: ModuleType) -> Path | None:
    """Return the real path of a module's file, if it has one."""
    file = vars(module).get("__file__")
    return Path(file).resolve() if file else None


def _is_shadowed(name: str, module: ModuleType, folder: Path) -> bool:
    """Return whether the calling program's `module` has a namesake in a plugin's `folder`."""
    top = name.partition(".")[0]
    namesakes = {folder / f"{top}.py", folder / top / "__init__.py"}
    place = Path(_place_of(module)).resolve()
    if place in map(Path.resolve, namesakes) or place.is_relative_to(folder / top):
        return False
    return any(file.is_file() for file in namesakes)
