"""A corpus's text as one UTF-8 file on disk, and its division into splits."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from gptlab.data.tokenizer import END_OF_TEXT, MAX_CHUNK_LENGTH, find_safe_cut
from gptlab.ingest.unpacking import CHUNK_SIZE

SPLITS = ("train", "val", "test")
SEPARATOR = b"\xff"
"""The byte between two documents. It never occurs in UTF-8."""
_MANY_DOCUMENTS = 20
"""A corpus with at least this many documents is split between documents where possible."""
_DEFAULT_VALIDATION_FRACTION = 0.1
_MAX_DEFAULT_VALIDATION_BYTES = 2**17
"""The default validation split grows no larger than this, so that validation stays quick."""


@dataclass(frozen=True)
class Span:
    """A range of byte offsets in a Text, without `end`. An empty one is false."""

    start: int
    end: int
    copied_from: tuple["Span", ...] = ()
    """The spans that it is a copy of, if it lies past the end of the text."""

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Statistics:
    """A span's hash, its bytes without the separators, and its number of documents."""

    fingerprint: str
    bytes: int
    documents: int


class Text:
    """A file of UTF-8 documents with SEPARATOR between them, which is never loaded whole.

    It is split before it is tokenized, so that every tokenizer is scored on the same text.
    """

    def __init__(self, file: IO[bytes], length: int) -> None:
        """Wrap an open, seekable file whose first `length` bytes are the text."""
        self._file = file
        self.whole = Span(0, length)

    def read(self, start: int, end: int) -> bytes:
        """Return the bytes from the offset `start` up to `end`."""
        self._file.seek(start)
        return self._file.read(max(0, end - start))

    def byte_chunks(self, span: Span) -> Iterator[tuple[int, bytes]]:
        """Yield a span's bytes in chunks, each as (its offset in the text, its bytes)."""
        for start in range(span.start, span.end, CHUNK_SIZE):
            yield start, self.read(start, min(start + CHUNK_SIZE, span.end))

    def text_chunks(
        self, span: Span, find_cut: Callable[[str], int] = find_safe_cut
    ) -> Iterator[tuple[int, str]]:
        """Yield a span's text in chunks that give the same tokens as the whole span would.

        Each is (its bytes in the file, its text with <|endoftext|> between documents).
        `find_cut` says where a chunk may end within a document.
        """
        start = span.start
        while start < span.end:
            end = self._character_start(min(start + MAX_CHUNK_LENGTH, span.end), span)
            raw = self.read(start, end)
            if end < span.end and SEPARATOR in raw:
                raw = raw[: raw.rindex(SEPARATOR) + 1]
            elif end < span.end:
                text = raw.decode()
                raw = text[: find_cut(text)].encode()
            start += len(raw)
            yield len(raw), raw.replace(SEPARATOR, END_OF_TEXT.encode()).decode()

    def sample(self, span: Span, max_bytes: int) -> Iterator[str]:
        """Yield evenly spaced passages of about `max_bytes` in all, each within one document."""
        stride = max(1, math.ceil(len(span) / max_bytes))
        for _, chunk in itertools.islice(self.text_chunks(span), 0, None, stride):
            yield from chunk.split(END_OF_TEXT)

    def statistics(self, span: Span) -> Statistics:
        """Hash a span of the text, and count its bytes and its documents."""
        digest = hashlib.sha256()
        separators = 0
        for _, chunk in self.byte_chunks(span):
            digest.update(chunk)
            separators += chunk.count(SEPARATOR)
        documents = separators + 1 if span else 0
        return Statistics(digest.hexdigest()[:16], len(span) - separators, documents)

    def count_documents(self, span: Span, within: Span) -> int:
        """Return how many of a span's documents, whole or cut, come from the span `within`."""
        count = 0
        for part in span.copied_from or [span]:
            start, end = max(part.start, within.start), min(part.end, within.end)
            if start < end:
                chunks = self.byte_chunks(Span(start, end))
                count += 1 + sum(chunk.count(SEPARATOR) for _, chunk in chunks)
        return count

    def split(
        self, fractions: Sequence[float] | None, named: Mapping[str, Span]
    ) -> dict[str, Span]:
        """Return the spans of the train, val and test splits.

        The splits that files' names define (`named`) are used if there are any, unless `fractions`
        gives all the text to training. If they lack a validation split, it is cut from training.
        """
        if not named or (fractions and fractions[0] == 1):
            return self._split_by_fractions(self.whole, fractions)
        spans = {name: named.get(name, Span(0, 0)) for name in SPLITS}
        if "val" in named:
            return spans
        if fractions:
            train, val = fractions[:2]
            fractions = train / (train + val), val / (train + val), 0
        return self._split_by_fractions(named["train"], fractions) | {"test": spans["test"]}

    def _split_by_fractions(
        self, whole: Span, fractions: Sequence[float] | None
    ) -> dict[str, Span]:
        """Cut `whole`, which must start at 0, into consecutive train, val and test spans.

        If `fractions` is None, the last tenth is for validation, up to a limit in bytes.
        """
        total = len(whole)
        if fractions is None:
            validation = min(_DEFAULT_VALIDATION_FRACTION, _MAX_DEFAULT_VALIDATION_BYTES / total)
            fractions = 1 - validation, validation, 0
        spans = {}
        start = 0
        for index, name in enumerate(SPLITS):
            later = [fraction for fraction in fractions[index + 1 :] if fraction]
            if not fractions[index]:
                end = start
            elif not later:
                end = total
            else:
                ideal = int(total * sum(fractions[: index + 1]) + 1e-6)
                # Far enough to find a document's end, but not so far that a split is mostly gone.
                max_distance = int(0.6 * total * min(fractions[index], later[0]))
                end = self._find_cut(max(start, ideal), max_distance, Span(start, total))
            spans[name] = Span(start, end)
            start = min(total, self._skip_separator(end))
        return spans

    def split_for_fold(self, spans: Mapping[str, Span], fold: int, folds: int) -> dict[str, Span]:
        """Return the splits for cross-validation fold number `fold` of `folds`, counted from 1.

        The training and validation text of `spans` is cut into `folds` parts. One becomes the
        validation split and the others the training split. The test split is kept.
        """
        pool = Span(0, max(spans["train"].end, spans["val"].end))
        fold_bytes = len(pool) / folds

        def find_fold_end(number: int) -> int:
            """Return the offset at which the first `number` folds end."""
            ideal = round(number * fold_bytes)
            if number in (0, folds):
                return ideal
            return self._find_cut(ideal, int(0.3 * fold_bytes), pool)

        start = find_fold_end(fold - 1)
        end = find_fold_end(fold)
        before = Span(0, start)
        after = Span(min(pool.end, self._skip_separator(end)), pool.end)
        return {
            "train": self._copy_to_end([part for part in (before, after) if part]),
            "val": Span(min(end, self._skip_separator(start)), end),
            "test": spans["test"],
        }

    def _copy_to_end(self, parts: Sequence[Span]) -> Span:
        """Copy several spans past the end of the text, with separators, and return them as one."""
        start = self.whole.end + len(SEPARATOR)
        end = start
        for part in parts:
            if end > start:
                self._file.seek(end)
                end += self._file.write(SEPARATOR)
            for _, chunk in self.byte_chunks(part):
                self._file.seek(end)
                end += self._file.write(chunk)
        return Span(start, end, tuple(parts))

    def _skip_separator(self, offset: int) -> int:
        """Return `offset`, or the next offset if a separator is there."""
        return offset + 1 if self.read(offset, offset + 1) == SEPARATOR else offset

    @functools.cached_property
    def _has_many_documents(self) -> bool:
        """Whether the text has enough documents to be split between them rather than inside one."""
        return self.statistics(self.whole).documents >= _MANY_DOCUMENTS

    def _find_cut(self, ideal: int, max_distance: int, within: Span) -> int:
        """Return an offset near `ideal` at which to end one split and start the next.

        If the text has many documents, it is the nearest end of one within `max_distance` bytes.
        Otherwise it is the start of the character at `ideal`.
        """
        if self._has_many_documents:
            nearby = Span(
                max(within.start + 1, ideal - max_distance), min(ideal + max_distance, within.end)
            )
            separators = (
                start + match.start()
                for start, chunk in self.byte_chunks(nearby)
                for match in re.finditer(SEPARATOR, chunk)
            )
            nearest = min(separators, key=lambda offset: abs(offset - ideal), default=None)
            if nearest is not None:
                return nearest
        cut = self._character_start(ideal, within)
        follows_separator = cut > within.start and self.read(cut - 1, cut) == SEPARATOR
        return cut - 1 if follows_separator else cut

    def _character_start(self, offset: int, within: Span) -> int:
        """Return the offset of the first byte of the UTF-8 character that `offset` falls in."""
        while offset < within.end and self.read(offset, offset + 1)[0] & 0xC0 == 0x80:
            offset -= 1
        return offset
