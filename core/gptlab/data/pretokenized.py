"""Token files from nanoGPT (bare 16-bit ids) and the FineWeb speedrun (ids after a header)."""

import re
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptlab.config.schema import DataConfig
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus, Split, Tokens, map_file
from gptlab.data.sources import Listing, Source
from gptlab.data.text import SPLITS
from gptlab.data.tokenizer import Tokenizer
from gptlab.support.errors import GptlabError
from gptlab.support.files import fingerprint

_HEADER_BYTES = 1024
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}


def load_pretokenized(listing: Listing, config: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
    if config.compact_vocab or config.max_documents or config.field:
        raise GptlabError(
            "--compact-vocab, --max-documents and --field work on text, not on .bin tokens."
        )
    if tokenizer is None and config.tokenizer and config.tokenizer not in vocabularies.LEARNT:
        tokenizer = vocabularies.fixed(vocabularies.tokenizer_name(config), config.vocab_size)
    vocab_size = tokenizer.size if tokenizer else config.vocab_size
    if vocab_size is None:
        raise GptlabError(
            ".bin files hold ids but not their vocabulary. Pass the one that made them, such as "
            "--tokenizer gpt2, or its --vocab-size. meta.pkl is never read, since it can run code."
        )
    sources = [source for source in listing.sources if source.format == "tokens"]
    hashes = {source: source.identity()[:16] for source in sources}
    splits = {}
    for name in SPLITS:
        own = [source for source in sources if _split_of(source) == name]
        tokens = Tokens([_map(source, vocab_size) for source in own])
        text_bytes = None
        if tokenizer and name != "train":
            lengths = np.array([len(token) for token in tokenizer.tokens])
            text_bytes = sum(int(lengths[chunk].sum()) for chunk in tokens.chunks())
        splits[name] = Split(tokens, fingerprint([hashes[source] for source in own]), text_bytes)
    return Corpus(
        splits,
        tokenizer,
        vocab_size,
        fingerprint([split.fingerprint for split in splits.values()]),
        {source.name: hash for source, hash in hashes.items()},
        listing.skipped + [source.name for source in listing.sources if source not in hashes],
    )


def _split_of(source: Source) -> str:
    name = PurePosixPath(source.name).name.lower()
    match = re.search(r"(?<![a-z])(train|val|test)(id|idation|ing)?(?![a-z])", name)
    if not match:
        raise GptlabError(
            f"{source.name} does not say which split it is. Put train, val or test in its name."
        )
    return match[1]


def _map(source: Source, vocab_size: int) -> NDArray[Any]:
    if source.gzipped:
        raise GptlabError(f"Token files are memory-mapped, so unpack {source.name} first.")
    path = source.path()
    stored = path.stat().st_size
    header = np.fromfile(path, "<i4", 3).tolist() if stored >= _HEADER_BYTES else [0]
    dtype = np.dtype(_DTYPE_BY_MAGIC.get(header[0], "<u2"))
    offset, count = (_HEADER_BYTES, header[2]) if header[0] in _DTYPE_BY_MAGIC else (0, stored // 2)
    if stored != offset + count * dtype.itemsize:
        raise GptlabError(f"{source.name} is cut short, or does not hold token ids. Make it again.")
    ids = map_file(path, dtype, offset)
    if (largest := int(ids.max(initial=0))) >= vocab_size:
        raise GptlabError(
            f"{source.name} holds id {largest}, but the vocabulary has {vocab_size} tokens. "
            "Pass the --tokenizer or --vocab-size that made the file."
        )
    return ids
