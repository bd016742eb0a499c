"""Which reader a file needs: by --format, by its extension, or else by how it opens."""

import mimetypes
import re
from collections.abc import Mapping
from contextlib import closing

import webencodings

from gptlab.config.schema import DataConfig
from gptlab.data.formats.tables import find_header
from gptlab.ingest.decoding import find_encoding
from gptlab.ingest.sources import TOKEN_SUFFIXES, Source
from gptlab.ingest.unpacking import blocks

TOKENS = "token ids"
"""Stands in the place of a format's name."""

_SAVE_AS_TEXT = "save or export it as plain text"
_RAW = "--format text trains on it as it stands, and a plugin can add a reader"
_REFUSED = {
    f"is a document that gptlab has no reader for: {_SAVE_AS_TEXT}": (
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
    f"holds records or markup that gptlab has no reader for: {_RAW}": (
        ".yaml .yml .toml .ini .ics .vcf .eml .mbox .srt .vtt .ass .sql .json5 .bib"
    ),
}
_CAUSES = {suffix: cause for cause, listed in _REFUSED.items() for suffix in listed.split()}
_MORE_MEDIA = (".heic", ".webp", ".m4a", ".ogg", ".flac", ".mkv", ".woff", ".woff2", ".ttf")
_SIGNATURES = {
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
_OPENINGS = {
    "json": r'(\[\s*)*\{\s*"[^\n]*?"\s*:|\[\s*("[^"\n]*"\s*,\s*){3}',
    "html": r"(?is)(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*(<!doctype html|<html[^>]*>\s*<)",
    "xml": r"<\?xml\s",
}
_ANY_MARKUP = r"(?s)<(!DOCTYPE\s|!--|([A-Za-z][\w:.-]*)(\s[^<>]*=[^<>]*>|>(\s*<|.*</\2>)))"
_OTHER_RECORDS = (
    r"From \S+ .*\n[\w-]+: |(.+\n){0,20}MIME-Version: |BEGIN:V|WEBVTT|%YAML|# sent_id"
    r"|(---\n)?(- )?([\w-]+:.*\n +(- )?[\w-]+: )|[\w.]+ ?= ?\[\s*\{"
)
"""Mail, calendars, subtitles, treebanks, YAML, and JSON that a script assigns."""


class UnreadableError(Exception):
    """The cause and the remedy, to follow the file's name."""


def is_media(source: Source) -> bool:
    kind = (mimetypes.guess_type(f"file{source.suffix}")[0] or "").partition("/")[0]
    return kind in ("image", "audio", "video", "font") or source.suffix in _MORE_MEDIA


def recognise(source: Source, config: DataConfig, by_suffix: Mapping[str, str]) -> str:
    """`by_suffix` has the name of the format for each extension."""
    known = by_suffix.get(source.suffix)
    if not known and source.suffix in TOKEN_SUFFIXES:
        return TOKENS
    cause = None if known else _CAUSES.get(source.suffix)
    if config.format and (not cause or _RAW in cause or source.found == "by name"):
        return config.format
    if cause:
        raise UnreadableError(cause)
    # People save anything as .txt.
    if known and (source.suffix != ".txt" or known != "text" or source.found == "for the user"):
        return known
    if by_content := _by_content(source, config, is_said_to_be_text=bool(known)):
        return by_content
    if not known and source.found == "in a folder":
        raise UnreadableError("has no extension that gptlab knows: give --data its name or a glob")
    return "text"


def _by_content(source: Source, config: DataConfig, is_said_to_be_text: bool) -> str | None:
    with closing(blocks(source, 2**13)) as stream:
        head = next(stream, b"")
    for signature, suffix in _SIGNATURES.items():
        if head.startswith(signature):
            renamed = f"holds {suffix} data: add {suffix} to its name"
            raise UnreadableError(renamed if suffix == ".zip" else _CAUSES.get(suffix, renamed))
    text = webencodings.decode(head, find_encoding(config.encoding))[0].lstrip()
    if not is_said_to_be_text and len(re.findall(r"[\x01-\x08\x0e-\x1a]", text)) > len(text) / 25:
        raise UnreadableError("holds binary data, not text")
    for format, opening in _OPENINGS.items():
        if re.match(opening, text):
            return format
    if not is_said_to_be_text and re.match(_ANY_MARKUP, text):
        return "xml"
    if not is_said_to_be_text and re.match(_OTHER_RECORDS, text.replace("\r\n", "\n")):
        raise UnreadableError(_CAUSES[".mbox"])
    lines = [line for line in text.splitlines(keepends=True) if line.endswith("\n")]
    return "csv" if _is_table(lines, config, is_said_to_be_text) else None


def _is_table(lines: list[str], config: DataConfig, is_said_to_be_text: bool) -> bool:
    """Lines of verse may have one comma each, but not under a row of bare names."""
    if is_said_to_be_text and not config.fields and "\t" not in "".join(lines[:5]):
        return False
    header = find_header(lines, config.fields)
    if not header or (width := len(header.names)) < 2:
        return False
    if {field.casefold() for field in config.fields} & {name.casefold() for name in header.names}:
        return True
    if is_said_to_be_text and (header.delimiter != "\t" or width < 3 or not all(header.names)):
        return False
    below = [line for line in lines[header.row + 1 :] if line.strip()]
    words = 1 if f"{header.delimiter} " in lines[header.row] else 2 if width == 2 else 4
    name = rf"([^\W\d][\w.-]*( [\w()]+){{0,{words - 1}}})?"
    is_cut = sum(line.count(header.delimiter) >= width - 1 for line in below)
    return all(re.fullmatch(name, x) for x in header.names) and is_cut >= max(2, len(below) / 3)
