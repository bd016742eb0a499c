"""One tokenizer class for every vocabulary: ranked byte strings, run by tiktoken."""

import base64
import codecs
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tiktoken
from numpy.typing import NDArray

from gptlab.support.files import fingerprint, read_errors, read_record, write_record

END_OF_TEXT = "<|endoftext|>"
PIECE = 100_000
"""The most characters given to tiktoken at once. A million spaces in a row make it panic."""
BYTES = [bytes([value]) for value in range(256)]

# No vocabulary's pattern joins a letter to the space or the stop that follows it.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?=[ \n,.，。、])", re.DOTALL)


def safe_cut(text: str) -> int:
    """The last place where `text` can be cut without changing its tokens, else its end."""
    match = _LAST_WORD_END.match(text)
    return match.end() if match else len(text)


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Lossless on any text, because every vocabulary holds the 256 bytes."""

    pattern: str
    """Splits text into the words that are merged, each on its own."""
    ranks: Mapping[bytes, int]
    end_of_text: int
    size: int
    """Some ids below it may have no text: padding, or special tokens that we do not use."""

    @classmethod
    def of(cls, pattern: str, tokens: Iterable[bytes]) -> "Tokenizer":
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
        return cls(pattern, ranks, len(ranks), len(ranks) + 1)

    @functools.cached_property
    def _encoding(self) -> tiktoken.Encoding:
        return tiktoken.Encoding(
            "gptlab",
            pat_str=self.pattern,
            mergeable_ranks=dict(self.ranks),
            special_tokens={END_OF_TEXT: self.end_of_text},
        )

    @functools.cached_property
    def tokens(self) -> list[bytes]:
        """By id. Empty for end-of-text, and for an id with no text."""
        by_id = [b""] * self.size
        for token, rank in self.ranks.items():
            by_id[rank] = token
        return by_id

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.pattern, self.end_of_text, [token.hex() for token in self.tokens])

    @functools.cached_property
    def textless_ids(self) -> list[int]:
        return [i for i, token in enumerate(self.tokens) if not token and i != self.end_of_text]

    def encode_piece(self, text: str) -> NDArray[np.uint32]:
        return self._encoding.encode_to_numpy(text, allowed_special="all", disallowed_special=())

    def encode(self, text: str) -> list[int]:
        """A literal <|endoftext|> becomes the end-of-text token."""
        ids: list[int] = []
        for document in text.split(END_OF_TEXT):
            start = 0
            while start < len(document):
                piece = document[start : start + PIECE]
                if start + PIECE < len(document):
                    piece = piece[: safe_cut(piece)]
                ids += self._encoding.encode_ordinary(piece)
                start += len(piece)
            ids.append(self.end_of_text)
        return ids[:-1]

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        mark, tokens = END_OF_TEXT.encode(), self.tokens
        return b"".join(mark if id == self.end_of_text else tokens[id] for id in ids)

    def decode(self, ids: Iterable[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as soon as it is whole. A character left unfinished at the end is dropped."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return filter(None, (decoder.decode(self.to_bytes([id])) for id in ids))

    def save(self, path: Path) -> None:
        tokens = [base64.b64encode(token).decode() for token in self.tokens]
        record = {"pattern": self.pattern, "end_of_text": self.end_of_text, "tokens": tokens}
        write_record(path, record)

    @classmethod
    def load(cls, path: Path) -> "Tokenizer":
        record = read_record(path)
        with read_errors(path):
            tokens = [base64.b64decode(token) for token in record["tokens"]]
            ranks = {token: rank for rank, token in enumerate(tokens) if token}
            if any(byte not in ranks for byte in BYTES) or tokens[record["end_of_text"]]:
                raise ValueError("the bytes or end-of-text are missing")
            tokenizer = cls(record["pattern"], ranks, record["end_of_text"], len(tokens))
            tokenizer.encode_piece("")  # compiles the pattern, which may be damaged too
        return tokenizer
