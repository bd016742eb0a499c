"""Concatenating the documents of every file into one text."""

import hashlib
import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import IO

import numpy as np

from gptlab.config.formats import PLAIN_TEXT, Format
from gptlab.config.schema import DataConfig
from gptlab.data.corpus import Tokens
from gptlab.data.text import SEPARATOR, Span, Text
from gptlab.data.tokenizer import END_OF_TEXT
from gptlab.ingest.decoding import DataFile, location_in, read_documents
from gptlab.ingest.fields import FieldSearch
from gptlab.ingest.sources import Source
from gptlab.ingest.unpacking import SharedAllowance
from gptlab.support.console import show_progress
from gptlab.support.errors import GptlabError, short_list


class RawCorpus:
    """A corpus before tokenizing: the documents of all its files, concatenated in one file."""

    def __init__(
        self,
        output: IO[bytes],
        sources: list[Source],
        config: DataConfig,
        formats: Mapping[str, Format],
    ) -> None:
        """Read all `sources`, and write their documents to the empty file `output`."""
        self._output = output
        self._config = config
        self._documents_by_split: Counter[str | None] = Counter()
        self.file_ends: list[int] = []
        """The offset at which each source's text ends. An empty one repeats the offset before."""
        self.records_without_text = 0
        self.duplicates = 0
        """How many documents repeat an earlier one, whether or not --dedupe dropped them."""
        self.files_with_duplicates: set[int] = set()
        """The indices of the sources that hold such documents."""
        search, allowance = FieldSearch(config.fields), SharedAllowance()
        # A nameless database spills to disk, so memory stays flat however many documents there are.
        with (
            closing(sqlite3.connect("")) as self._hashes,
            show_progress("Reading", len(sources)) as advance,
        ):
            self._hashes.execute("create table seen (hash integer primary key)")
            for source in sources:
                if not self._is_full(source.split):
                    file = DataFile(source, config.encoding, search, allowance, len(sources) == 1)
                    self._add_file(file, formats[source.format], source.split)
                self.file_ends.append(output.tell())
                advance(1)
        # After an early stop, the other fields may be in the records that were not read.
        stopped_early = any(self._is_full(split) for split in self._documents_by_split)
        if search.has_missing_field and not (stopped_early and search.found):
            raise search.missing_field_error()
        if not output.tell():
            raise GptlabError(
                f"There is no text in {short_list(source.name for source in sources)}."
            )
        self.text = Text(output, output.tell() - len(SEPARATOR))
        self.named_splits = self._find_named_splits(sources)

    def tokens_by_file(self, span: Span, tokens: Tokens, end_of_text: int) -> list[int]:
        """Return how many of `tokens`, which are those of `span`, come from each source."""
        edges = itertools.pairwise([0, *self.file_ends])
        files = (Span(start, end - len(SEPARATOR)) for start, end in edges)
        documents = np.cumsum([self.text.count_documents(span, file) for file in files])
        # A file ends where the end-of-text token after its last document stands.
        ends, seen, offset = np.where(documents > 0, len(tokens), 0), 0, 0
        for chunk in tokens.chunks():
            found = offset + np.flatnonzero(chunk == end_of_text)
            is_here = (seen < documents) & (documents <= seen + len(found))
            ends[is_here] = found[documents[is_here] - seen - 1]
            seen, offset = seen + len(found), offset + len(chunk)
        counts: list[int] = np.diff(ends, prepend=0).tolist()
        return counts

    def _is_full(self, split: str | None) -> bool:
        """Return whether a split has reached --max-documents. None stands for the whole corpus."""
        return self._documents_by_split[split] == self._config.max_documents

    def _find_named_splits(self, sources: list[Source]) -> dict[str, Span]:
        """Return the byte range of each split that a file name, such as train.txt, defines."""
        ends = {source.split: end for source, end in zip(sources, self.file_ends, strict=True)}
        spans = {}
        start = 0
        for split, end in ends.items():
            if split and end > start:
                spans[split] = Span(start, end - len(SEPARATOR))
            start = end
        if None not in ends and "train" not in spans:
            empty = short_list(source.name for source in sources if source.split == "train")
            raise GptlabError(f"There is no text to train on in {empty}.")
        return spans

    def _add_file(self, file: DataFile, format: Format, split: str | None) -> None:
        """Append a file's documents to the text, until its split reaches --max-documents."""
        for document in read_documents(file, format):
            has_text = False
            for is_kept in self._add_document(document, file):
                has_text = True
                if is_kept:
                    self._documents_by_split[split] += 1
                if self._is_full(split):
                    return
            if not has_text and format.name != PLAIN_TEXT:
                self.records_without_text += 1

    def _add_document(self, chunks: Iterable[str], file: DataFile) -> Iterator[bool]:
        """Append a document to the text, split into several wherever it has <|endoftext|>.

        For each part that is not blank, yield True if it is kept, and False if --dedupe drops it.
        """
        output = self._output
        start = output.tell()
        digest = hashlib.blake2b(digest_size=8)
        has_text = False
        for chunk in _split_at_end_of_text(chunks):
            if chunk is not None:
                raw = _encode_utf8(chunk, file)
                output.write(raw)
                digest.update(raw.translate(None, b" \t\n"))  # a copy may be wrapped differently
                has_text = has_text or bool(chunk.strip())
                continue
            is_duplicate = has_text and not self._add_hash(digest.digest())
            if is_duplicate:
                self.duplicates += 1
                self.files_with_duplicates.add(len(self.file_ends))
            is_kept = has_text and not (is_duplicate and self._config.dedupe)
            if is_kept:
                output.write(SEPARATOR)
            else:
                output.seek(start)
            if has_text:
                yield is_kept
            start = output.tell()
            digest = hashlib.blake2b(digest_size=8)
            has_text = False

    def _add_hash(self, digest: bytes) -> bool:
        """Record a document's hash, and return whether it is new."""
        key = int.from_bytes(digest, signed=True)
        return self._hashes.execute("insert or ignore into seen values (?)", [key]).rowcount > 0


def _encode_utf8(text: str, file: DataFile) -> bytes:
    """Return `text` as UTF-8. Raise an error that names `file` if it has a lone surrogate."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise GptlabError(
            f"{location_in(file)} has half of a \\u surrogate pair, as a truncated emoji leaves. "
            "Remove it."
        ) from None


def _split_at_end_of_text(chunks: Iterable[str]) -> Iterator[str | None]:
    """Yield the text of `chunks`, with None in place of each <|endoftext|> and at the end."""
    carried = ""
    for chunk in chunks:
        *finished, rest = (carried + chunk).split(END_OF_TEXT)
        for text in finished:
            yield text
            yield None
        # The end is held back, since the next chunk may complete an <|endoftext|>.
        yield rest[: -len(END_OF_TEXT)]
        carried = rest[-len(END_OF_TEXT) :]
    yield carried
    yield None
