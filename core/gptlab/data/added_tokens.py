"""Added tokens, such as <|pad|>, which are found in a text before BPE splits the rest.

The rules are those of Hugging Face's tokenizers, since its models are what brings such tokens.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SPACE = re.compile(r"[^\S\x1c-\x1f]")
"""Unicode's white space. Python's `\\s` has four control characters more."""


@dataclass(frozen=True)
class AddedToken:
    """A string that is always one token. The fields are those of Hugging Face's tokenizer.json."""

    id: int
    content: str
    special: bool = False
    """Whether transformers may leave it out when decoding. It does not affect the ids."""
    lstrip: bool = False
    """Whether the token takes in the white space before it."""
    rstrip: bool = False
    """Whether the token takes in the white space after it."""
    single_word: bool = False
    """Whether it counts only where no letter or digit touches it."""
    normalized: bool = False
    """Whether it is looked for only in the text that the other added tokens leave."""


class Match(NamedTuple):
    """An added token's place in a text, with any white space that it takes in."""

    start: int
    end: int
    id: int


class AddedTokenFinder:
    """Finds added tokens in text. The leftmost wins, and the longest of those that start there."""

    def __init__(self, tokens: Sequence[AddedToken]) -> None:
        self._by_content = {token.content: token for token in tokens}
        self._patterns = [
            _pattern_for(names)
            for normalized in (False, True)
            if (names := [token.content for token in tokens if token.normalized == normalized])
        ]

    def find(self, text: str) -> list[Match]:
        """Return the added tokens in `text`, in order."""
        matches: list[Match] = []
        for pattern in self._patterns:
            starts = [0, *(match.end for match in matches)]
            ends = [*(match.start for match in matches), len(text)]
            for start, end in zip(starts, ends, strict=True):
                matches += self._find_between(pattern, text, start, end)
            matches.sort()
        return matches

    def _find_between(
        self, pattern: re.Pattern[str], text: str, first: int, last: int
    ) -> Iterator[Match]:
        """Yield the tokens that `pattern` finds in `text[first:last]`."""
        previous_end = first
        for found in pattern.finditer(text, first, last):
            token = self._by_content[found[0]]
            start, end = found.span()
            neighbours = text[max(first, start - 1) : start] + text[end : min(last, end + 1)]
            if token.single_word and any(map(_is_part_of_a_word, neighbours)):
                continue
            while token.lstrip and start > previous_end and _SPACE.match(text, start - 1):
                start -= 1
            while token.rstrip and _SPACE.match(text, end, last):
                end += 1
            yield Match(start, end, token.id)
            previous_end = end


def _pattern_for(names: Iterable[str]) -> re.Pattern[str]:
    """Return a regular expression that matches the longest of `names` that fits."""
    # Grouped by their first character, so that thousands of names are not all tried everywhere.
    ordered = sorted(names, key=lambda name: (name[0], -len(name)))
    return re.compile(
        "|".join(
            f"{re.escape(first)}(?:{'|'.join(re.escape(name[1:]) for name in group)})"
            for first, group in itertools.groupby(ordered, key=lambda name: name[0])
        )
    )


def _is_part_of_a_word(character: str) -> bool:
    """Return whether a character is a letter, a mark, a digit or an underscore."""
    return unicodedata.category(character).startswith(("L", "M", "Nd", "Nl", "Pc"))
