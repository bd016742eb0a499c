"""A tokenized corpus: its splits, memory-mapped, and what is known about them."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer

_OPENING = 300
"""Tokens."""


class Tokens:
    """One sequence of ids, stored in any number of files."""

    def __init__(self, shards: Sequence[NDArray[Any]] = ()) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(map(len, shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, end: int) -> NDArray[np.int64]:
        parts = [np.empty(0, np.int64)]
        index = bisect.bisect_right(self._starts, start) - 1
        while index < len(self._shards) and (offset := self._starts[index]) < end:
            parts.append(self._shards[index][max(0, start - offset) : end - offset])
            index += 1
        return np.concatenate(parts, dtype=np.int64)

    def chunks(self, length: int = 2**20) -> Iterator[NDArray[np.int64]]:
        return (self.read(start, start + length) for start in range(0, len(self), length))


def map_file(path: Path, dtype: DTypeLike, offset: int = 0) -> NDArray[Any]:
    if path.stat().st_size == offset:
        return np.empty(0, dtype)  # an empty file cannot be mapped
    return np.asarray(np.memmap(path, dtype, "r", offset))


@dataclass(frozen=True)
class Split:
    tokens: Tokens
    fingerprint: str
    """Of the text, so it is the same under every tokenizer."""
    bytes: int | None = None
    documents: int | None = None
    distinct_tokens: int | None = None


@dataclass(frozen=True)
class SplitRecord:
    tokens: int
    fingerprint: str
    bytes: int | None
    documents: int | None
    distinct_tokens: int | None


@dataclass(frozen=True)
class CorpusRecord:
    """Counts and fingerprints only: nothing here reveals the text or its files."""

    fingerprint: str
    vocab_size: int
    tokenizer_fingerprint: str | None
    train: SplitRecord
    val: SplitRecord
    test: SplitRecord


@dataclass(frozen=True)
class Corpus:
    splits: Mapping[str, Split]
    tokenizer: Tokenizer | None
    """None for token files whose vocabulary is known only by its size."""
    vocab_size: int
    fingerprint: str
    files: Mapping[str, str]
    """A short hash of each, to name the ones that change."""
    skipped: Sequence[str]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    overlap: float | None = None
    """The share of the validation split that is a copy of training text, if that was measured."""
    readers: Sequence[str] = ()
    """The plugins that read it."""
    documents: int | None = None
    """In all. The splits' counts take a document that is cut in two twice."""

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def val(self) -> Split:
        return self.splits["val"]

    def describe(self) -> CorpusRecord:
        splits = {
            name: SplitRecord(len(s.tokens), s.fingerprint, s.bytes, s.documents, s.distinct_tokens)
            for name, s in self.splits.items()
        }
        tokenizer = self.tokenizer.fingerprint if self.tokenizer else None
        return CorpusRecord(self.fingerprint, self.vocab_size, tokenizer, **splits)

    def openings(self, split: str, most: int) -> list[str]:
        """How some evenly spaced documents of a split begin, from their tokens."""
        tokens, tokenizer, found = self.splits[split].tokens, self.tokenizer, {}
        for index in range(most if tokenizer and tokens else 0):
            assert tokenizer
            start = index * len(tokens) // most
            ahead = tokens.read(start, start + min(2**20, len(tokens) // most + 1))
            edges = np.flatnonzero(ahead == tokenizer.end_of_text)
            if index and not len(edges):
                continue
            start += int(edges[0]) + 1 if index or ahead[0] == tokenizer.end_of_text else 0
            text = "".join(tokenizer.stream(tokens.read(start, start + _OPENING).tolist()))
            found[start] = text.partition(END_OF_TEXT)[0].strip("\n")
        return [*filter(None, found.values())]


def longest_copy(sample: str, tokens: Tokens, tokenizer: Tokenizer) -> str:
    """The longest stretch of `sample` that stands, letter for letter, in `tokens`.

    Text is compared rather than ids, since a model can spell the same text with other tokens.
    """
    longest, carried = "", b""
    overlap = len(sample.encode())
    for chunk in tokens.chunks():
        raw = carried + tokenizer.to_bytes(chunk.tolist())
        text, carried = raw.decode(errors="ignore"), raw[max(0, len(raw) - overlap) :]
        text = text.replace(END_OF_TEXT, "\0")
        for stretch in sample.split(END_OF_TEXT):
            start = 0
            while start + len(longest) < len(stretch):
                candidate = stretch[start : start + len(longest) + 1]
                if candidate in text:
                    longest = candidate
                else:
                    start += 1
    return longest
