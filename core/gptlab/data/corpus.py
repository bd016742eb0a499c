"""A tokenized corpus: its splits, memory-mapped, and what is known about them."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer

_OPENING_TOKENS = 300


class Tokens:
    """A long array of token ids, stored in any number of memory-mapped shards."""

    def __init__(self, shards: Sequence[NDArray[Any]] = ()) -> None:
        """Treat the arrays in `shards` as one, in order, without copying them."""
        self.shards = shards
        self._starts = [0, *itertools.accumulate(map(len, shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, end: int) -> NDArray[np.int64]:
        """Return a copy of the ids from index `start` up to `end`, or up to the last id."""
        parts = [np.empty(0, np.int64)]
        index = bisect.bisect_right(self._starts, start) - 1
        while index < len(self.shards) and self._starts[index] < end:
            offset = self._starts[index]
            parts.append(self.shards[index][max(0, start - offset) : end - offset])
            index += 1
        return np.concatenate(parts, dtype=np.int64)

    def slice(self, start: int, end: int) -> "Tokens":
        """Return the ids from index `start` up to `end`, without copying them."""
        placed = zip(self.shards, self._starts, strict=False)
        return Tokens([shard[max(0, start - at) : max(0, end - at)] for shard, at in placed])

    def chunks(self, length: int = 2**20) -> Iterator[NDArray[np.int64]]:
        """Yield all the ids in order, in arrays of at most `length`."""
        return (self.read(start, start + length) for start in range(0, len(self), length))


def map_file(path: Path, dtype: DTypeLike, offset: int = 0) -> NDArray[Any]:
    """Memory-map a file as a read-only array, skipping its first `offset` bytes."""
    if path.stat().st_size == offset:
        return np.empty(0, dtype)  # an empty file cannot be mapped
    return np.asarray(np.memmap(path, dtype, "r", offset))


@dataclass(frozen=True)
class Split:
    """One split's tokens, and counts about its text, which may be None for token files."""

    tokens: Tokens
    fingerprint: str
    """A hash of the text, which is the same under every tokenizer."""
    bytes: int | None = None
    documents: int | None = None
    distinct_tokens: int | None = None


@dataclass(frozen=True)
class SplitRecord:
    """A Split as a run stores it, with the number of its tokens in place of their ids."""

    tokens: int
    fingerprint: str
    bytes: int | None
    documents: int | None
    distinct_tokens: int | None


@dataclass(frozen=True)
class CorpusRecord:
    """A Corpus as a run stores it: counts and hashes, which reveal no text and no file's name."""

    fingerprint: str
    vocab_size: int
    tokenizer_fingerprint: str | None
    train: SplitRecord
    val: SplitRecord
    test: SplitRecord


@dataclass(frozen=True)
class Corpus:
    """A tokenized text's train, val and test splits, with its tokenizer and any warnings."""

    splits: Mapping[str, Split]
    tokenizer: Tokenizer | None
    """None for token files whose vocabulary is known only by its size."""
    vocab_size: int
    fingerprint: str
    files: Mapping[str, str]
    """A short hash of each file, by its name, so that an error can name those that changed."""
    skipped: Sequence[str]
    """The names of the files that gave no text."""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    overlap: float | None = None
    """The fraction of the validation split that is also in the training split, if measured."""
    readers: Sequence[str] = ()
    """The names of the user's plugins whose formats read the files."""
    documents: int | None = None
    """The number of documents. One that is cut between two splits counts once here."""
    tokens_by_path: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The number of tokens from each --data path, in their order, by split."""

    @property
    def train(self) -> Split:
        """The training split."""
        return self.splits["train"]

    @property
    def val(self) -> Split:
        """The validation split."""
        return self.splits["val"]

    @property
    def end_of_text(self) -> int | None:
        """The id of the token between documents, if it is known."""
        return self.tokenizer.end_of_text if self.tokenizer else None

    def describe(self) -> CorpusRecord:
        """Return the corpus's counts and fingerprints, which a run stores in its config.json."""
        splits = {
            name: SplitRecord(len(s.tokens), s.fingerprint, s.bytes, s.documents, s.distinct_tokens)
            for name, s in self.splits.items()
        }
        tokenizer = self.tokenizer.fingerprint if self.tokenizer else None
        return CorpusRecord(self.fingerprint, self.vocab_size, tokenizer, **splits)

    def openings(self, split: str, max_count: int) -> list[str]:
        """Return the first few hundred tokens, as text, of evenly spaced documents in a split."""
        tokens = self.splits[split].tokens
        tokenizer = self.tokenizer
        if not tokenizer or not tokens:
            return []
        text_by_start = {}
        for index in range(max_count):
            start = index * len(tokens) // max_count
            ahead = tokens.read(start, start + min(2**20, len(tokens) // max_count + 1))
            # Only the start of the split is known to be the start of a document.
            if index > 0 or ahead[0] == tokenizer.end_of_text:
                document_ends = np.flatnonzero(ahead == tokenizer.end_of_text)
                if not len(document_ends):
                    continue
                start += int(document_ends[0]) + 1
            text = "".join(tokenizer.stream(tokens.read(start, start + _OPENING_TOKENS).tolist()))
            text_by_start[start] = text.partition(END_OF_TEXT)[0].strip("\n")
        return [text for text in text_by_start.values() if text]


def longest_copy(sample: str, tokens: Tokens, tokenizer: Tokenizer) -> str:
    """Return the longest substring of `sample` that also occurs in the text of `tokens`.

    Text is compared rather than ids, since a model can spell the same text with other tokens.
    """
    longest = ""
    sample_bytes = len(sample.encode())
    previous_end = b""
    for chunk in tokens.chunks():
        raw = previous_end + tokenizer.to_bytes(chunk.tolist())
        previous_end = raw[max(0, len(raw) - sample_bytes) :]  # a match may straddle two chunks
        text = raw.decode(errors="ignore").replace(END_OF_TEXT, "\0")
        for document in sample.split(END_OF_TEXT):
            start = 0
            while start + len(longest) < len(document):
                candidate = document[start : start + len(longest) + 1]
                if candidate in text:
                    longest = candidate
                else:
                    start += 1
    return longest
