"""One tokenizer class for every vocabulary: byte-level BPE, run by tiktoken where it can be."""

import base64
import codecs
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tiktoken
from numpy.typing import NDArray

from gptlab.data.added_tokens import AddedToken, AddedTokenFinder
from gptlab.support.files import fingerprint, read_errors, read_record, write_record

END_OF_TEXT = "<|endoftext|>"
MAX_CHUNK_LENGTH = 100_000
"""The most characters given to tiktoken at once. A million spaces in a row make it panic."""
BYTES = [bytes([value]) for value in range(256)]

# No vocabulary's pattern joins a letter to the space or the punctuation that follows it.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?=[ \n,.，。、])", re.DOTALL)


def find_safe_cut(text: str) -> int:
    """Return the last index at which cutting `text` changes no token, or else its length."""
    match = _LAST_WORD_END.match(text)
    return match.end() if match else len(text)


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """A byte-level BPE tokenizer.

    It loses only white space that an added token strips, and bytes that a `pipeline` lacks.
    """

    pattern: str
    """The regular expression that splits text into words. No token spans two of them."""
    ranks: Mapping[bytes, int]
    """The id of each token. Tokens with lower ids are merged first."""
    end_of_text: int
    size: int
    """The number of ids, some of which may have no text: padding, or unused special tokens."""
    added: Sequence[AddedToken] = ()
    """The tokens, apart from <|endoftext|>, that are found in the text before it is split."""
    pipeline: str | None = None
    """A Hugging Face tokenizer.json that tiktoken cannot follow, and that replaces `pattern`."""

    @classmethod
    def from_tokens(cls, pattern: str, tokens: Iterable[bytes]) -> "Tokenizer":
        """Make a tokenizer that numbers the distinct `tokens` in order, and then end-of-text."""
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
        return cls(pattern, ranks, len(ranks), len(ranks) + 1)

    @functools.cached_property
    def _encoding(self) -> tiktoken.Encoding:
        """The tiktoken object that encodes text with this vocabulary."""
        return tiktoken.Encoding(
            "gptlab",
            pat_str=self.pattern,
            mergeable_ranks=dict(self.ranks),
            special_tokens={END_OF_TEXT: self.end_of_text},
        )

    @functools.cached_property
    def _encode_ordinary(self) -> Callable[[str], list[int]]:
        """The function that encodes text with no regard to added tokens or end-of-text."""
        if self.pipeline is None:
            return self._encoding.encode_ordinary
        import tokenizers

        encode = tokenizers.Tokenizer.from_str(self.pipeline).encode_batch_fast  # frees the GIL
        return lambda text: list(encode([text.encode(errors="replace").decode()])[0].ids)

    @functools.cached_property
    def _finder(self) -> AddedTokenFinder:
        """The object that finds the added tokens in text."""
        return AddedTokenFinder(self.added)

    @functools.cached_property
    def bpe_tokens(self) -> list[bytes]:
        """The bytes of each token in `ranks`, by id. They are empty for every other id."""
        by_id = [b""] * self.size
        for token, rank in self.ranks.items():
            by_id[rank] = token
        return by_id

    @functools.cached_property
    def tokens(self) -> list[bytes]:
        """The bytes of each token, by id. They are empty for end-of-text and for unused ids."""
        by_id = list(self.bpe_tokens)
        for token in self.added:
            by_id[token.id] = token.content.encode()
        by_id[self.end_of_text] = b""
        return by_id

    @property
    def end_of_text_name(self) -> str:
        """How the model's own files spell end-of-text. <|endoftext|> stands for it in any case."""
        return next((t.content for t in self.added if t.id == self.end_of_text), END_OF_TEXT)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the pattern, which identifies the tokenizer."""
        tokens = [token.hex() for token in self.bpe_tokens]
        return fingerprint(
            self.pattern, self.end_of_text, tokens, *self.added, *filter(None, [self.pipeline])
        )

    @functools.cached_property
    def textless_ids(self) -> list[int]:
        """The ids that are neither text nor end-of-text, such as padding, and are never sampled."""
        return [i for i, token in enumerate(self.tokens) if not token and i != self.end_of_text]

    def find_safe_cut(self, text: str) -> int:
        """Return a late index at which cutting a chunk of a longer text changes no token."""
        if not self.added:
            return find_safe_cut(text)
        # The chunk's end may hold the first part of an added token.
        cut = find_safe_cut(text[: -1 - max(len(token.content) for token in self.added)] or text)
        for match in self._finder.find(text):
            if match.start < cut <= match.end:
                return match.start or match.end
        return cut

    def encode_chunk(self, text: str) -> NDArray[np.uint32]:
        """Return the token ids of a text of at most MAX_CHUNK_LENGTH characters, as an array."""
        if self.added or self.pipeline:
            return np.array(self.encode(text), np.uint32)
        return self._encoding.encode_to_numpy(text, allowed_special="all", disallowed_special=())

    def encode(self, text: str) -> list[int]:
        """Return the token ids of any text. A literal <|endoftext|> becomes the end-of-text id."""
        ids: list[int] = []
        for document in text.split(END_OF_TEXT):
            start = 0
            for match in self._finder.find(document):
                ids += [*self._encode_with_bpe(document[start : match.start]), match.id]
                start = match.end
            ids += [*self._encode_with_bpe(document[start:]), self.end_of_text]
        return ids[:-1]

    def _encode_with_bpe(self, text: str) -> list[int]:
        """Return the token ids of a text of any length that has no added token or end-of-text."""
        ids: list[int] = []
        start = 0
        while start < len(text):
            chunk = text[start : start + MAX_CHUNK_LENGTH]
            if start + MAX_CHUNK_LENGTH < len(text):
                chunk = chunk[: find_safe_cut(chunk)]
            ids += self._encode_ordinary(chunk)
            start += len(chunk)
        return ids

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """Return the bytes that token ids stand for, with <|endoftext|> written out."""
        marker = END_OF_TEXT.encode()
        tokens = self.tokens
        return b"".join(marker if id == self.end_of_text else tokens[id] for id in ids)

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of token ids, with U+FFFD in place of any bytes that are not UTF-8."""
        return self.to_bytes(ids).decode(errors="replace")

    def stream(self, ids: Iterable[int], start: bytes = b"") -> Iterator[str]:
        """Decode token ids as they arrive, yielding text whenever they complete a character.

        The bytes `start` come before theirs. A character that is unfinished at the end is dropped.
        """
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        pieces = itertools.chain([start], (self.to_bytes([id]) for id in ids))
        return filter(None, map(decoder.decode, pieces))

    def save(self, path: Path) -> None:
        """Write the tokenizer to a JSON file."""
        tokens = [base64.b64encode(token).decode() for token in self.bpe_tokens]
        record = {"pattern": self.pattern, "end_of_text": self.end_of_text, "tokens": tokens}
        optional = {"added_tokens": self.added, "pipeline": self.pipeline}
        write_record(path, record | {key: value for key, value in optional.items() if value})

    @classmethod
    def load(cls, path: Path) -> "Tokenizer":
        """Read a tokenizer from the JSON file that `save` wrote. Raise if it is damaged."""
        record = read_record(path)
        with read_errors(path):
            tokens = [base64.b64decode(token) for token in record["tokens"]]
            ranks = {token: rank for rank, token in enumerate(tokens) if token}
            end_of_text, pipeline = record["end_of_text"], record.get("pipeline")
            if not (pipeline or ranks.keys() >= set(BYTES)) or tokens[end_of_text]:
                raise ValueError("the bytes or end-of-text are missing")
            added = [AddedToken(**token) for token in record.get("added_tokens", [])]
            tokenizer = cls(record["pattern"], ranks, end_of_text, len(tokens), added, pipeline)
            tokenizer.compile()
        return tokenizer

    def compile(self) -> None:
        """Build the encoder now, and raise ValueError if the pattern or the pipeline is damaged."""
        try:
            self._encode_ordinary("")
        except Exception as error:  # tokenizers has no class for its errors
            raise ValueError(error) from error
