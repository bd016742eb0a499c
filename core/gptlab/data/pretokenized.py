"""Token files: bare ids as nanoGPT writes them, the FineWeb speedrun's, and NumPy's arrays."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptlab.config.options import flag
from gptlab.config.schema import DataConfig
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus, Split, Tokens, map_file
from gptlab.data.text import SPLITS
from gptlab.data.tokenizer import Tokenizer
from gptlab.ingest.select_files import FileSelection, split_from_path
from gptlab.ingest.sources import Source
from gptlab.support.console import shell_quote
from gptlab.support.errors import GptlabError
from gptlab.support.files import fingerprint

_HEADER_BYTES = 1024
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
_OWN_SPLIT = "Token files bring their own split, so --split does not apply."
_FAR_BELOW = 0.6
"""Each published vocabulary is about twice the size of the one before."""


def load_pretokenized(
    listing: FileSelection, config: DataConfig, tokenizer: Tokenizer | None
) -> Corpus:
    instead = "".join(
        f"\nOr train on the text beside them: --data {shell_quote(file.path())} --tokenizer char"
        for file in sorted(listing.unused_texts, key=lambda file: file.size or 0)[-1:]
    )
    for key in ("compact_vocab", "max_documents", "field", "dedupe", "fold"):
        if getattr(config, key):
            raise GptlabError(f"{flag(key)} works on text, not on token files. Drop it.{instead}")
    if tokenizer is None and config.tokenizer and config.tokenizer not in vocabularies.LEARNT:
        tokenizer = vocabularies.fixed(vocabularies.tokenizer_name(config), config.vocab_size)
    vocab_size = tokenizer.size if tokenizer else config.vocab_size
    if vocab_size is None:
        raise GptlabError(
            "Token files hold ids but not their vocabulary. Pass the --tokenizer that made them, "
            "or else its --vocab-size, with which the model cannot be sampled. meta.pkl is never "
            f"read, since it can run code.{instead}"
        )
    ids = {source: _map(source, vocab_size, listing.token_dtype) for source in listing.sources}
    largest = max(
        _largest(*pair, vocab_size, tokenizer, listing.token_dtype) for pair in ids.items()
    )
    hashes = {source: source.content_hash()[:16] for source in listing.sources}
    splits = {}
    for name in SPLITS:
        own = [source for source in listing.sources if _split_of(source) == name]
        tokens = Tokens([ids[source] for source in own])
        text_bytes = None
        if tokenizer and name != "train":
            lengths = np.array([len(token) for token in tokenizer.tokens])
            text_bytes = sum(int(lengths[chunk].sum()) for chunk in tokens.chunks())
        splits[name] = Split(tokens, fingerprint([hashes[source] for source in own]), text_bytes)
    doubt = (
        f"The largest id in the token files is {largest:,}, far below the vocabulary of "
        f"{vocab_size:,}. If another tokenizer made them, samples and bits per byte will be "
        f"wrong.{instead}"
    )
    is_sparse = vocab_size > vocabularies.SMALLEST and largest < _FAR_BELOW * vocab_size
    return Corpus(
        splits,
        tokenizer,
        vocab_size,
        fingerprint([split.fingerprint for split in splits.values()]),
        {source.name: hash for source, hash in hashes.items()},
        listing.skipped,
        notes=[_OWN_SPLIT] if config.split else [],
        warnings=[doubt] if is_sparse else [],
    )


def _split_of(source: Source) -> str:
    if split := split_from_path(source.name):
        return split
    raise GptlabError(
        f"{source.name} does not say which split it is. Put train, val or test in its name."
    )


def _map(source: Source, vocab_size: int, given_dtype: str | None) -> NDArray[Any]:
    if source.compression or source.member:
        raise GptlabError(f"Token files are memory-mapped, so unpack {source.name} first.")
    path = source.path()
    stored = path.stat().st_size
    if np.fromfile(path, np.uint8, 6).tobytes() == b"\x93NUMPY" or source.suffix == ".npy":
        return _array(source)
    header = np.fromfile(path, "<i4", 3).tolist() if stored >= _HEADER_BYTES else [0]
    if header[0] in _DTYPE_BY_MAGIC:
        dtype, offset, count = np.dtype(_DTYPE_BY_MAGIC[header[0]]), _HEADER_BYTES, header[2]
    else:
        dtype = np.dtype(given_dtype or _bare_dtype(path, vocab_size))
        offset, count = 0, stored // dtype.itemsize
    if stored != offset + count * dtype.itemsize:
        raise GptlabError(f"{source.name} is cut short, or does not hold token ids. Make it again.")
    return map_file(path, dtype, offset)


def _bare_dtype(path: Path, vocab_size: int) -> str:
    """Nothing says how wide its ids are, but the upper half of a wide one is next to zero."""
    halves, near_zero = np.fromfile(path, "<u2", 2**20), max(3, vocab_size >> 16)
    if len(halves) < 2 or halves[1::2].max() > near_zero or halves.max() <= near_zero:
        return "<u2"
    return "<u4" if len(halves) < 4 or halves[2::4].any() or halves[3::4].any() else "<i8"


def _array(source: Source) -> NDArray[Any]:
    try:
        ids = np.asarray(np.load(source.path(), mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise GptlabError(
            f"{source.name} is not a whole array of numbers. Make it again with numpy.save."
        ) from error
    if ids.dtype.kind not in "iu":
        raise GptlabError(f"{source.name} holds {ids.dtype}, and token ids are whole numbers.")
    return ids.reshape(-1)  # rows of a fixed length follow one another


def _largest(
    source: Source,
    ids: NDArray[Any],
    vocab_size: int,
    tokenizer: Tokenizer | None,
    given_dtype: str | None,
) -> int:
    largest, least = int(ids.max(initial=0)), int(ids.min(initial=0))
    is_narrow = tokenizer and tokenizer.end_of_text >= 2**16 and ids.itemsize == 2 and len(ids)
    if least < 0 or largest >= vocab_size:
        fault = f"id {least or largest}, but the vocabulary has {vocab_size} tokens"
    elif is_narrow and not given_dtype:
        fault = f"16-bit ids, which cannot number the {vocab_size:,} tokens of this vocabulary"
    else:
        return largest
    raise GptlabError(
        f"{source.name} holds {fault}. Pass the --tokenizer or --vocab-size that made the file."
    )
