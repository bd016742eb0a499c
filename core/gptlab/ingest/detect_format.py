"""Choosing a file's format: by --format, by its extension, or else by its first bytes."""

import mimetypes
import re
from contextlib import closing

import webencodings

from gptlab.config.formats import PLAIN_TEXT
from gptlab.config.registry import Registry
from gptlab.config.schema import DataConfig
from gptlab.ingest.decoding import find_encoding
from gptlab.ingest.sources import TOKEN_SUFFIXES, Source
from gptlab.ingest.unpacking import read_chunks
from gptlab.support.errors import GptlabError

TOKENS = "token ids"
"""Takes the place of a format's name for a file that is already tokenized."""

_HEAD_BYTES = 2**13
_UNSUPPORTED_TEXT = (
    "holds records or markup that gptlab has no reader for: --format text trains on it "
    "unchanged, and a plugin can add a reader"
)
_UNSUPPORTED_SUFFIXES = {
    "is a document that gptlab has no reader for: save or export it as plain text": (
        ".pdf .doc .dot .pages .epub .mobi .azw3 .ppt .pptx .odp .wpd .one .hwp .rtf"
    ),
    "is a spreadsheet: save it as CSV, and name its column with --field": (
        ".xlsx .xlsm .xls .ods .numbers"
    ),
    "is an archive that gptlab does not open: unpack it, and name its folder": (
        ".tar .tgz .tbz2 .txz .7z .rar .zip .lz4 .br .z"
    ),
    "holds binary data: export its text as CSV or JSON": (
        ".db .sqlite .sqlite3 .pkl .pickle .pt .npz .arrow .feather .h5 .safetensors"
    ),
    _UNSUPPORTED_TEXT: ".yaml .yml .toml .ini .ics .vcf .eml .mbox .srt .vtt .ass .sql .json5 .bib",
}
_REASON_BY_SUFFIX = {
    suffix: reason
    for reason, suffixes in _UNSUPPORTED_SUFFIXES.items()
    for suffix in suffixes.split()
}
_MEDIA_SUFFIXES = (".heic", ".webp", ".m4a", ".ogg", ".flac", ".mkv", ".woff", ".woff2", ".ttf")
"""The media files that `mimetypes` does not know on every system."""
_SUFFIX_BY_MAGIC = {
    b"%PDF-": ".pdf",
    b"{\\rtf": ".rtf",
    b"\xd0\xcf\x11\xe0": ".doc",
    b"SQLite format 3": ".db",
    b"\x1f\x8b": ".gz",
    b"BZh91AY": ".bz2",
    b"\xfd7zXZ": ".xz",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"PK\x03\x04": ".zip",
    b"PAR1\x15": ".parquet",
    b"\x93NUMPY": ".npy",
}
_UNSUPPORTED_TEXT_START = "|".join(
    [
        r"From \S+ .*\n[\w-]+: ",  # a mailbox
        r"(?![\[{<])(.+\n){0,20}MIME-Version: ",  # an email, unless JSON or markup quotes it
        r"BEGIN:V|WEBVTT|# sent_id",  # a calendar, subtitles or a treebank
        r"%YAML|(---\n)?(- )?([\w-]+:.*\n +(- )?[\w-]+: )",
        r"[\w.]+ ?= ?\[\s*\{",  # JSON that a script assigns to a variable
    ]
)


class UnreadableError(Exception):
    """No format can read a file. The message is a reason and a remedy, to follow its name."""


def is_media(source: Source) -> bool:
    """Return whether a file's extension is that of an image, a sound, a video or a font."""
    mime_type = mimetypes.guess_type(f"file{source.suffix}")[0] or ""
    is_known_media = mime_type.startswith(("image/", "audio/", "video/", "font/"))
    return is_known_media or source.suffix in _MEDIA_SUFFIXES


def detect_format(source: Source, config: DataConfig, registry: Registry) -> str:
    """Return the name of the format that reads a file, or TOKENS. Raise UnreadableError if none."""
    by_suffix = registry.format_by_suffix.get(source.suffix)
    if not by_suffix and source.suffix in TOKEN_SUFFIXES:
        return TOKENS
    reason = None if by_suffix else _REASON_BY_SUFFIX.get(source.suffix)
    if config.format and (reason in (None, _UNSUPPORTED_TEXT) or source.found == "by name"):
        return config.format
    if reason:
        raise UnreadableError(reason)
    # People save anything as .txt, so the content of such a file is checked too.
    is_txt = source.suffix == ".txt" and by_suffix == PLAIN_TEXT
    if by_suffix and (not is_txt or source.found == "by gptlab"):
        return by_suffix
    if by_content := _detect_by_content(source, config, registry, is_txt):
        return by_content
    if not by_suffix and source.found == "in a folder":
        raise UnreadableError("has no extension that gptlab knows: give --data its name or a glob")
    return PLAIN_TEXT


def _detect_by_content(
    source: Source, config: DataConfig, registry: Registry, is_txt: bool
) -> str | None:
    """Return the name of the format that recognises a file's first bytes, or None if none does.

    Raise UnreadableError if the file is binary, or of a known kind that has no reader. A file
    that is named .txt (`is_txt`) needs stronger evidence that it is not plain text.
    """
    with closing(read_chunks(source, _HEAD_BYTES)) as chunks:
        raw = next(chunks, b"")
    for magic, suffix in _SUFFIX_BY_MAGIC.items():
        if raw.startswith(magic):
            if suffix in _REASON_BY_SUFFIX and suffix != ".zip":
                raise UnreadableError(_REASON_BY_SUFFIX[suffix])
            raise UnreadableError(f"holds {suffix} data: add {suffix} to its name")
    head = webencodings.decode(raw, find_encoding(config.encoding))[0].lstrip()
    if not is_txt:
        if len(re.findall(r"[\x01-\x08\x0e-\x1a]", head)) > len(head) / 25:
            raise UnreadableError("holds binary data, not text")
        if re.match(_UNSUPPORTED_TEXT_START, head.replace("\r\n", "\n")):
            raise UnreadableError(_UNSUPPORTED_TEXT)
    for format, origin in reversed(registry.formats.values()):
        try:
            if format.detect and format.detect(head, config.fields, is_txt):
                return format.name
        except Exception as error:
            raise GptlabError(
                f"Plugin {origin} failed to check whether {source.name} is {format.name}: "
                f"{type(error).__name__}: {error}\nFix the plugin, or name the file's --format."
            ) from error
    return None
