"""Checks for text that makes a loss misleading: held-out text that is trained on, and base64.

Each check makes one pass over the text, a chunk at a time. Their results are cached with the
tokens, and notices.py puts them into words.
"""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gptlab.data.concat import RawCorpus
from gptlab.data.text import SEPARATOR, Span, Text

_EXCERPT_BYTES = 64
"""The length of the excerpts that are compared. Prose seldom repeats so much by chance."""
_MAX_EXCERPTS = 4096
_FILTER_BITS = 22
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SEGMENT_BYTES = 128
"""The text is classified as language or not in segments of this length."""


@dataclass(frozen=True)
class Findings:
    """The problems that were found in a corpus's text.

    Files are given by their index, since the same content may be loaded again under other names.
    """

    empty_files: list[int]
    repeated_files: list[int]
    """The files that had text, all of which --dedupe dropped."""
    records_without_text: int
    duplicate_documents: int
    overlap: dict[str, float]
    """For each held-out split, the fraction of it that is also in the training split."""
    junk_files: list[int]
    """The files that hold junk (base64, hex or bare numbers), with the most first."""
    junk_fraction: float
    junk_fraction_of_val: float


def check_text(corpus: RawCorpus, spans: Mapping[str, Span]) -> Findings:
    """Check a corpus for empty files, duplicates and junk. `spans` has each split's byte range."""
    text = corpus.text
    junk_by_file, junk_in_val = _count_junk_bytes(text, corpus.file_ends, spans["val"])
    junk_files = [index for index, count in enumerate(junk_by_file) if count]
    starts = [0, *corpus.file_ends]
    unused = [index for index, end in enumerate(corpus.file_ends) if end == starts[index]]
    return Findings(
        empty_files=[index for index in unused if index not in corpus.files_with_duplicates],
        repeated_files=[index for index in unused if index in corpus.files_with_duplicates],
        records_without_text=corpus.records_without_text,
        duplicate_documents=corpus.duplicates,
        overlap=_estimate_overlap(text, spans),
        junk_files=sorted(junk_files, key=lambda index: -junk_by_file[index]),
        junk_fraction=sum(junk_by_file) / len(text.whole),
        junk_fraction_of_val=junk_in_val / max(1, len(spans["val"])),
    )


def _estimate_overlap(text: Text, spans: Mapping[str, Span]) -> dict[str, float]:
    """Estimate, for each held-out split, the fraction of it that is also in the training split."""
    excerpts_by_split = {
        name: _sample_excerpts(text, span)
        for name, span in spans.items()
        if name != "train" and span
    }
    copies = _find_excerpts(text, spans["train"], set().union(*excerpts_by_split.values()))
    return {
        name: sum(excerpt in copies for excerpt in excerpts) / len(excerpts)
        for name, excerpts in excerpts_by_split.items()
    }


def fraction_copied(text: Text, source: Text) -> float:
    """Estimate the fraction of `text` that is also in `source`."""
    excerpts = _sample_excerpts(text, text.whole)
    copies = _find_excerpts(source, source.whole, set(excerpts))
    return sum(excerpt in copies for excerpt in excerpts) / max(1, len(excerpts))


def _sample_excerpts(text: Text, span: Span) -> list[bytes]:
    """Return short excerpts from evenly spaced offsets in a span of the text."""
    offsets = np.linspace(span.start, span.end, min(_MAX_EXCERPTS, len(span)), endpoint=False)
    return [_excerpt_around(text, span, int(offset)) for offset in offsets]


