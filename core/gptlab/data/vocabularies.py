"""Where vocabularies come from: trained on the text, downloaded, or cut down from a larger one."""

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
from gptlab.ingest import downloads, hub
from gptlab.support.errors import GptlabError, unknown_name_error

DEFAULT_BPE_SIZE = 4096
BPE_SAMPLE = 16 * 10**6
"""Bytes of text that BPE learns from, which bounds its memory."""
SMALLEST = len(BYTES) + 1

# Marks (\p{M}) count as letters, or words in Hindi, Thai and Arabic would fall apart.
_WORDS = "|".join(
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
# For each file: its path there, its hash, and its name in GPT-2's repository on the hub.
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
NAMES = (*LEARNT, "byte", *_PUBLISHED)


def tokenizer_name(config: DataConfig) -> str:
    name = config.tokenizer or "bpe"
    if name not in NAMES:
        raise unknown_name_error("--tokenizer", name, NAMES)
    if (config.vocab_size or SMALLEST) < SMALLEST:
        raise GptlabError(
            f"--vocab-size counts the 256 bytes and end-of-text, so it must be at least {SMALLEST}."
        )
    return name


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """Short text may give fewer tokens than asked."""
    import rustbpe

    updater = rustbpe.Tokenizer()
    merged = size - 1  # end-of-text is not merged
    updater.train_from_iterator(iter(texts), merged, buffer_size=256, pattern=_WORDS)
    ranked = sorted(updater.get_mergeable_ranks(), key=lambda pair: pair[1])
    return Tokenizer.of(_WORDS, (bytes(token) for token, _ in ranked))


def train_characters(texts: Iterable[str], size: int | None) -> Tokenizer:
    """The bytes, which cover ASCII, and the commonest other characters that fit."""
    counts: Counter[str] = Counter()
    for text in texts:
        if not text.isascii():
            counts.update(text)
    wide = sorted((c for c in counts if not c.isascii()), key=lambda c: (-counts[c], c))
    kept = wide if size is None else wide[: size - SMALLEST]
    return Tokenizer.of(r"[\s\S]", [*BYTES, *(character.encode() for character in sorted(kept))])


def fixed(name: str, size: int | None = None) -> Tokenizer:
    """A vocabulary that needs no text. A larger `size` pads it."""
    tokenizer = Tokenizer.of(r"[\s\S]{1,64}", BYTES) if name == "byte" else _published(name)
    if size is not None and size < tokenizer.size:
        raise GptlabError(
            f"--tokenizer {name} has {tokenizer.size} tokens, more than --vocab-size {size}. "
            "Drop --vocab-size; --compact-vocab shrinks a vocabulary to what the text uses."
        )
    return dataclasses.replace(tokenizer, size=size or tokenizer.size)


def _published(name: str) -> Tokenizer:
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    # tiktoken downloads with no timeout and from one host, so we fill its cache for it.
    cache = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    folder = Path(cache) if cache else Path(tempfile.gettempdir(), "data-gym-cache")
    remedy = (
        f"So the {name} vocabulary cannot be downloaded. Use --tokenizer bpe, which needs no "
        "download, or point TIKTOKEN_CACHE_DIR at a copy of tiktoken's cache."
    )
    for path, sha256, on_hub in _PUBLISHED[name]:
        url = _OPENAI + path
        mirror = [hub.hub_url("openai-community/gpt2", on_hub)] if on_hub else []
        cached = folder / hashlib.sha1(url.encode()).hexdigest()
        downloads.download([*mirror, url], sha256, cached, remedy)
    parts = ENCODING_CONSTRUCTORS[name]()
    special = parts["special_tokens"]
    size = max(special.values()) + 1
    return Tokenizer(parts["pat_str"], parts["mergeable_ranks"], special[END_OF_TEXT], size)


def compact(tokenizer: Tokenizer, used: Iterable[int]) -> Tokenizer:
    """Keep the `used` ids and the merges that lead to them, so that the text splits as before."""
    kept = set(BYTES)
    for token in filter(None, (tokenizer.tokens[id] for id in used)):
        kept.update([token, *_merges_towards(token, tokenizer.ranks)])
    return Tokenizer.of(tokenizer.pattern, sorted(kept, key=tokenizer.ranks.__getitem__))


def _merges_towards(token: bytes, ranks: Mapping[bytes, int]) -> Iterator[bytes]:
    parts = [bytes([value]) for value in token]
    while pairs := [
        (ranks[left + right], index)
        for index, (left, right) in enumerate(itertools.pairwise(parts))
        if left + right in ranks
    ]:
        _, index = min(pairs)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
        yield parts[index]
