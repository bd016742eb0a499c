"""Remembering what a pass over a large file found, for as long as the file is unchanged."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from gptlab.support.errors import GptlabError
from gptlab.support.files import cache_dir, fingerprint, read_record, write_record

T = TypeVar("T")

_FINE_TICK_NS = 50 * 10**6
_COARSE_TICK_NS = 2 * 10**9
"""How long a file system's clock may stand still, if it does or does not keep parts of a second."""


def cached_scan(path: Path, question: object, scan: Callable[[], T]) -> T:
    """Return the result of `scan`, which reads the file at `path`, calling it only if need be.

    `question` tells apart the scans of one file. It and the result must be JSON values.
    """
    entry = cache_dir() / "scans" / f"{fingerprint(str(path.resolve()), question)}.json"
    started = time.time_ns()
    state = _state_of(path)
    with suppress(GptlabError, KeyError):  # the entry is missing or damaged
        record = read_record(entry)
        if record["checksum"] == fingerprint(state, record["result"]):
            return cast(T, record["result"])
    result = scan()
    # A second write within the tick of the first would leave the file's times as they are.
    changed = max(state["modified"], state["changed"])
    is_settled = started - changed > (_FINE_TICK_NS if changed % 10**9 else _COARSE_TICK_NS)
    if is_settled and _state_of(path) == state:
        with suppress(GptlabError):  # the cache cannot be written, which only costs time
            write_record(entry, {"result": result, "checksum": fingerprint(state, result)})
    return result


def _state_of(path: Path) -> dict[str, int]:
    """Return the facts about a file that change when it is edited or replaced."""
    stat = path.stat()
    return {
        "size": stat.st_size,
        "modified": stat.st_mtime_ns,
        "changed": stat.st_ctime_ns,  # which `cp -p` and `rsync -t` cannot set back
        "inode": stat.st_ino,
    }