def _excerpt_around(text: Text, span: Span, offset: int) -> bytes:
    """Return the 64 bytes around `offset` in its document, or the whole of a shorter document."""
    before = text.read(max(span.start, offset - _EXCERPT_BYTES), offset).rpartition(SEPARATOR)[2]
    after = text.read(offset, min(span.end, offset + _EXCERPT_BYTES)).partition(SEPARATOR)[0]
    start = max(0, len(before) - max(_EXCERPT_BYTES // 2, _EXCERPT_BYTES - len(after)))
    return (before + after)[start : start + _EXCERPT_BYTES]


def _find_excerpts(text: Text, span: Span, excerpts: set[bytes]) -> set[bytes]:
    """Return those of the `excerpts` that occur in a span of the text.

    An excerpt of fewer than 64 bytes must match a whole document.
    """
    if not excerpts:
        return set()
    short_documents = {excerpt for excerpt in excerpts if len(excerpt) < _EXCERPT_BYTES}
    excerpt_by_hash = {int(_rolling_hashes(each)[0]): each for each in excerpts - short_documents}
    wanted_hashes = np.array(list(excerpt_by_hash), np.uint64)
    # Looking up a hash's top bits rules out nearly every offset, far faster than a search would.
    may_be_wanted = np.zeros(2**_FILTER_BITS, bool)
    may_be_wanted[wanted_hashes >> (64 - _FILTER_BITS)] = True
    matches = set()
    previous_end = SEPARATOR
    for start, chunk in text.byte_chunks(span):
        is_last = start + len(chunk) == span.end
        chunk = previous_end + chunk + (SEPARATOR if is_last else b"")
        previous_end = chunk[-_EXCERPT_BYTES - 1 :]  # a match may straddle two chunks
        matches |= short_documents.intersection(chunk.split(SEPARATOR)[1:-1])
        if len(chunk) >= _EXCERPT_BYTES:
            hashes = _rolling_hashes(chunk)
            candidates = hashes[may_be_wanted[hashes >> (64 - _FILTER_BITS)]]
            for hash in np.intersect1d(candidates, wanted_hashes).tolist():
                matches.add(excerpt_by_hash[hash])
    return matches


def _rolling_hashes(raw: bytes) -> NDArray[np.uint64]:
    """Return a hash of each run of 64 consecutive bytes in `raw`, indexed by where it starts."""
    # The 8 bytes at every offset are read as one number. Each round then joins two hashes into one
    # that covers twice the length.
    words: NDArray[np.uint64] = np.ndarray(len(raw) - 7, "<u8", raw, strides=1)
    hashes = words * _HASH_MULTIPLIER
    for length in (8, 16, 32):
        left = hashes[:-length]
        hashes = ((left ^ (left >> 29)) * _HASH_MULTIPLIER + hashes[length:]) * _HASH_MULTIPLIER
    return hashes


def _byte_mask(characters: str) -> NDArray[np.uint8]:
    """Return an array over the 256 byte values, with 1 for these ASCII characters and 0 else."""
    return np.isin(np.arange(256), list(characters.encode())).astype(np.uint8)


_IS_LETTER = _byte_mask(string.ascii_letters)
_IS_DIGIT = _byte_mask(string.digits)
_IS_BASE64 = _byte_mask(string.ascii_letters + string.digits + "+/-_")


def _count_junk_bytes(text: Text, file_ends: Sequence[int], val: Span) -> tuple[list[int], int]:
    """Return the bytes of base64, hex or bare numbers in each file, and in the validation split."""
    ends = np.array(file_ends)
    by_file = np.zeros(len(ends), int)
    in_val = 0
    for start, chunk in text.byte_chunks(text.whole):
        middles = start + _SEGMENT_BYTES * (_find_junk_segments(chunk) + 0.5)
        np.add.at(by_file, np.searchsorted(ends, middles), _SEGMENT_BYTES)
        in_val += _SEGMENT_BYTES * int(((val.start <= middles) & (middles < val.end)).sum())
    return by_file.tolist(), in_val


def _find_junk_segments(raw: bytes) -> NDArray[np.intp]:
    """Return the indices of the 128-byte segments of `raw` that are base64, hex or bare numbers."""
    whole_length = len(raw) // _SEGMENT_BYTES * _SEGMENT_BYTES
    segments = np.frombuffer(raw, np.uint8, whole_length).reshape(-1, _SEGMENT_BYTES)
    letters = _IS_LETTER.take(segments).sum(1, dtype=np.uint8)
    digits = _IS_DIGIT.take(segments).sum(1, dtype=np.uint8)
    base64 = _IS_BASE64.take(segments).sum(1, dtype=np.uint8)
    # Any language has spaces, punctuation or non-ASCII letters more often than base64 wraps a line.
    is_encoded = (base64 >= _SEGMENT_BYTES - 4) & (letters >= _SEGMENT_BYTES / 4)
    return np.flatnonzero(is_encoded | (digits > _SEGMENT_BYTES / 2))
