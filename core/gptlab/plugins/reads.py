"""Noticing the files that plugins read while they are imported and while a model is built.

Python's audit hook sees each `open`. It belongs to the process, as the imported modules do, and so
does what it has seen.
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
from typing import Any

from gptlab.config.registry import Origin
from gptlab.support.files import file_hash

_LOADERS = ("<frozen importlib", linecache.__file__)
"""What these open is source, which is tracked as such."""
_SYSTEM = ("/proc/", "/sys/", "/dev/")

_watching: list[list[tuple[Path, bool, set[str]]]] = []
_read_by: dict[str, dict[Path, str]] = {}
"""By source file: what its code has read, with the hash that it had then."""


@contextmanager
def track_file_reads() -> Iterator[None]:
    _add_hook()
    _watching.append([])
    try:
        yield
    finally:
        opened = _watching.pop()
    written = {path for path, writes, _ in opened if writes}  # a log or a cache of its own
    for path, _, callers in opened:
        if callers and path not in written and os.access(path, os.R_OK) and path.is_file():
            content = file_hash(path)
            for caller in callers:
                _read_by.setdefault(caller, {})[path] = content


def files_read_by(origin: Origin) -> dict[Path, str]:
    return {p: h for file in origin.files for p, h in _read_by.get(str(file), {}).items()}


def forget_reads(origin: Origin) -> None:
    for file in origin.files:
        _read_by.pop(str(file), None)


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watching or isinstance(arguments[0], int):
        return
    path = Path(os.fsdecode(arguments[0])).absolute()
    stack = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe().f_back))
    callers = itertools.takewhile(lambda file: not file.startswith(_LOADERS), stack)
    if not str(path).startswith(_SYSTEM):
        writes = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        _watching[-1].append((path, writes, set(callers)))
