"""Making tokenizers: by training on the text, by downloading, or by shrinking a larger one."""

import dataclasses
import hashlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gptlab.config.schema import DataConfig
from gptlab.data.tokenizer import BYTES, END_OF_TEXT, Tokenizer
from gptlab.ingest import hub
from gptlab.support.errors import GptlabError, unknown_name_error

DEFAULT_BPE_SIZE = 4096
BPE_SAMPLE_BYTES = 16 * 10**6
"""BPE is trained on at most this much text, which bounds its memory."""
MIN_VOCAB_SIZE = len(BYTES) + 1

# Marks (\p{M}) count as letters, or words in Hindi, Thai and Arabic would fall apart.
_WORD_PATTERN = "|".join(
    [
        r"[^\r\n\p{L}\p{M}\p{N}]?[\p{L}\p{M}]{1,64}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{M}\p{N}]{1,64}[\r\n]*",
        r"\s*[\r\n]",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

_OPENAI = "https://openaipublic.blob.core.windows.net/"
# For each file: its path on OpenAI's server, its hash, and its name in the hub's GPT-2 repository.
_PUBLISHED: dict[str, list[tuple[str, str, str | None]]] = {
    "gpt2": [
        (
            "gpt-2/encodings/main/vocab.bpe",
            "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
            "merges.txt",
        ),
        (
            "gpt-2/encodings/main/encoder.json",
            "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
            "vocab.json",
        ),
    ],
    "cl100k_base": [
        (
            "encodings/cl100k_base.tiktoken",
            "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7",
            None,
        )
    ],
    "o200k_base": [
        (
            "encodings/o200k_base.tiktoken",
            "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d",
            None,
        )
    ],
}
LEARNT = ("bpe", "char")
"""The tokenizers that are trained on the corpus."""
NAMES = (*LEARNT, "byte", *_PUBLISHED)


def tokenizer_name(config: DataConfig) -> str:
    """Return --tokenizer, or "bpe" by default. Raise if it or --vocab-size is invalid."""
    name = config.tokenizer or "bpe"
    if name not in NAMES:
        raise unknown_name_error("--tokenizer", name, NAMES)
    if config.vocab_size and config.vocab_size < MIN_VOCAB_SIZE:
        raise GptlabError(
            "--vocab-size counts the 256 bytes and end-of-text, so it must be at least "
            f"{MIN_VOCAB_SIZE}."
        )
    return name


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """Train a byte-level BPE tokenizer of `size` tokens, or fewer if the texts are short."""
    import rustbpe

    trainer = rustbpe.Tokenizer()
    size_without_end_of_text = size - 1
    trainer.train_from_iterator(
        iter(texts), size_without_end_of_text, buffer_size=256, pattern=_WORD_PATTERN
    )
    ranks = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    return Tokenizer.from_tokens(_WORD_PATTERN, (bytes(token) for token, _ in ranks))


def train_characters(texts: Iterable[str], size: int | None) -> Tokenizer:
    """Make a character-level tokenizer: the 256 bytes, and the non-ASCII characters in `texts`.

    If `size` is given, only the commonest characters that fit are kept.
    """
    counts: Counter[str] = Counter()
    for text in texts:
        if not text.isascii():
            counts.update(text)
    characters = sorted((c for c in counts if not c.isascii()), key=lambda c: (-counts[c], c))
    if size is not None:
        characters = characters[: size - MIN_VOCAB_SIZE]
    return Tokenizer.from_tokens(r"[\s\S]", [*BYTES, *(c.encode() for c in sorted(characters))])


def fixed(name: str, size: int | None = None) -> Tokenizer:
    """Return a tokenizer that needs no training, such as byte or gpt2, padded to `size` ids."""
    if name == "byte":
        tokenizer = Tokenizer.from_tokens(r"[\s\S]{1,64}", BYTES)
    else:
        tokenizer = _load_published(name)
    if size is not None and size < tokenizer.size:
        raise GptlabError(
            f"--tokenizer {name} has {tokenizer.size} tokens, more than --vocab-size {size}. "
            "Drop --vocab-size; --compact-vocab shrinks a vocabulary to what the text uses."
        )
    return dataclasses.replace(tokenizer, size=size or tokenizer.size)


def _load_published(name: str) -> Tokenizer:
    """Return one of OpenAI's tokenizers, such as gpt2, downloading its files unless cached."""
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    # tiktoken downloads with no timeout and from one host, so its cache is filled beforehand.
    cache = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    folder = Path(cache) if cache else Path(tempfile.gettempdir(), "data-gym-cache")
    for path, sha256, name_on_hub in _PUBLISHED[name]:
        url = _OPENAI + path
        mirrors = [hub.hub_url("openai-community/gpt2", name_on_hub)] if name_on_hub else []
        cache_path = folder / hashlib.sha1(url.encode()).hexdigest()
        try:
            hub.download_verified([*mirrors, url], sha256, cache_path)
        except hub.DownloadError as error:
            raise GptlabError(
                f"{error}\nSo the {name} vocabulary cannot be downloaded. Use --tokenizer bpe, "
                "which needs no download, or point TIKTOKEN_CACHE_DIR at a copy of tiktoken's "
                "cache."
            ) from None
    encoding = ENCODING_CONSTRUCTORS[name]()
    special = encoding["special_tokens"]
    size = max(special.values()) + 1
    return Tokenizer(encoding["pat_str"], encoding["mergeable_ranks"], special[END_OF_TEXT], size)


def compact(tokenizer: Tokenizer, used_ids: Iterable[int]) -> Tokenizer:
    """Return a tokenizer with only the bytes, the `used_ids`, and the merges that build them.

    It splits the text that those ids came from into the same tokens, under new ids.
    """
    tokens = set(BYTES)
    for id in used_ids:
        if token := tokenizer.tokens[id]:
            tokens.add(token)
            tokens.update(_trace_merges(token, tokenizer.ranks))
    in_rank_order = sorted(tokens, key=lambda token: tokenizer.ranks[token])
    return Tokenizer.from_tokens(tokenizer.pattern, in_rank_order)


def _trace_merges(token: bytes, ranks: Mapping[bytes, int]) -> Iterator[bytes]:
    """Run BPE on a token's bytes, and yield the result of each merge on the way."""
    parts = [bytes([value]) for value in token]
    while True:
        candidates = [
            (ranks[left + right], index)
            for index, (left, right) in enumerate(itertools.pairwise(parts))
            if left + right in ranks
        ]
        if not candidates:
            return
        _, index = min(candidates)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
        yield parts[index]
