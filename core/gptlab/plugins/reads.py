"""Tracking what plugins load: modules at any time, and data files while a model is built.

Python's audit hook reports each `open` and each module that is run. A hook cannot be removed, so it
and its records last as long as the process, as the imported modules do.
"""

import functools
import importlib.util
import itertools
import linecache
import os
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gptlab.config.registry import Origin
from gptlab.support.files import file_hash

_SOURCE_LOADERS = ("<frozen importlib", linecache.__file__, __file__)
"""Modules that only open Python source, which is fingerprinted separately."""
_IMPORTERS = (
    *("<frozen ", runpy.__file__, str(Path(runpy.__file__).with_name("importlib"))),
    str(Path(__file__).parent),
)
"""Modules that run another module for their caller."""
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_OWN_PACKAGES = ("gptlab", "gptlab_variants", "gptlab_experiments")


class _OpenCall(NamedTuple):
    path: Path
    is_for_writing: bool
    callers: set[str]
    """The source files on the call stack."""


_active_trackers: list[list[_OpenCall]] = []
"""The calls seen so far by each `track_file_reads` that is in progress, innermost last."""
_reads_by_source_file: dict[Path, dict[Path, str]] = {}
"""For each source file, the files that its code has read, with their hashes at that time."""
_modules_by_source_file: dict[Path, dict[Path, bytes]] = {}
"""For each of the user's source files, the user's modules that it has loaded, with their source."""


@functools.cache
def is_users_file(name: str) -> bool:
    """Return whether a module's file or folder is the user's: not Python's, nor a library's."""
    path = Path(name)
    if name.startswith("<") or {"site-packages", "dist-packages"}.intersection(path.parts):
        return False
    return not any(map(path.is_relative_to, _library_folders()))


@functools.cache
def _library_folders() -> list[Path]:
    """Return the folders of the standard library and of gptlab, which a clone has elsewhere."""
    specs = filter(None, map(importlib.util.find_spec, _OWN_PACKAGES))
    folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    return [*map(Path, folders), Path(sysconfig.get_path("stdlib"))]


@contextmanager
def track_file_reads() -> Iterator[None]:
    """Record which files are read inside the context, and by whose code, for `files_read_by`."""
    _install_audit_hook()
    _active_trackers.append([])
    try:
        yield
    finally:
        calls = _active_trackers.pop()
    # A file that is also written is the plugin's own log or cache, and not an input.
    outputs = {call.path for call in calls if call.is_for_writing}
    for path, _, callers in calls:
        if callers and path not in outputs and os.access(path, os.R_OK) and path.is_file():
            content_hash = file_hash(path)
            for caller in callers:
                _reads_by_source_file.setdefault(Path(caller).resolve(), {})[path] = content_hash


def source_loaded_by(origin: Origin) -> dict[Path, bytes]:
    """Return the source of a plugin's files, and of the user's modules that it has loaded."""
    found = dict(origin.contents)
    files = list(found)
    for file in files:  # the list grows as modules are found
        loaded = _modules_by_source_file.get(file.resolve(), {}) if not origin.is_builtin else {}
        files += (each for each in loaded if each not in found)
        found = loaded | found
    return found


def files_read_by(origin: Origin) -> dict[Path, str]:
    """Return the data files that a plugin's code has read, with their hashes at that time."""
    reads: dict[Path, str] = {}
    for file in origin.contents:
        reads |= _reads_by_source_file.get(file.resolve(), {})
    return reads


def forget_loads(files: Iterable[Path]) -> None:
    """Discard the record of what these source files have loaded, before they are imported again."""
    for file in files:
        _reads_by_source_file.pop(file.resolve(), None)
        _modules_by_source_file.pop(file.resolve(), None)


def record_module(file: str) -> None:
    """Record that the nearest caller outside the import system has loaded the module in `file`."""
    importer = next((name for name in _call_stack() if not name.startswith(_IMPORTERS)), "<")
    # A library's own imports, such as of the code that torch.compile writes, are not the user's.
    if is_users_file(importer):
        with suppress(OSError):
            path = Path(file).resolve()
            loaded = _modules_by_source_file.setdefault(Path(importer).resolve(), {})
            loaded[path] = path.read_bytes()


def _call_stack() -> Iterator[str]:
    """Yield the source file of each frame on the call stack, innermost first."""
    return (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe().f_back))


@functools.cache
def _install_audit_hook() -> None:
    """Install the audit hook, once in each process."""
    _library_folders()  # or the hook would search for them in the middle of an import
    sys.addaudithook(_record_event)


def _record_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Record an audit event if it runs a user's module, or opens a file while reads are tracked."""
    if event == "exec" and is_users_file(file := getattr(arguments[0], "co_filename", "<")):
        record_module(file)
    if event != "open" or not _active_trackers or isinstance(arguments[0], int):
        return
    path = Path(os.fsdecode(arguments[0])).absolute()
    if str(path).startswith(_SYSTEM_FOLDERS) or path.parent.suffix in (".dist-info", ".egg-info"):
        return
    stack = itertools.dropwhile(lambda file: file == __file__, _call_stack())
    callers = itertools.takewhile(lambda file: not file.startswith(_SOURCE_LOADERS), stack)
    is_for_writing = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    _active_trackers[-1].append(_OpenCall(path, is_for_writing, set(callers)))
