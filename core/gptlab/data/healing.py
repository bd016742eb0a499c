"""Token healing: the ways in which a prompt's end may be tokenized once its text goes on.

A model that was trained on " harbour" as one token has seldom seen " h", "ar" or a lone " " before
the rest of that word. So the tokens of a prompt that ends there lead it astray.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gptlab.data.tokenizer import Tokenizer

_CHARACTERS_CHECKED = 64
"""Each possible last token is tried after only this much of the prompt, as there may be 50,000."""


@dataclass(frozen=True)
class Ending:
    """The ids of a prompt up to some point, and the tokens that can cover all that is left."""

    ids: list[int]
    last_ids: list[int]
    overlap: int
    """How many of the prompt's bytes are left, which each of `last_ids` begins with."""


def possible_endings(tokenizer: Tokenizer, prompt: str) -> list[Ending]:
    """Return the tokenizations of a longer text that starts with `prompt`, up to the prompt's end.

    For "the har", one is "the" and then " hard" or " harbour", and another is "the", " h" and then
    "ar" or "art". A prompt that is empty, or ends in end-of-text or an added token, has none.
    """
    ids = tokenizer.encode(prompt)
    if not ids or not tokenizer.bpe_tokens[ids[-1]]:
        return []
    end = prompt[-_CHARACTERS_CHECKED:]
    groups: dict[tuple[int, ...], dict[int, bytes]] = defaultdict(dict)
    for id, spelling, overlap in _overlapping_tokens(tokenizer, end.encode(errors="replace")):
        before = _ids_before(tokenizer, end, spelling, overlap)
        if before is not None:
            groups[overlap, *before][id] = spelling
    endings = []
    for (overlap, *_), spellings in groups.items():
        before = _ids_before(tokenizer, prompt, next(iter(spellings.values())), overlap)
        if before is not None:
            endings.append(Ending(before, list(spellings), overlap))
    return endings


def _overlapping_tokens(tokenizer: Tokenizer, text: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield (id, bytes, overlap) wherever a token's first `overlap` bytes are the end of `text`."""
    suffixes = tuple(text[start:] for start in range(len(text)))
    for id, token in enumerate(tokenizer.tokens):
        if token.startswith(suffixes):
            for overlap in range(1, len(token) + 1):
                if text.endswith(token[:overlap]):
                    yield id, token, overlap
                    if token.isspace():  # GPT-2 splits "\n\n" in two only if a word follows
                        yield id, token + b"a", overlap


def _ids_before(tokenizer: Tokenizer, text: str, token: bytes, overlap: int) -> list[int] | None:
    """Continue `text` with the rest of `token`, and return the ids that come before that token.

    `text` ends with the token's first `overlap` bytes. The result is None if the tokenizer would
    not start a token there.
    """
    rest = token[overlap:].decode(errors="ignore")  # a token may end inside a character
    ids = tokenizer.encode(text + rest)
    covered = token[:overlap] + rest.encode()
    while ids and covered:
        last = tokenizer.to_bytes([ids.pop()])
        if not covered.endswith(last):
            return None
        covered = covered.removesuffix(last)
    return ids
