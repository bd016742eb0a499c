"""A tokenized corpus: its splits, memory-mapped, and what is known about them."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gptlab.data.tokenizer import Tokenizer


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

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"tokens": len(self.tokens)}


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

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def val(self) -> Split:
        return self.splits["val"]

    def describe(self) -> dict[str, Any]:
        """Counts and fingerprints only: nothing here reveals the text or its files."""
        return {
            "fingerprint": self.fingerprint,
            "vocab_size": self.vocab_size,
            "tokenizer_fingerprint": self.tokenizer.fingerprint if self.tokenizer else None,
        } | {name: split.describe() for name, split in self.splits.items()}
