"""Loading files of token ids: nanoGPT's and the FineWeb speedrun's .bin, and NumPy's .npy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptlab.config.options import flag
from gptlab.config.schema import DataConfig
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus, Split, Tokens, map_file
from gptlab.data.scans import cached_scan
from gptlab.data.text import SPLITS
from gptlab.data.tokenizer import Tokenizer
from gptlab.ingest.select_files import FileSelection, split_from_path
from gptlab.ingest.sources import Source, sum_by_path
from gptlab.support.console import shell_quote
from gptlab.support.errors import GptlabError
from gptlab.support.files import fingerprint

_HEADER_BYTES = 1024
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
"""The FineWeb speedrun's files have a header that starts with one of these numbers."""
_TEXT_ONLY_SETTINGS = ("compact_vocab", "max_documents", "field", "dedupe", "fold")
_MIN_FRACTION_OF_VOCABULARY = 0.6
"""A largest id below this fraction of the vocabulary suggests another tokenizer, since each
published vocabulary is about twice the size of the one before."""


def load_pretokenized(
    selection: FileSelection, config: DataConfig, tokenizer: Tokenizer | None
) -> Corpus:
    """Memory-map files of token ids as a corpus, after checking that they fit the vocabulary.

    `tokenizer` is that of an existing model, and overrides --tokenizer.
    """
    hint = _suggest_text_file(selection)
    for key in _TEXT_ONLY_SETTINGS:
        if getattr(config, key):
            raise GptlabError(f"{flag(key)} works on text, not on token files. Drop it.{hint}")
    if tokenizer is None and config.tokenizer and config.tokenizer not in vocabularies.LEARNT:
        tokenizer = vocabularies.fixed(vocabularies.tokenizer_name(config), config.vocab_size)
    vocab_size = tokenizer.size if tokenizer else config.vocab_size
    if vocab_size is None:
        raise GptlabError(
            "Token files hold ids but not their vocabulary. Pass the --tokenizer that made them, "
            "or else its --vocab-size, with which the model cannot be sampled. meta.pkl is never "
            f"read, since it can run code.{hint}"
        )
    sources = selection.sources
    ids = {source: _map_ids(source, vocab_size, selection.token_dtype) for source in sources}
    largest = 0
    for source in sources:
        largest = max(largest, _check_id_range(source, ids[source], vocab_size))
        if tokenizer and not selection.token_dtype:
            _check_id_width(source, ids[source], tokenizer)
    hashes = {source: _content_hash(source)[:16] for source in sources}
    splits, tokens_by_path = {}, {}
    for name in SPLITS:
        files = [source for source in sources if _split_of(source) == name]
        tokens = Tokens([ids[file] for file in files])
        tokens_by_path[name] = sum_by_path(config, ((file, len(ids[file])) for file in files))
        text_bytes = None
        if tokenizer and name != "train":
            text_bytes = sum(_count_text_bytes(file, ids[file], tokenizer) for file in files)
        splits[name] = Split(tokens, fingerprint([hashes[file] for file in files]), text_bytes)
    notes = ["Token files are split by their names, so --split is ignored."] if config.split else []
    return Corpus(
        splits=splits,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        fingerprint=fingerprint([split.fingerprint for split in splits.values()]),
        files={source.name: hash for source, hash in hashes.items()},
        skipped=selection.skipped,
        notes=notes,
        tokens_by_path=tokens_by_path,
        warnings=[
            *selection.warnings,
            *(text + hint for text in _vocabulary_warnings(largest, vocab_size)),
        ],
    )


def _content_hash(source: Source) -> str:
    """Return a file's hash, without reading the file again if it is unchanged."""
    if source.found == "by gptlab":  # on the hub, where the commit stands for the content
        return source.content_hash()
    return cached_scan(source.path(), "hash", source.content_hash)


def _suggest_text_file(selection: FileSelection) -> str:
    """Return a line that suggests training on the largest text beside the token files, or ""."""
    if not selection.unused_texts:
        return ""
    largest = sorted(selection.unused_texts, key=lambda file: file.size or 0)[-1]
    path = shell_quote(largest.path())
    return f"\nOr train on the text beside them: --data {path} --tokenizer char"


def _vocabulary_warnings(largest_id: int, vocab_size: int) -> Sequence[str]:
    """Return a warning if the ids are so small that another tokenizer probably made them."""
    is_only_bytes = vocab_size <= vocabularies.MIN_VOCAB_SIZE
    if is_only_bytes or largest_id >= _MIN_FRACTION_OF_VOCABULARY * vocab_size:
        return []
    return [
        f"The largest id in the token files is {largest_id:,}, far below the vocabulary of "
        f"{vocab_size:,}. If another tokenizer made them, samples and bits per byte will be wrong."
    ]


