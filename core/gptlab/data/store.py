"""Preparing a corpus once, and finding it again by its content."""

import dataclasses
import functools
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from numpy.typing import NDArray

from gptlab.config.schema import DataConfig
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus, Split, Tokens, map_file
from gptlab.data.decoding import find_encoding
from gptlab.data.pretokenized import load_pretokenized
from gptlab.data.sources import Listing, find_sources
from gptlab.data.text import SPLITS, Span, Text
from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer
from gptlab.support.console import progress
from gptlab.support.errors import GptlabError
from gptlab.support.files import (
    cache_dir,
    fingerprint,
    read_record,
    remove_partials,
    replacing,
    write_record,
    writing,
)

_RECIPE = 1
"""Raise it whenever the same files and options would give other tokens."""


def load_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus that `config` names, under `tokenizer` if the model already has one."""
    find_encoding(config.encoding)
    listing = find_sources(config)
    formats = {source.format for source in listing.sources}
    if "tokens" in formats and (len(formats) == 1 or _has_token_splits(listing)):
        return load_pretokenized(listing, config, tokenizer)
    stray = [source.name for source in listing.sources if source.format == "tokens"]
    sources = [source for source in listing.sources if source.format != "tokens"]
    if config.field and formats <= {"text", "tokens"}:
        raise GptlabError(
            f"--field {config.field} picks from XML, JSON Lines or Parquet, but --data has only "
            "plain text. Drop --field, or give the files their usual extension."
        )
    with ExitStack() as stack:
        return _Store(Listing(sources, listing.skipped + stray), config, stack).load(tokenizer)


def _has_token_splits(listing: Listing) -> bool:
    """nanoGPT leaves input.txt and prepare.py beside its train.bin."""
    return any(s.format == "tokens" and "train" in s.name.lower() for s in listing.sources)


class _Store:
    """Every file appears whole or not at all, and corpus.json comes last."""

    def __init__(self, listing: Listing, config: DataConfig, stack: ExitStack) -> None:
        self._listing, self._config, self._stack = listing, config, stack
        self._hashes = [source.identity() for source in listing.sources]
        formats = [(source.format, source.gzipped) for source in listing.sources]
        reading = config.field, config.encoding, config.max_documents, config.shares()
        self._folder = (
            cache_dir() / "corpora" / fingerprint(_RECIPE, self._hashes, formats, reading)
        )
        stack.enter_context(writing(self._folder))
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are the text itself
        stack.enter_context(filelock.FileLock(self._folder / ".lock"))
        remove_partials(self._folder)

    def load(self, tokenizer: Tokenizer | None) -> Corpus:
        tokenizer = tokenizer or self._tokenizer()
        folder = self._folder / tokenizer.fingerprint
        try:
            return self._open(folder, tokenizer)
        except (GptlabError, OSError, ValueError, KeyError):  # absent, or damaged since
            self._write_tokens(folder, tokenizer)
            return self._open(folder, tokenizer)

    @functools.cached_property
    def _text(self) -> Text:
        spool = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        text = Text(spool, self._listing.sources, self._config)
        for source, before in zip(self._listing.sources, self._hashes, strict=True):
            if source.identity() != before:
                raise GptlabError(f"{source.name} changed while it was being read. Run again.")
        return text

    @functools.cached_property
    def _spans(self) -> dict[str, Span]:
        return self._text.split(self._config.shares())

    def _tokenizer(self) -> Tokenizer:
        config = self._config
        name = vocabularies.tokenizer_name(config)
        if name not in vocabularies.LEARNT and not config.compact_vocab:
            return vocabularies.fixed(name, config.vocab_size)
        size = config.vocab_size or (vocabularies.DEFAULT_BPE_SIZE if name == "bpe" else None)
        path = self._folder / f"{name}-{size}-{config.compact_vocab}.json"
        try:
            return Tokenizer.load(path)
        except GptlabError:  # absent, or damaged since
            tokenizer = self._learn(name, size)
        tokenizer.save(path)
        return tokenizer

    def _learn(self, name: str, size: int | None) -> Tokenizer:
        train = self._spans["train"]
        if name == "bpe" and size:
            with progress("Learning a vocabulary", 1):
                tokenizer = vocabularies.train_bpe(
                    self._text.sample(train, vocabularies.BPE_SAMPLE), size
                )
        elif name == "char":
            pieces = (piece.replace(END_OF_TEXT, "") for _, piece in self._text.pieces(train))
            tokenizer = vocabularies.train_characters(pieces, size)
        else:
            tokenizer = vocabularies.fixed(name, size)
        if not self._config.compact_vocab:
            return tokenizer
        used = np.zeros(tokenizer.size, bool)
        with progress("Finding the tokens in use", len(train)) as advance:
            for ids in self._encode(train, tokenizer, advance):
                used[ids] = True
        return vocabularies.compact(tokenizer, np.flatnonzero(used).tolist())

    def _encode(
        self, span: Span, tokenizer: Tokenizer, advance: Callable[[float], None]
    ) -> Iterator[NDArray[np.uint32]]:
        """In order, on all cores, with only a few pieces in memory."""
        workers = torch.get_num_threads()
        queue: deque[Future[NDArray[np.uint32]]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for length, piece in self._text.pieces(span):
                queue.append(pool.submit(tokenizer.encode_piece, piece))
                if len(queue) > 2 * workers:
                    yield queue.popleft().result()
                advance(length)
            yield from (future.result() for future in queue)

    def _write_tokens(self, folder: Path, tokenizer: Tokenizer) -> None:
        text = self._text
        remove_partials(folder)
        splits: dict[str, dict[str, Any]] = {}
        with progress("Tokenizing", len(text.whole)) as advance:
            for name, span in self._spans.items():
                used, count = np.zeros(tokenizer.size, bool), 0
                with replacing(folder / f"{name}.bin") as partial, partial.open("wb") as file:
                    for ids in self._encode(span, tokenizer, advance):
                        file.write(ids.astype(_dtype(tokenizer)).tobytes())
                        used[ids] = True
                        count += len(ids)
                counts = {"tokens": count, "distinct_tokens": int(used.sum())}
                splits[name] = dataclasses.asdict(text.statistics(span)) | counts
        # By position, since the same content may come back under other names.
        empty = set(text.empty)
        record = {
            "fingerprint": text.statistics(text.whole).fingerprint,
            "splits": splits,
            "empty": [i for i, source in enumerate(self._listing.sources) if source.name in empty],
        }
        write_record(folder / "corpus.json", record)

    def _open(self, folder: Path, tokenizer: Tokenizer) -> Corpus:
        record = read_record(folder / "corpus.json")
        splits = {}
        for name in SPLITS:
            tokens = Tokens([map_file(folder / f"{name}.bin", _dtype(tokenizer))])
            if len(tokens) != record["splits"][name].pop("tokens"):
                raise ValueError(f"{name}.bin has the wrong length")
            splits[name] = Split(tokens, **record["splits"][name])
        names = [source.name for source in self._listing.sources]
        files = {name: hash[:16] for name, hash in zip(names, self._hashes, strict=True)}
        skipped = [*self._listing.skipped, *(f"{names[i]} (no text)" for i in record["empty"])]
        return Corpus(splits, tokenizer, tokenizer.size, record["fingerprint"], files, skipped)


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"
