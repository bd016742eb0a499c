"""The whole corpus as one clean UTF-8 stream on disk, and the cuts made in it."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

from gptlab.data.tokenizer import END_OF_TEXT, PIECE, safe_cut
from gptlab.ingest.unpacking import CHUNK_SIZE

SPLITS = ("train", "val", "test")
SEPARATOR = b"\xff"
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
    def __init__(self, file: IO[bytes], length: int) -> None:
        self._file, self.whole = file, Span(0, length)

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(max(0, end - start))

    def blocks(self, span: Span) -> Iterator[tuple[int, bytes]]:
        for start in range(span.start, span.end, CHUNK_SIZE):
            yield start, self.read(start, min(start + CHUNK_SIZE, span.end))

    def statistics(self, span: Span) -> Statistics:
        digest, edges = hashlib.sha256(), 0
        for _, block in self.blocks(span):
            digest.update(block)
            edges += block.count(SEPARATOR)
        return Statistics(digest.hexdigest()[:16], len(span) - edges, edges + bool(span))

    def split(self, shares: tuple[float, ...] | None, named: Mapping[str, Span]) -> dict[str, Span]:
        """By the `named` files if there are any. They may leave validation to be cut."""
        if not named or (shares and shares[0] == 1):
            return self._by_position(self.whole, shares)
        spans = {name: named.get(name, Span(0, 0)) for name in SPLITS}
        if "val" in named:
            return spans
        shares = shares and (*(share / sum(shares[:2]) for share in shares[:2]), 0)
        return self._by_position(named["train"], shares) | {"test": spans["test"]}

    def _by_position(self, whole: Span, shares: tuple[float, ...] | None) -> dict[str, Span]:
        """Before tokenizing, so that every tokenizer is scored on one text. `whole` starts at 0."""
        total = len(whole)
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
                end = self._cut_near(max(start, ideal), reach, Span(start, total))
            spans[name] = Span(start, end)
            start = min(total, self._after(end))
        return spans

    def fold(self, spans: Mapping[str, Span], fold: int, folds: int) -> dict[str, Span]:
        """Of the text outside the test split, one of `folds` stretches validates."""
        pool = Span(0, max(spans["train"].end, spans["val"].end))
        step = len(pool) / folds

        def cut(index: int) -> int:
            is_inside = 0 < index < folds
            ideal = round(index * step)
            return self._cut_near(ideal, int(0.3 * step), pool) if is_inside else ideal

        start, end = cut(fold - 1), cut(fold)
        rest = [Span(0, start), Span(min(pool.end, self._after(end)), pool.end)]
        # Training's two parts are copied behind the text, so that they are one span again.
        first = last = self.whole.end + len(SEPARATOR)
        for part in filter(None, rest):
            edge = [SEPARATOR] * (last > first)
            for block in itertools.chain(edge, (block for _, block in self.blocks(part))):
                self._file.seek(last)
                last += self._file.write(block)
        val = Span(min(end, self._after(start)), end)
        return {"train": Span(first, last), "val": val, "test": spans["test"]}

    def _after(self, cut: int) -> int:
        return cut + (self.read(cut, cut + 1) == SEPARATOR)

    @functools.cached_property
    def _has_many_documents(self) -> bool:
        return self.statistics(self.whole).documents >= MANY_DOCUMENTS

    def _cut_near(self, ideal: int, reach: int, within: Span) -> int:
        """The nearest edge within `reach` if documents are many, else the nearest character."""
        if self._has_many_documents:
            around = Span(max(within.start + 1, ideal - reach), min(ideal + reach, within.end))
            edges = (
                start + match.start()
                for start, block in self.blocks(around)
                for match in re.finditer(SEPARATOR, block)
            )
            if (edge := min(edges, key=lambda edge: abs(edge - ideal), default=None)) is not None:
                return edge
        cut = self._character_start(ideal, within)
        return cut - 1 if cut > within.start and self.read(cut - 1, cut) == SEPARATOR else cut

    def _character_start(self, offset: int, within: Span) -> int:
        while offset < within.end and self.read(offset, offset + 1)[0] & 0xC0 == 0x80:
            offset -= 1
        return offset

    def pieces(self, span: Span) -> Iterator[tuple[int, str]]:
        """The span's text in pieces that tokenize as the whole would, each with its length here."""
        start = span.start
        while start < span.end:
            end = self._character_start(min(start + PIECE, span.end), span)
            raw = self.read(start, end)
            if end < span.end and (edge := raw.rfind(SEPARATOR)) >= 0:
                raw = raw[: edge + 1]
            elif end < span.end:
                text = raw.decode()
                raw = text[: safe_cut(text)].encode()
            start += len(raw)
            yield len(raw), raw.replace(SEPARATOR, END_OF_TEXT.encode()).decode()

    def sample(self, span: Span, limit: int) -> Iterator[str]:
        """Evenly spaced stretches of about `limit` bytes in all, none across an edge."""
        every = -(-len(span) // limit) or 1
        for _, piece in itertools.islice(self.pieces(span), 0, None, every):
            yield from piece.split(END_OF_TEXT)
