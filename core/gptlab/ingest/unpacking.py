"""From a file to its bytes, out of any compression or archive, and the limits on that."""

import bz2
import dataclasses
import functools
import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from gptlab.ingest.sources import Source, reading_order
from gptlab.support.console import format_bytes
from gptlab.support.errors import GptlabError
from gptlab.support.files import fingerprint

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 2**18
RECORD_LIMIT = 64 * 10**6
"""Bytes in one line, row, XML element or Parquet value, each of which is held whole."""
EXPANSION_LIMIT = 200
"""Real text compresses about fourfold."""

_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}
_DAMAGE = OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile


def check_expansion(source: Source, produced: int, stored: int) -> None:
    if produced > (source.allowance or _allowance(stored)):
        raise GptlabError(
            f"{source.name} expands past the limit of {EXPANSION_LIMIT} times its "
            f"{format_bytes(stored)}, "
            "as a decompression bomb does. If it is real text, unpack it first."
        )


def _allowance(stored: int) -> int:
    return max(RECORD_LIMIT, EXPANSION_LIMIT * stored)


def check_record(place: str, length: int) -> None:
    if length > RECORD_LIMIT:
        raise GptlabError(
            f"{place} holds a record past the limit of {format_bytes(RECORD_LIMIT)}. "
            "Split it, or save it as a plain text file, which may have any length."
        )


@contextmanager
def _unpacking(place: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise GptlabError(f"Cannot read {place()}: {error}. Replace or remove the file.") from error
    except RuntimeError as error:  # zipfile's, for a password or a method that it lacks
        raise GptlabError(f"Cannot read {place()}: {error}. Unpack the archive first.") from error


def blocks(source: Source, length: int | None = None) -> Generator[bytes]:
    produced = 0
    with (
        _unpacking(lambda: f"{source.name} past byte {produced}"),
        source.member() if source.member else source.path().open("rb") as stored,
    ):
        file = _OPENERS[source.compression](stored) if source.compression else stored
        while block := file.read(length or BLOCK):
            produced += len(block)
            check_expansion(source, produced, stored.tell())
            yield block


@contextmanager
def opened_zip(source: Source, file: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """It stays open, for its members. None of them gives more bytes than it declares."""
    with _unpacking(lambda: source.name):
        archive = zipfile.ZipFile(file)
        check_expansion(source, sum(m.file_size for m in archive.infolist()), source.size or 0)
        yield archive


def members(source: Source) -> list[Source]:
    """An archive's files, as if it were a folder."""
    with opened_zip(source, source.path()) as archive:
        files = [member for member in archive.infolist() if not member.is_dir()]
    content, total = source.identity(), sum(member.file_size for member in files) or 1
    return [
        dataclasses.replace(
            source,
            name=f"{source.name}/{member.filename}",
            found="in a folder",
            identity=functools.partial(fingerprint, content, member.header_offset),
            size=member.file_size,
            member=functools.partial(archive.open, member),
            allowance=_allowance(source.size or 0) * member.file_size // total,
        )
        for member in sorted(files, key=lambda each: reading_order(PurePosixPath(each.filename)))
    ]
