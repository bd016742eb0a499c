"""Tracking the data files that plugins read while they are imported and while a model is built.

Python's audit hook reports each `open`. A hook cannot be removed, so it and its records last as
long as the process, as the imported modules do.
"""

import functools
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gptlab.config.registry import Origin
from gptlab.support.files import file_hash

_SOURCE_LOADERS = ("<frozen importlib", linecache.__file__)
"""Modules that only open Python source, which is fingerprinted separately."""
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")


class _OpenCall(NamedTuple):
    path: Path
    is_for_writing: bool
    callers: set[str]
    """The source files on the call stack."""


_active_trackers: list[list[_OpenCall]] = []
"""The calls seen so far by each `track_file_reads` that is in progress, innermost last."""
_reads_by_source_file: dict[str, dict[Path, str]] = {}
"""For each source file, the files that its code has read, with their hashes at that time."""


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
                _reads_by_source_file.setdefault(caller, {})[path] = content_hash


def files_read_by(origin: Origin) -> dict[Path, str]:
    """Return the data files that a plugin's code has read, with their hashes at that time."""
    reads: dict[Path, str] = {}
    for file in origin.files:
        reads |= _reads_by_source_file.get(str(file), {})
    return reads


def forget_reads(origin: Origin) -> None:
    """Discard the record of the files that a plugin has read, before it is imported again."""
    for file in origin.files:
        _reads_by_source_file.pop(str(file), None)


@functools.cache
def _install_audit_hook() -> None:
    """Install the audit hook that records opened files, once in each process."""
    sys.addaudithook(_record_open)


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    """Record an audit event and its callers, if it opens a file while reads are being tracked."""
    if event != "open" or not _active_trackers or isinstance(arguments[0], int):
        return
    path = Path(os.fsdecode(arguments[0])).absolute()
    if str(path).startswith(_SYSTEM_FOLDERS):
        return
    stack = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe().f_back))
    callers = itertools.takewhile(lambda file: not file.startswith(_SOURCE_LOADERS), stack)
    is_for_writing = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    _active_trackers[-1].append(_OpenCall(path, is_for_writing, set(callers)))
