"""What would make a loss mislead: held-out text that was trained on, and text that is no language.

Each check is one pass over the text, a block at a time.
"""

import string
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gptlab.data.text import SEPARATOR, Span, Text

STRETCH = 64
"""Bytes. Prose hardly ever repeats so many by chance."""
_PROBES = 4096
_FILTER_BITS = 22
_MIX = np.uint64(0x9E3779B97F4A7C15)
_WINDOW = 128


def overlaps(text: Text, spans: Mapping[str, Span]) -> dict[str, float]:
    """For each held-out split, the share of its bytes that lie in a copy of training text.

    Evenly spaced places stand for the split. One counts if the stretch around it, or its whole
    document if that is shorter, is in the training split too.
    """
    probes = {
        name: [_around(text, span, int(at)) for at in _places(span)]
        for name, span in spans.items()
        if name != "train" and span
    }
    found = _found_in(text, spans["train"], {p for own in probes.values() for p in own})
    return {name: sum(probe in found for probe in own) / len(own) for name, own in probes.items()}


def _places(span: Span) -> NDArray[np.float64]:
    return np.linspace(span.start, span.end, min(_PROBES, len(span)), endpoint=False)


def _around(text: Text, span: Span, at: int) -> bytes:
    before = text.read(max(span.start, at - STRETCH), at).rpartition(SEPARATOR)[2]
    after = text.read(at, min(span.end, at + STRETCH)).partition(SEPARATOR)[0]
    start = max(0, len(before) - max(STRETCH // 2, STRETCH - len(after)))
    return (before + after)[start : start + STRETCH]


def _found_in(text: Text, span: Span, probes: set[bytes]) -> set[bytes]:
    short = {probe for probe in probes if len(probe) < STRETCH}
    by_hash = {int(_hashes(probe)[0]): probe for probe in probes - short}
    wanted = np.array([*by_hash], np.uint64)
    may_be_wanted = np.zeros(2**_FILTER_BITS, bool)
    may_be_wanted[wanted >> (64 - _FILTER_BITS)] = True
    found, carried = set(), SEPARATOR
    for start, block in text.blocks(span) if probes else ():
        block = carried + block + SEPARATOR * (start + len(block) == span.end)
        carried = block[-STRETCH - 1 :]
        found |= short.intersection(block.split(SEPARATOR)[1:-1])
        if len(block) >= STRETCH:
            hashes = _hashes(block)
            likely = hashes[may_be_wanted[hashes >> (64 - _FILTER_BITS)]]
            found |= {by_hash[each] for each in np.intersect1d(likely, wanted).tolist()}
    return found


def _hashes(block: bytes) -> NDArray[np.uint64]:
    """Of the stretch that starts at each byte: words of eight bytes, joined in pairs."""
    hashes: NDArray[np.uint64] = np.ndarray(len(block) - 7, "<u8", block, strides=1) * _MIX
    for length in (8, 16, 32):
        left = hashes[:-length]
        hashes = ((left ^ (left >> 29)) * _MIX + hashes[length:]) * _MIX
    return hashes


def _table(characters: str) -> NDArray[np.uint8]:
    return np.isin(np.arange(256), [*characters.encode()]).astype(np.uint8)


_LETTERS, _DIGITS = _table(string.ascii_letters), _table(string.digits)
_BASE64 = _table(string.ascii_letters + string.digits + "+/-_")


def not_language(text: Text, ends: Sequence[int], val: Span) -> tuple[list[int], int]:
    """The bytes of base64, hex or bare numbers in each file, whose `ends` are given, and in `val`.

    Any language has spaces, stops or letters outside ASCII more often than an encoder wraps lines.
    """
    by_file, in_val, edges = np.zeros(len(ends), int), 0, np.array(ends)
    for start, block in text.blocks(text.whole):
        windows = np.frombuffer(block, np.uint8, len(block) // _WINDOW * _WINDOW)
        letters, digits, alphabet = (
            table.take(windows).reshape(-1, _WINDOW).sum(1, dtype=np.uint8)
            for table in (_LETTERS, _DIGITS, _BASE64)
        )
        is_encoded = (alphabet >= _WINDOW - 4) & (letters >= _WINDOW / 4)
        middles = start + _WINDOW * (np.flatnonzero(is_encoded | (digits > _WINDOW / 2)) + 0.5)
        np.add.at(by_file, np.searchsorted(edges, middles), _WINDOW)
        in_val += _WINDOW * int(((val.start <= middles) & (middles < val.end)).sum())
    return by_file.tolist(), in_val