def _count_text_bytes(source: Source, ids: NDArray[Any], tokenizer: Tokenizer) -> int:
    """Return the length in bytes of the text that a file's ids decode to, without end-of-text."""

    def count() -> int:
        """Add up the lengths of all the file's tokens."""
        lengths = np.array([len(token) for token in tokenizer.tokens])
        return sum(int(lengths[chunk].sum()) for chunk in Tokens([ids]).chunks())

    return cached_scan(source.path(), ["bytes", ids.dtype.str, tokenizer.fingerprint], count)


def _split_of(source: Source) -> str:
    """Return "train", "val" or "test" according to a file's name. Raise if it names no split."""
    if split := split_from_path(source.name):
        return split
    raise GptlabError(
        f"The name of {source.name} does not give its split. Put train, val or test in it."
    )


def _map_ids(source: Source, vocab_size: int, dtype_without_header: str | None) -> NDArray[Any]:
    """Memory-map the token ids in a .bin or .npy file. Raise if it is compressed or truncated.

    The dtype of a file without a header is detected, unless `dtype_without_header` gives it.
    """
    if source.compression or source.member:
        raise GptlabError(f"Token files are memory-mapped, so unpack {source.name} first.")
    path = source.path()
    file_size = path.stat().st_size
    if np.fromfile(path, np.uint8, 6).tobytes() == b"\x93NUMPY" or source.suffix == ".npy":
        return _map_npy(source)
    header = np.fromfile(path, "<i4", 3).tolist() if file_size >= _HEADER_BYTES else [0]
    if header[0] in _DTYPE_BY_MAGIC:
        magic, _version, count = header
        dtype = np.dtype(_DTYPE_BY_MAGIC[magic])
        offset = _HEADER_BYTES
    else:
        dtype = np.dtype(dtype_without_header or _detect_dtype(path, vocab_size))
        count = file_size // dtype.itemsize
        offset = 0
    if file_size != offset + count * dtype.itemsize:
        raise GptlabError(f"{source.name} is truncated, or does not hold token ids. Make it again.")
    return map_file(path, dtype, offset)


def _detect_dtype(path: Path, vocab_size: int) -> str:
    """Guess whether a file without a header holds token ids of 16, 32 or 64 bits."""
    # Read as 16-bit words, every second word of a wider id is zero or nearly zero.
    words = np.fromfile(path, "<u2", 2**20)
    near_zero = max(3, vocab_size >> 16)
    if len(words) < 2 or words[1::2].max() > near_zero or words.max() <= near_zero:
        return "<u2"
    if len(words) < 4 or words[2::4].any() or words[3::4].any():
        return "<u4"
    return "<i8"


def _map_npy(source: Source) -> NDArray[Any]:
    """Memory-map a .npy file as a flat array. Raise unless it holds integers."""
    try:
        ids = np.asarray(np.load(source.path(), mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise GptlabError(
            f"{source.name} is not a complete array of numbers. Make it again with numpy.save."
        ) from error
    if ids.dtype.kind not in "iu":
        raise GptlabError(f"{source.name} holds {ids.dtype}, but token ids must be integers.")
    return ids.reshape(-1)  # rows of a fixed length follow one another


def _check_id_range(source: Source, ids: NDArray[Any], vocab_size: int) -> int:
    """Raise if a file holds an id outside the vocabulary, and otherwise return its largest id."""
    smallest, largest = cached_scan(
        source.path(),
        ["range", ids.dtype.str],
        lambda: [int(ids.min(initial=0)), int(ids.max(initial=0))],
    )
    if smallest < 0 or largest >= vocab_size:
        raise GptlabError(
            f"{source.name} holds id {smallest if smallest < 0 else largest}, but the vocabulary "
            f"has {vocab_size} tokens. Pass the --tokenizer or --vocab-size that made the file."
        )
    return largest


def _check_id_width(source: Source, ids: NDArray[Any], tokenizer: Tokenizer) -> None:
    """Raise if a file has 16-bit ids, although the tokenizer's ids need more bits."""
    if len(ids) and ids.itemsize == 2 and tokenizer.end_of_text >= 2**16:
        raise GptlabError(
            f"{source.name} holds 16-bit ids, which are too small for a vocabulary of "
            f"{tokenizer.size:,} tokens. Pass the --tokenizer or --vocab-size that made the file."
        )
