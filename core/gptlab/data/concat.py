"""Reading every file's documents into one text."""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import IO, TypeVar

from gptlab.config.formats import Document, Format
from gptlab.config.schema import DataConfig
from gptlab.data.text import EDGE, Span, Text
from gptlab.data.tokenizer import END_OF_TEXT
from gptlab.ingest.decoding import DataFile
from gptlab.ingest.fields import Fields
from gptlab.ingest.sources import Source
from gptlab.support.console import show_progress
from gptlab.support.errors import GptlabError, short_list

T = TypeVar("T")


class RawCorpus:
    def __init__(
        self,
        spool: IO[bytes],
        sources: list[Source],
        config: DataConfig,
        formats: Mapping[str, Format],
    ) -> None:
        self._spool, self._config = spool, config
        self._counts: Counter[str | None] = Counter()
        self.ends: list[int] = []
        """Where the text of each source ends. One that gave none ends where the last did."""
        self.records_without_text = self.repeats = 0
        search = Fields(config.fields)
        # A nameless database spills to disk, so memory stays flat however many documents come.
        with (
            closing(sqlite3.connect("")) as self._seen,
            show_progress("Reading", len(sources)) as done,
        ):
            self._seen.execute("create table seen (hash integer primary key)")
            for source in sources:
                if self._counts[source.split] != config.max_documents:
                    file = DataFile(source, config.encoding, search, alone=len(sources) == 1)
                    self._add_file(file, formats[source.format], source.split)
                self.ends.append(spool.tell())
                done(1)
        is_cut_short = config.max_documents in self._counts.values() and search.seen
        if search.was_searched and not (search.seen.issuperset(config.fields) or is_cut_short):
            raise search.refusal()
        if not spool.tell():
            raise GptlabError(
                f"There is no text in {short_list(source.name for source in sources)}."
            )
        self.text = Text(spool, spool.tell() - len(EDGE))
        self.named = self._named_spans(sources)
        """The splits that the files' names give."""

    def _named_spans(self, sources: list[Source]) -> dict[str, Span]:
        ends = {source.split: end for source, end in zip(sources, self.ends, strict=True)}
        starts = [0, *ends.values()]
        spans = {
            split: Span(start, end - len(EDGE))
            for (split, end), start in zip(ends.items(), starts, strict=False)
            if split and end > start
        }
        if None not in ends and "train" not in spans:
            empty = short_list(source.name for source in sources if source.split == "train")
            raise GptlabError(f"There is no text to train on in {empty}.")
        return spans

    def _add_file(self, file: DataFile, format: Format, split: str | None) -> None:
        for document in _documents(file, format):
            has_text = False
            for is_kept in self._add_document(document, file):
                has_text = True
                self._counts[split] += is_kept
                if self._counts[split] == self._config.max_documents:
                    return
            self.records_without_text += not has_text and format.name != "text"

    def _add_document(self, document: Iterable[str], file: DataFile) -> Iterator[bool]:
        """Yields whether it kept each, since marks may make several of one."""
        spool = self._spool
        start, digest, has_text = spool.tell(), hashlib.blake2b(digest_size=8), False
        for piece in _cut_at_marks(document):
            if piece is not None:
                spool.write(raw := _encoded(piece, file))
                digest.update(raw.translate(None, b" \t\n"))  # a copy may be wrapped anew
                has_text = has_text or bool(piece.strip())
                continue
            is_repeat = has_text and not self._is_new(digest.digest())
            self.repeats += is_repeat
            is_kept = has_text and not (is_repeat and self._config.dedupe)
            spool.write(EDGE) if is_kept else spool.seek(start)
            if has_text:
                yield is_kept
            start, digest, has_text = spool.tell(), hashlib.blake2b(digest_size=8), False

    def _is_new(self, digest: bytes) -> bool:
        key = int.from_bytes(digest, signed=True)
        return self._seen.execute("insert or ignore into seen values (?)", [key]).rowcount > 0


def _documents(file: DataFile, format: Format) -> Iterator[Iterable[str]]:
    """A reader's own error, be it a library's or a plugin's, becomes one that names the file."""

    def guarded(items: Iterable[T]) -> Iterator[T]:
        try:
            yield from items
        except GptlabError as error:
            if file._source.suffix in format.suffixes or "--format" in str(error):
                raise
            hint = f"It was read as {format.name}. If it is plain text, pass --format text."
            raise (error if format.name == "text" else GptlabError(f"{error}\n{hint}")) from None
        except Exception as error:
            raise GptlabError(
                f"Cannot read {file._place} as {format.name}: {type(error).__name__}: {error}\n"
                "Replace or remove the file, or name its --format if it is of another kind."
            ) from error

    def read() -> Iterator[Document]:
        documents = format.read(file)
        yield from [documents] if isinstance(documents, str) else documents

    def pieces(document: Document) -> Iterator[str]:
        for piece in [document or ""] if isinstance(document, str | None) else document:
            if not isinstance(piece, str):
                raise TypeError(f"a reader must yield text, not {type(document).__name__}")
            yield piece.replace("\r\n", "\n").replace("\r", "\n")

    return (guarded(pieces(document)) for document in guarded(read()))


def _encoded(piece: str, file: DataFile) -> bytes:
    try:
        return piece.encode()
    except UnicodeEncodeError:
        raise GptlabError(
            f"{file._place} has half of a \\u surrogate pair, as a cut emoji leaves. Remove it."
        ) from None


def _cut_at_marks(document: Iterable[str]) -> Iterator[str | None]:
    """The document's text, with None at each literal end-of-text mark and at the end."""
    carried = ""
    for piece in document:
        *finished, rest = (carried + piece).split(END_OF_TEXT)
        for stretch in finished:
            yield stretch
            yield None
        # The next piece may complete a mark.
        yield rest[: -len(END_OF_TEXT)]
        carried = rest[-len(END_OF_TEXT) :]
    yield carried
    yield None
