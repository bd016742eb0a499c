"""A file as a reader sees it: its bytes, its text, its lines, and the fields of its records."""

import codecs
import functools
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

import webencodings

from gptlab.config.formats import PLAIN_TEXT, Document, Format
from gptlab.ingest import unpacking
from gptlab.ingest.fields import FieldSearch
from gptlab.ingest.sources import Source
from gptlab.support.errors import GptlabError

T = TypeVar("T")


def find_encoding(label: str | None) -> Any:
    """Return the encoding with this web label (shift_jis) or Python name (cp932). None is UTF-8."""
    label = label or "utf-8"
    try:
        encoding = webencodings.lookup(label) or webencodings.Encoding(label, codecs.lookup(label))
        "".encode(encoding.codec_info.name)  # raises for codecs that are not for text, such as zip
    except LookupError:
        raise GptlabError(
            f"Unknown --encoding {label!r}. Try utf-8, shift_jis, euc-jp, gbk, big5 or latin1."
        ) from None
    return encoding


class DataFile:
    """One file of a corpus, as a `Format` reads it: decompressed, and decoded with --encoding."""

    def __init__(
        self,
        source: Source,
        encoding: str | None,
        search: FieldSearch,
        allowance: unpacking.SharedAllowance,
        is_only_file: bool,
    ) -> None:
        """Wrap `source` for a reader. All the files of a corpus share `search` and `allowance`."""
        self.name = source.name
        self.fields = tuple(search.wanted)
        """The values of --field."""
        self.encoding = encoding
        """The value of --encoding, or None if it was not given."""
        self.is_only_file = is_only_file
        """Whether the corpus has no other file."""
        self.line: int | None = None
        """The current line's number, for error messages. `lines` sets it, and so may a reader."""
        self.max_record_size = unpacking.RECORD_LIMIT
        """The most bytes or characters that a reader should hold in memory for one record."""
        self._source = source
        self._search = search
        self._allowance = allowance
        self._has_reported_fields = False

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes as a seekable file, in a `with` statement."""
        if not (self._source.compression or self._source.member):
            with self._source.path().open("rb") as file:
                yield file
            return
        with tempfile.TemporaryFile() as file:
            file.writelines(self.byte_chunks())
            file.seek(0)
            yield file

    def byte_chunks(self) -> Iterator[bytes]:
        """Yield the decompressed bytes in chunks, reading no further than is asked for."""
        total = 0
        for chunk in unpacking.read_chunks(self._source):
            total += len(chunk)
            if self._source.compression or self._source.member:
                self._allowance.check(self._source, total, self._stored_size)
            yield chunk

    def text_chunks(self) -> Iterator[str]:
        """Yield the decoded text in chunks, which may be empty, with \\n for every line ending.

        A byte-order mark overrides --encoding.
        """
        encoding = find_encoding(self.encoding)
        decoder = webencodings.IncrementalDecoder(encoding, errors="strict")
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        try:
            for chunk in itertools.chain(self.byte_chunks(), [b""]):
                is_last = not chunk
                text = newlines.decode(decoder.decode(chunk, final=is_last), final=is_last)
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise self._encoding_error(
                        GptlabError(
                            f"{self.name}, line {line}, has a NUL character, so it is not text in "
                            f"{encoding.name}. Remove the file, unless it is UTF-16."
                        ),
                        likely=["utf-16le"],
                    )
                line += text.count("\n")
                yield text
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise self._encoding_error(
                GptlabError(
                    f"{self.name}, line {line}, is not valid {error.encoding} "
                    f"(byte 0x{error.object[error.start]:02x})."
                ),
                likely=["windows-1252", "shift_jis"],
            ) from error

    def text(self) -> str:
        """Return the whole decoded text. Raise if it is longer than `max_record_size`."""
        chunks = []
        length = 0
        for chunk in self.text_chunks():
            chunks.append(chunk)
            length += len(chunk)
            unpacking.check_record_size(self.name, length)
        return "".join(chunks)

    def lines(self) -> Iterator[str]:
        """Yield each line of the decoded text, ending in \\n, and keep its number in `line`."""
        unfinished: list[str] = []
        length = 0
        self.line = 1
        for chunk in self.text_chunks():
            *line_ends, rest = chunk.split("\n")
            for line_end in line_ends:
                yield "".join([*unfinished, line_end, "\n"])
                unfinished = []
                length = 0
                self.line += 1
            unfinished.append(rest)
            length += len(rest)
            self.check_size(record=length)
        if length:
            yield "".join([*unfinished, "\n"])

    def pick(self, records: Iterable[Any]) -> Iterator[str | None]:
        """Yield the text of --field in each record, which is made of dicts and lists.

        A record without that text gives None or an empty string.
        """
        return self._search.pick(self.name, records)

    def report_fields(self, kind: str, names: Iterable[str], found: Iterable[str] = ()) -> None:
        """Record which fields this file has, so that a missing or mistyped --field is rejected.

        `kind` is the format's word for a field, such as "column". `names` are those with text,
        which the error lists. `found` are the values of --field that the reader matched without
        `pick`. If no --field was given, the file is rejected when its reader ends.
        """
        self._has_reported_fields = True
        self._search.add_candidates(self.name, kind, names)
        self._search.found.update(found)

    def check_size(self, *, record: int = 0, total: int = 0) -> None:
        """Raise if one record, or all that the reader has unpacked from the file, is too large.

        `record` is compared with `max_record_size`. `total` is compared with the limit on how
        much a compressed file may expand.
        """
        if record > self.max_record_size:
            unpacking.check_record_size(location_in(self), record)
        if total:
            self._allowance.check(self._source, total, self._stored_size)

    @functools.cached_property
    def _stored_size(self) -> float:
        """The file's size in bytes before it is decompressed."""
        # The size of a file on the hub is known only once it is downloaded.
        source = self._source
        return source.share_of_archive or source.size or source.path().stat().st_size

    def _starts_as_text(self) -> bool:
        """Return whether the file's first chunk can be decoded as text."""
        try:
            next(self.text_chunks())
        except GptlabError:
            return False
        return True

    def _encoding_error(self, cause: GptlabError, likely: Iterable[str]) -> GptlabError:
        """Return the error `cause` with a remedy added, which suggests the `likely` encodings."""
        flags = " or ".join(f"--encoding {name}" for name in likely)
        if self.is_only_file:
            return GptlabError(f"{cause} Save it as UTF-8, or name its encoding, such as {flags}.")
        return GptlabError(
            f"{cause}\n--encoding applies to every file, so if the others are "
            f"{self.encoding or 'UTF-8'}, convert this one to that, with an editor or iconv. "
            f"Name its encoding, such as {flags}, only if they all have it."
        )


