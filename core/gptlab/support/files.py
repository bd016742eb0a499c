"""Writing files so that a crash leaves the old version or the new, and reading them back."""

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

from gptlab.support.errors import DamagedError, GptlabError

T = TypeVar("T")

FORMAT_VERSION = 1
"""Carried by every stored file. Raising it needs a step in storage/migrations.py."""


def cache_dir() -> Path:
    return Path(os.environ.get("GPTLAB_CACHE") or platformdirs.user_cache_dir("gptlab"))


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a message."""
    try:
        yield
    except OSError as error:
        raise GptlabError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Free some space, or choose a folder that can be written (--out, GPTLAB_CACHE)."
        ) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is whole and on disk."""
    # A folder, because a library may put temporary files of its own beside the one it is given.
    scratch = path.with_name(f".{secrets.token_hex(8)}.partial")
    with write_errors(path):
        scratch.mkdir(parents=True)
        try:
            yield scratch / path.name
            with suppress(OSError):  # safetensors ignores the umask; some drives have no modes
                (scratch / path.name).chmod(scratch.stat().st_mode & 0o666)
            with (scratch / path.name).open("rb+") as file:
                os.fsync(file.fileno())
            _rename(scratch / path.name, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while another process, such as a virus scanner, has either open."""
    for pause in (0.05, 0.2, 1, 4) if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def remove_partial_files(folder: Path) -> None:
    """What a killed writer left. Only for the holder of the folder's lock."""
    for leftover in folder.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def lock_folder(folder: Path, patience: float = 0) -> Iterator[None]:
    """Hold a run's or a study's folder. The system frees the lock if this process is killed."""
    refuse_links(folder)
    lock = filelock.FileLock(folder / ".lock")
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=patience)
        except filelock.Timeout:
            raise GptlabError(
                f"{folder} is in use by another process. Wait for it to finish, or stop it."
            ) from None
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


def refuse_links(folder: Path) -> None:
    """A folder may come from a stranger, and writing through its links would write outside it."""
    inside = folder.resolve()
    # Every other file is replaced by a rename, which does not follow a link.
    opened = [folder / name for name in (".lock", "metrics.jsonl", "wandb", "runs", "slurm")]
    for path in itertools.chain(opened, *(each.rglob("*") for each in opened if each.is_dir())):
        if path.match("wandb/*run-*/logs/debug-core.log"):
            continue  # W&B's own link to its cache, which it makes and never writes through
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
            raise GptlabError(f"{path} is a link that leads out of {folder}. Remove it first.")


def to_json(value: Any, indent: int | None = None) -> str:
    """Valid JSON: a dataclass becomes an object, and NaN and infinity become null."""
    return json.dumps(_jsonable(value), indent=indent, allow_nan=False)


def from_json(text: str | bytes) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


ABSENT_IF_NONE = {"absent": True}
"""The metadata of a dataclass's field that has no JSON key while it is None."""


def as_dicts(value: Any) -> Any:
    """Dataclasses, also inside lists, as dicts with their JSON keys."""
    if isinstance(value, list):
        return [as_dicts(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    optional = {each.name for each in dataclasses.fields(value) if each.metadata == ABSENT_IF_NONE}
    items = vars(value).items()
    return {key: as_dicts(item) for key, item in items if item is not None or key not in optional}


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _jsonable(as_dicts(value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return value


def versioned_dict(record: Any) -> dict[str, Any]:
    """A dataclass or a mapping, as it reads in its file."""
    return {"format_version": FORMAT_VERSION, **_jsonable(record)}


def write_record(path: Path, record: Any) -> None:
    with atomic_write(path) as partial:
        partial.write_text(to_json(versioned_dict(record), indent=1) + "\n", encoding="utf-8")


def read_record(path: Path) -> dict[str, Any]:
    with read_errors(path):
        record: dict[str, Any] = from_json(path.read_bytes())
        check_version(path, record["format_version"])
    return record


_adapter = functools.cache(pydantic.TypeAdapter)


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
            return cast(T, _adapter(cast(Any, kind)).validate_python(record))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise GptlabError(
            f"{path} has format version {version}, and this gptlab reads up to {FORMAT_VERSION}. "
            "Upgrade gptlab."
        )


_PARSE_ERRORS = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    """Name the stored file whose content turns out not to be what we wrote."""
    try:
        yield
    except OSError as error:
        raise GptlabError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _PARSE_ERRORS as error:
        raise DamagedError(
            f"{path} is damaged, or gptlab did not write it ({type(error).__name__}: {error})."
        ) from error


def file_hash(path: Path) -> str:
    with read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(_jsonable(values), sort_keys=True).encode()).hexdigest()[:16]


def safe_file_name(name: str) -> str:
    return re.sub(r"[^\w+=,-]+", "_", name)[:60].strip("-_") or "run"
