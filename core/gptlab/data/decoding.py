"""From a file to its bytes and its characters, a block at a time."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import webencodings

from gptlab.data.sources import Source
from gptlab.support.console import size
from gptlab.support.errors import GptlabError

BLOCK = 2**18
RECORD_LIMIT = 64 * 10**6
"""Bytes in one JSON line, XML element or Parquet value, each of which is held whole."""
EXPANSION_LIMIT = 200
"""Real text compresses about fourfold."""


def check_expansion(source: Source, produced: int, stored: int) -> None:
    if produced > max(RECORD_LIMIT, EXPANSION_LIMIT * stored):
        raise GptlabError(
            f"{source.name} expands past the limit of {EXPANSION_LIMIT} times its {size(stored)}, "
            "as a decompression bomb does. If it is real text, unpack it first."
        )


def check_record(place: str, length: int) -> None:
    if length > RECORD_LIMIT:
        raise GptlabError(
            f"{place} holds a record past the limit of {size(RECORD_LIMIT)}. "
            "Split it, or save it as a plain text file, which may have any length."
        )


def blocks(source: Source) -> Iterator[bytes]:
    produced = 0
    try:
        with source.path().open("rb") as stored:
            file = gzip.GzipFile(fileobj=stored) if source.gzipped else stored
            while block := file.read(BLOCK):
                produced += len(block)
                check_expansion(source, produced, stored.tell())
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise GptlabError(
            f"Cannot read {source.name} past byte {produced}: {error}. Replace or remove the file."
        ) from error


def find_encoding(label: str | None) -> Any:
    """By its web label (shift_jis) or its Python name (cp932)."""
    label = label or "utf-8"
    try:
        encoding = webencodings.lookup(label) or webencodings.Encoding(label, codecs.lookup(label))
        "".encode(encoding.codec_info.name)  # refuses codecs that are not for text, such as zip
    except LookupError:
        raise GptlabError(
            f"Unknown --encoding {label!r}. Try utf-8, shift_jis, euc-jp, gbk, big5 or latin1."
        ) from None
    return encoding


def characters(source: Source, label: str | None) -> Iterator[str]:
    """The file's text with \\n for every line ending. A byte-order mark outranks `label`."""
    encoding = find_encoding(label)
    decoder = webencodings.IncrementalDecoder(encoding, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        for block in itertools.chain(blocks(source), [b""]):
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise GptlabError(
                    f"{source.name}, line {line}, has a NUL character, so it is not text in "
                    f"{encoding.name}. Remove the file, or pass --encoding utf-16le if it is that."
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise GptlabError(
            f"{source.name}, line {line}, is not valid {error.encoding} "
            f"(byte 0x{error.object[error.start]:02x}). Save it as UTF-8, or name its encoding, "
            "such as --encoding shift_jis or --encoding windows-1252."
        ) from error