def location_in(file: DataFile) -> str:
    """Return the file's name, and its current line if that is known, for an error message."""
    return f"{file.name}, line {file.line}," if file.line else file.name


def read_documents(file: DataFile, format: Format) -> Iterator[Iterator[str]]:
    """Run a format's reader on `file`, and yield each document as an iterator over its chunks."""
    for document in _with_file_errors(_run_reader(file, format), file, format):
        yield _with_file_errors(_document_chunks(document), file, format)


def _run_reader(file: DataFile, format: Format) -> Iterator[Document]:
    """Yield the reader's documents. Then raise if the file has fields but --field is not given."""
    documents = format.read(file)
    if isinstance(documents, str):
        yield documents
    else:
        yield from documents
    if file._has_reported_fields and not file.fields:
        raise file._search.missing_field_error(suggest_plain_text=file._starts_as_text())


def _document_chunks(document: Document) -> Iterator[str]:
    """Yield a document's text in chunks, with \\n for every line ending."""
    if document is None:
        return
    chunks = [document] if isinstance(document, str) else document
    for chunk in chunks:
        if not isinstance(chunk, str):
            raise TypeError(f"a reader must yield text, not {type(document).__name__}")
        yield chunk.replace("\r\n", "\n").replace("\r", "\n")


def _with_file_errors(items: Iterable[T], file: DataFile, format: Format) -> Iterator[T]:
    """Yield `items`, turning any error that the reader raises into one that names the file."""
    try:
        yield from items
    except GptlabError as error:
        has_expected_suffix = file._source.suffix in format.suffixes
        if has_expected_suffix or format.name == PLAIN_TEXT or "--format" in str(error):
            raise
        raise GptlabError(
            f"{error}\nIt was read as {format.name}. If it is plain text, pass --format text."
        ) from None
    except Exception as error:
        raise GptlabError(
            f"Cannot read {location_in(file)} as {format.name}: {type(error).__name__}: {error}\n"
            "Replace or remove the file, or name its --format if it is of another kind."
        ) from error
