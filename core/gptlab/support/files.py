"""Atomic writes, folder locks, versioned JSON files and hashes."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import filelock
import platformdirs
import pydantic

from gptlab.support.errors import DamagedError, FolderInUseError, GptlabError

T = TypeVar("T")

FORMAT_VERSION = 1
"""The version written into every stored file. Raising it needs a step in storage/migrations.py."""


def cache_dir() -> Path:
    """Return the folder for cached tokens and downloads: $GPTLAB_CACHE, or the user's cache."""
    return Path(os.environ.get("GPTLAB_CACHE") or platformdirs.user_cache_dir("gptlab"))


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a GptlabError about writing `path`."""
    try:
        yield
    except OSError as error:
        raise GptlabError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Free some space, or choose a folder that can be written (--out, GPTLAB_CACHE)."
        ) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then flush that file to disk and rename it to `path`.

    A crash leaves either the old file or the whole new one.
    """
    # A whole folder, because a library may put temporary files of its own beside the file.
    temporary_folder = path.with_name(f".{secrets.token_hex(8)}.partial")
    temporary = temporary_folder / path.name
    with write_errors(path):
        temporary_folder.mkdir(parents=True)
        try:
            yield temporary
            with suppress(OSError):  # safetensors ignores the umask; some drives have no modes
                temporary.chmod(temporary_folder.stat().st_mode & 0o666)
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            _rename(temporary, path)
        finally:
            shutil.rmtree(temporary_folder, ignore_errors=True)


def _rename(source: Path, target: Path) -> None:
    """Rename `source` over `target`, retrying on Windows while another process has one open."""
    pauses = (0.05, 0.2, 1, 4) if sys.platform == "win32" else ()
    for pause in pauses:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def remove_partial_files(folder: Path) -> None:
    """Delete the temporary files that a killed writer left. The caller must hold the lock."""
    for leftover in folder.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def lock_folder(folder: Path, patience: float = 0) -> Iterator[None]:
    """Create and lock a folder, and raise if another process holds it for `patience` seconds.

    The operating system releases the lock if this process is killed.
    """
    _check_no_links_out(folder)
    lock = filelock.FileLock(folder / ".lock")
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=patience)
        except filelock.Timeout:
            raise FolderInUseError(
                f"{folder} is in use by another process. Wait for it to finish, or stop it."
            ) from None
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


def _check_no_links_out(folder: Path) -> None:
    """Raise if a symbolic link in `folder` would make gptlab write outside it."""
    # The folder may come from someone else. Only these paths are written in place: every other
    # file is replaced by a rename, which does not follow a link.
    names = ".lock", "metrics.jsonl", "wandb", "runs", "slurm", "plugin-source", "earlier"
    roots = [folder / name for name in names]
    real_folder = folder.resolve()
    for path in itertools.chain(roots, *(root.rglob("*") for root in roots if root.is_dir())):
        if path.match("wandb/*run-*/logs/debug-core.log"):
            continue  # W&B's own link to its cache, which it makes and never writes through
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(real_folder):
            raise GptlabError(f"{path} is a link that leads out of {folder}. Remove it first.")


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialise `value` as strict JSON: a dataclass becomes an object, and NaN or infinity null."""
    return json.dumps(_to_json_types(value), indent=indent, allow_nan=False)


def from_json(text: str | bytes) -> Any:
    """Parse strict JSON, and raise ValueError on NaN or Infinity."""

    def reject(word: str) -> None:
        """Raise for a constant, such as NaN, that strict JSON does not have."""
        raise ValueError(f"{word} is not JSON")

    return json.loads(text, parse_constant=reject)


ABSENT_IF_NONE = {"absent": True}
"""Metadata for a dataclass field that is left out of the JSON when its value is None."""


def as_dicts(value: Any) -> Any:
    """Convert dataclasses to dicts, recursively, without ABSENT_IF_NONE fields that are None."""
    if isinstance(value, list):
        return [as_dicts(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    optional = {each.name for each in dataclasses.fields(value) if each.metadata == ABSENT_IF_NONE}
    items = vars(value).items()
    return {key: as_dicts(item) for key, item in items if item is not None or key not in optional}


def _to_json_types(value: Any) -> Any:
    """Convert `value` recursively to dicts, lists and scalars, with None for NaN and infinity."""
    if dataclasses.is_dataclass(value):
        return _to_json_types(as_dicts(value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    return value


def versioned_dict(record: Any) -> dict[str, Any]:
    """Convert a dataclass or a mapping to the dict that is stored, with its `format_version`."""
    return {"format_version": FORMAT_VERSION, **_to_json_types(record)}


def write_record(path: Path, record: Any) -> None:
    """Atomically write a dataclass or a mapping as a JSON file, with its `format_version`."""
    with atomic_write(path) as temporary:
        temporary.write_text(to_json(versioned_dict(record), indent=1) + "\n", encoding="utf-8")


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file that gptlab wrote, and raise if it is damaged or from a newer release."""
    with read_errors(path):
        record: dict[str, Any] = from_json(path.read_bytes())
        check_version(path, record["format_version"])
    return record


_type_adapter = functools.cache(pydantic.TypeAdapter)


def read_dataclass(
    kind: type[T], path: Path, migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> T:
    """Read a stored JSON file, upgrade it with `migrate`, and validate it as the dataclass `kind`.

    Keys that the dataclass has no field for are ignored.
    """
    record = read_record(path)
    with read_errors(path):
        record = migrate(record)
        try:
            return cast(T, _type_adapter(cast(Any, kind)).validate_python(record))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def check_version(path: Path, version: int) -> None:
    """Raise if the file at `path` has a newer format version than this release can read."""
    if version > FORMAT_VERSION:
        raise GptlabError(
            f"{path} has format version {version}, and this gptlab reads up to {FORMAT_VERSION}. "
            "Upgrade gptlab."
        )


_PARSE_ERRORS = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    """Turn an error in reading or parsing `path` into a GptlabError that names the file."""
    try:
        yield
    except OSError as error:
        raise GptlabError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _PARSE_ERRORS as error:
        raise DamagedError(
            f"{path} is damaged, or gptlab did not write it ({type(error).__name__}: {error})."
        ) from error


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*values: Any) -> str:
    """Hash JSON-like values to 16 hexadecimal digits. The order of a dict's keys is ignored."""
    return hashlib.sha256(json.dumps(_to_json_types(values), sort_keys=True).encode()).hexdigest()[
        :16
    ]


def safe_file_name(name: str) -> str:
    """Convert `name` to a file name of at most 60 characters that is valid on every system."""
    return re.sub(r"[^\w+=,-]+", "_", name)[:60].strip("-_") or "run"
