"""The whole corpus as one clean UTF-8 stream on disk, and the cuts made in it."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from gptlab.config.schema import DataConfig
from gptlab.data.decoding import BLOCK
from gptlab.data.formats import FieldNotFoundError, documents
from gptlab.data.sources import Source
from gptlab.data.tokenizer import END_OF_TEXT, PIECE, safe_cut
from gptlab.support.console import progress
from gptlab.support.errors import GptlabError, some

SPLITS = ("train", "val", "test")
EDGE = b"\xff"
"""Stands between documents. UTF-8 never uses this byte."""
MANY_DOCUMENTS = 20
DEFAULT_VALIDATION = 0.1, 2**17
"""A share, and the bytes at which it stops growing so that validation stays quick."""


@dataclass(frozen=True)
class Span:
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Statistics:
    fingerprint: str
    bytes: int
    documents: int


class Text:
    def __init__(self, file: IO[bytes], sources: list[Source], config: DataConfig) -> None:
        self._file = file
        self._count = 0
        self.empty: list[str] = []
        """The files that gave no text."""
        missing: GptlabError | None = None
        with progress("Reading", len(sources)) as advance:
            for source in sources:
                before = self._count
                try:
                    self._add_source(source, config)
                except FieldNotFoundError as error:
                    missing = missing or error
                if self._count == before:
                    self.empty.append(source.name)
                if self._count == config.max_documents:
                    break
                advance(1)
        if not self._count:
            raise missing or GptlabError(f"There is no text in {some(self.empty)}.")
        self.whole = Span(0, file.tell() - len(EDGE))

    def _add_source(self, source: Source, config: DataConfig) -> None:
        for document in documents(source, config):
            start, has_text = self._file.tell(), False
            for piece in _cut_at_marks(document):
                if piece is not None:
                    self._file.write(piece.encode())
                    has_text = has_text or bool(piece.strip())
                    continue
                if has_text:
                    self._file.write(EDGE)
                    self._count += 1
                else:
                    self._file.seek(start)
                if self._count == config.max_documents:
                    return
                start, has_text = self._file.tell(), False

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(max(0, end - start))

    def _blocks(self, span: Span) -> Iterator[tuple[int, bytes]]:
        for start in range(span.start, span.end, BLOCK):
            yield start, self._read(start, min(start + BLOCK, span.end))

    def statistics(self, span: Span) -> Statistics:
        digest, edges = hashlib.sha256(), 0
        for _, block in self._blocks(span):
            digest.update(block)
            edges += block.count(EDGE)
        return Statistics(digest.hexdigest()[:16], len(span) - edges, edges + bool(span))

    def split(self, shares: tuple[float, ...] | None) -> dict[str, Span]:
        """Cut by position, before tokenizing, so that every tokenizer is scored on one text."""
        total = len(self.whole)
        if shares is None:
            validation = min(DEFAULT_VALIDATION[0], DEFAULT_VALIDATION[1] / total)
            shares = 1 - validation, validation, 0
        spans, start = {}, 0
        for index, name in enumerate(SPLITS):
            later = [share for share in shares[index + 1 :] if share]
            if not shares[index] or not later:
                end = total if shares[index] else start
            else:
                ideal = int(total * sum(shares[: index + 1]) + 1e-6)
                # Far enough to find an edge, but never so far that a split is mostly gone.
                reach = int(0.6 * total * min(shares[index], later[0]))
                end = self._cut_near(max(start, ideal), reach, start)
            spans[name] = Span(start, end)
            start = end + (end < total and self._read(end, end + 1) == EDGE)
        return spans

    def _cut_near(self, ideal: int, reach: int, after: int) -> int:
        """The nearest edge within `reach` if documents are many, else the nearest character."""
        if self._count >= MANY_DOCUMENTS:
            around = Span(max(after + 1, ideal - reach), min(ideal + reach, self.whole.end))
            edges = (
                start + match.start()
                for start, block in self._blocks(around)
                for match in re.finditer(EDGE, block)
            )
            if (edge := min(edges, key=lambda edge: abs(edge - ideal), default=None)) is not None:
                return edge
        cut = self._character_start(ideal)
        return cut - 1 if cut > after and self._read(cut - 1, cut) == EDGE else cut

    def _character_start(self, offset: int) -> int:
        while offset < self.whole.end and self._read(offset, offset + 1)[0] & 0xC0 == 0x80:
            offset -= 1
        return offset

    def pieces(self, span: Span) -> Iterator[tuple[int, str]]:
        """The span's text in pieces that tokenize as the whole would, each with its length here."""
        start = span.start
        while start < span.end:
            end = min(span.end, self._character_start(min(start + PIECE, span.end)))
            raw = self._read(start, end)
            if end < span.end and (edge := raw.rfind(EDGE)) >= 0:
                raw = raw[: edge + 1]
            elif end < span.end:
                text = raw.decode()
                raw = text[: safe_cut(text)].encode()
            start += len(raw)
            yield len(raw), raw.replace(EDGE, END_OF_TEXT.encode()).decode()

    def sample(self, span: Span, limit: int) -> Iterator[str]:
        """Evenly spaced stretches of about `limit` bytes in all, none across an edge."""
        every = -(-len(span) // limit) or 1
        for _, piece in itertools.islice(self.pieces(span), 0, None, every):
            yield from piece.split(END_OF_TEXT)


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
