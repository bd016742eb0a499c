"""Reading a file's bytes out of any compression or zip archive, within limits on their size."""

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
from pathlib import PurePosixPath
from typing import IO, Any

from gptlab.ingest.sources import Source, natural_sort_key
from gptlab.support.console import format_bytes
from gptlab.support.errors import GptlabError, short_list
from gptlab.support.files import fingerprint

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_SIZE = 2**18
RECORD_LIMIT = 64 * 10**6
"""The most bytes in one line, row, XML element or Parquet value, which is held in memory whole."""
EXPANSION_LIMIT = 200
"""How many times its stored size a file may expand to. Real text compresses about fourfold."""

# By default zstd refuses the 2 GB window of `zstd --long=31`, with which large dumps are made.
_WINDOW = zstd.DecompressionParameter.window_log_max
_open_zstd = functools.partial(zstd.open, options={_WINDOW: _WINDOW.bounds()[1]})
_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
_DAMAGE_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile


def _check_expansion(source: Source, unpacked_size: int, stored_size: int) -> None:
    """Raise if a file has expanded so far that it may be a decompression bomb."""
    if unpacked_size > max(RECORD_LIMIT, EXPANSION_LIMIT * stored_size):
        raise GptlabError(
            f"{source.name} expands past the limit of {EXPANSION_LIMIT} times its "
            f"{format_bytes(stored_size)}, as a decompression bomb does. If it is real text, "
            "unpack it first."
        )


class SharedAllowance:
    """The bytes that files may expand to whatever their size, which a whole corpus gets only once.

    Otherwise a decompression bomb would pass as a folder of small ones.
    """

    def __init__(self) -> None:
        self._sizes: dict[Source, int] = {}
        self._total = 0

    def check(self, source: Source, unpacked_size: int, stored_size: float) -> None:
        """Count a file that has expanded past the limit, and raise if such files are too large."""
        counted = self._sizes.get(source, 0)  # a reader may read its file more than once
        if unpacked_size <= max(counted, EXPANSION_LIMIT * stored_size):
            return
        self._sizes[source] = unpacked_size
        self._total += unpacked_size - counted
        if self._total > RECORD_LIMIT:
            raise GptlabError(
                f"Files of --data expand past the limit of {EXPANSION_LIMIT} times their size, as "
                f"a decompression bomb does: {short_list(file.name for file in self._sizes)}. If "
                "they are real text, unpack them first."
            )


def check_record_size(location: str, size: int) -> None:
    """Raise if one record is too large to hold in memory. `location` names it in the error."""
    if size > RECORD_LIMIT:
        raise GptlabError(
            f"{location} holds a record past the limit of {format_bytes(RECORD_LIMIT)}. "
            "Split it, or save it as a plain text file, which may have any length."
        )


@contextmanager
def _unpacking_errors(location: Callable[[], str]) -> Iterator[None]:
    """Turn an error from a damaged or encrypted file into a message that names `location()`."""
    try:
        yield
    except _DAMAGE_ERRORS as error:
        raise GptlabError(
            f"Cannot read {location()}: {error}. Replace or remove the file."
        ) from error
    except RuntimeError as error:  # zipfile needs a password, or lacks the compression method
        raise GptlabError(
            f"Cannot read {location()}: {error}. Unpack the archive first."
        ) from error


def read_chunks(source: Source, chunk_size: int | None = None) -> Generator[bytes]:
    """Yield a file's decompressed bytes in chunks. Raise if it expands past the limit."""
    unpacked_size = 0
    with (
        _unpacking_errors(lambda: f"{source.name} past byte {unpacked_size}"),
        source.member() if source.member else source.path().open("rb") as stored,
    ):
        file = _OPENERS[source.compression](stored) if source.compression else stored
        while chunk := file.read(chunk_size or CHUNK_SIZE):
            unpacked_size += len(chunk)
            _check_expansion(source, unpacked_size, stored.tell())
            yield chunk


def list_zip_members(source: Source) -> list[Source]:
    """Return the files in a zip archive, in reading order, as if it were a folder."""
    stored_size = source.size or 0
    with _unpacking_errors(lambda: source.name):
        archive = zipfile.ZipFile(source.path())  # stays open, since its members are read later
    # zipfile never returns more bytes than a member declares.
    _check_expansion(source, sum(member.file_size for member in archive.infolist()), stored_size)
    members = [member for member in archive.infolist() if not member.is_dir()]
    members.sort(key=lambda member: natural_sort_key(PurePosixPath(member.filename)))
    archive_hash = source.content_hash()
    total_size = max(1, sum(member.file_size for member in members))
    return [
        dataclasses.replace(
            source,
            name=f"{source.name}/{member.filename}",
            found="in a folder",
            content_hash=functools.partial(fingerprint, archive_hash, member.header_offset),
            size=member.file_size,
            member=functools.partial(archive.open, member),
            share_of_archive=stored_size * member.file_size / total_size,
        )
        for member in members
    ]
