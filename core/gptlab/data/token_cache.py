"""Preparing a corpus once, and finding it again by its content."""

import dataclasses
import functools
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from numpy.typing import NDArray

from gptlab.config.registry import Registry
from gptlab.config.schema import DataConfig
from gptlab.data import vocabularies
from gptlab.data.concat import RawCorpus
from gptlab.data.corpus import Corpus, Split, Tokens, map_file
from gptlab.data.findings import Findings
from gptlab.data.pretokenized import load_pretokenized
from gptlab.data.text import SPLITS, Span, Text
from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer
from gptlab.ingest.decoding import find_encoding
from gptlab.ingest.detect_format import TOKENS
from gptlab.ingest.select_files import FileSelection, select_files
from gptlab.support.console import show_progress
from gptlab.support.errors import GptlabError, short_list, unknown_name_error
from gptlab.support.files import (
    atomic_write,
    cache_dir,
    file_hash,
    fingerprint,
    read_dataclass,
    read_record,
    remove_partial_files,
    versioned_dict,
    write_errors,
    write_record,
)

_NOT_CJK = re.compile("[^\u2e80-\ud7ff]+")
_RECIPE = 3
"""Raise it whenever the same files and options would give other tokens, or another record."""


def load_corpus(
    config: DataConfig,
    registry: Registry,
    tokenizer: Tokenizer | None = None,
    selection: FileSelection | None = None,
) -> Corpus:
    """The corpus that `config` names, under `tokenizer` if the model already has one."""
    listing = _listing(config, registry, selection)
    if listing.sources[0].format == TOKENS:
        return load_pretokenized(listing, config, tokenizer)
    with ExitStack() as stack:
        return _Store(listing, config, registry, stack).load(tokenizer)


def measure_text(config: DataConfig, registry: Registry) -> tuple[int, int] | None:
    """The training split's bytes, and those of CJK characters in it. None for token files."""
    listing = _listing(config, registry)
    with ExitStack() as stack:
        is_text = listing.sources[0].format != TOKENS
        return _Store(listing, config, registry, stack).measure() if is_text else None


def _listing(
    config: DataConfig, registry: Registry, selection: FileSelection | None = None
) -> FileSelection:
    find_encoding(config.encoding)
    if config.format and config.format not in registry.formats:
        remedy = "A format of your own needs --plugin FILE.py."
        raise unknown_name_error("--format", config.format, registry.formats, remedy)
    listing = selection or select_files(config, registry)
    if not listing.sources:
        raise GptlabError(f"No text in {short_list(config.data or ())}.")
    names = {source.format for source in listing.sources}
    if config.fields and not any(n == TOKENS or registry.formats[n][0].has_fields for n in names):
        raise GptlabError(
            f"--field {config.fields[0]} picks from records, as in CSV, JSON or XML, but --data "
            "has only plain text. Drop --field, or if the files do hold records, name their "
            "--format."
        )
    return listing


@dataclasses.dataclass(frozen=True)
class _Size:
    bytes: int
    cjk: int


class _Store:
    """Every file appears whole or not at all, and corpus.json comes last."""

    def __init__(
        self, listing: FileSelection, config: DataConfig, registry: Registry, stack: ExitStack
    ) -> None:
        self._listing, self._config, self._stack = listing, config, stack
        self._formats = {name: format for name, (format, _) in registry.formats.items()}
        self._hashes = [source.content_hash() for source in listing.sources]
        self._root = cache_dir() / "corpora"
        stack.enter_context(write_errors(self._root))
        self._root.mkdir(parents=True, exist_ok=True)
        self._readers = {s.format: registry.formats[s.format][1] for s in listing.sources}
        self._folder = self._root / self._key()
        self._folder.mkdir(mode=0o700, exist_ok=True)  # tokens are the text itself
        stack.enter_context(filelock.FileLock(self._folder / ".lock"))
        remove_partial_files(self._folder)

    def _key(self) -> str:
        config, code = self._config, [origin.source for origin in self._readers.values()]
        files = [(s.format, s.compression, s.split) for s in self._listing.sources]
        reading = config.fields, config.encoding, config.max_documents, config.dedupe
        cuts = config.split_fractions(), config.fold_index()
        # A reader with no file cannot be known to be unchanged, so it reads every time.
        text = (
            None if all(code) else (self._text.statistics(self._text.whole), self._read.file_ends)
        )
        return fingerprint(_RECIPE, self._hashes, files, reading, cuts, code, text)

    def load(self, tokenizer: Tokenizer | None) -> Corpus:
        tokenizer = tokenizer or self._tokenizer()
        folder = self._folder / tokenizer.fingerprint
        with suppress(GptlabError):  # absent, or damaged since
            record = read_record(folder / "corpus.json")
            if record.pop("checksum", None) == _checksum(folder, record):
                return self._open(folder, tokenizer)
        self._write_tokens(folder, tokenizer)
        return self._open(folder, tokenizer)

    def measure(self) -> tuple[int, int]:
        path = self._folder / "size.json"
        with suppress(GptlabError):  # absent, or damaged since
            return (known := read_dataclass(_Size, path)).bytes, known.cjk
        pieces = (piece for _, piece in self._text.pieces(self._spans["train"]))
        size = len(self._spans["train"]), sum(3 * len(_NOT_CJK.sub("", p)) for p in pieces)
        write_record(path, _Size(*size))
        return size

    @functools.cached_property
    def _read(self) -> RawCorpus:
        spool = self._stack.enter_context(tempfile.TemporaryFile(dir=self._root))  # noqa: SIM115
        read = RawCorpus(spool, self._listing.sources, self._config, self._formats)
        for source, before in zip(self._listing.sources, self._hashes, strict=True):
            if source.content_hash() != before:
                raise GptlabError(f"{source.name} changed while it was being read. Run again.")
        return read

    @property
    def _text(self) -> Text:
        return self._read.text

    @functools.cached_property
    def _spans(self) -> dict[str, Span]:
        spans = self._text.split(self._config.split_fractions(), self._read.named_splits)
        return self._text.fold(spans, *fold) if (fold := self._config.fold_index()) else spans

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
            with show_progress("Learning a vocabulary", 1):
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
        with show_progress("Finding the tokens in use", len(train)) as advance:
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
        remove_partial_files(folder)
        splits: dict[str, dict[str, Any]] = {}
        with show_progress("Tokenizing", len(text.whole)) as advance:
            for name, span in self._spans.items():
                used = np.zeros(tokenizer.size, bool)
                with atomic_write(folder / f"{name}.bin") as partial, partial.open("wb") as file:
                    for ids in self._encode(span, tokenizer, advance):
                        file.write(ids.astype(_dtype(tokenizer)).tobytes())
                        used[ids] = True
                counts = {"distinct_tokens": int(used.sum())}
                splits[name] = dataclasses.asdict(text.statistics(span)) | counts
        with show_progress("Checking the text", None):
            findings = Findings.of(self._read, self._spans)
        record = {"whole": text.statistics(text.whole), "splits": splits, "findings": findings}
        checksum = _checksum(folder, versioned_dict(record))
        write_record(folder / "corpus.json", record | {"checksum": checksum})

    def _open(self, folder: Path, tokenizer: Tokenizer) -> Corpus:
        record = read_record(folder / "corpus.json")
        splits = {}
        for name in SPLITS:
            tokens = Tokens([map_file(folder / f"{name}.bin", _dtype(tokenizer))])
            splits[name] = Split(tokens, **record["splits"][name])
        listing, config, findings = self._listing, self._config, Findings(**record["findings"])
        names = [source.name for source in listing.sources]
        return Corpus(
            splits,
            tokenizer,
            tokenizer.size,
            record["whole"]["fingerprint"],
            {name: hash[:16] for name, hash in zip(names, self._hashes, strict=True)},
            [*listing.skipped, *(f"{names[index]} (no text)" for index in findings.empty)],
            [*_named_splits(listing, config), *findings.notes(config.dedupe)],
            [
                *listing.warnings,
                *(() if config.max_documents else _mostly_empty(listing, findings)),
                *findings.warnings(names, config.dedupe),
            ],
            findings.overlap.get("val"),
            [origin.name for origin in self._readers.values() if origin.name != "gptlab"],
            record["whole"]["documents"],
        )


def _checksum(folder: Path, record: dict[str, Any]) -> str:
    return fingerprint(record, [file_hash(folder / f"{name}.bin") for name in SPLITS])


def _mostly_empty(listing: FileSelection, findings: Findings) -> Iterator[str]:
    empty = [listing.sources[index] for index in findings.empty]
    if 2 * sum(s.size or 0 for s in empty) > sum(s.size or 0 for s in listing.sources):
        yield f"Most of --data gave no text: {short_list(source.name for source in empty)}."


def _named_splits(listing: FileSelection, config: DataConfig) -> Iterator[str]:
    held_out = {
        split: short_list((source.name for source in listing.sources if source.split == split), 3)
        for split in SPLITS[1:]
    }
    held_out |= {"val": ""} if config.fold else {}  # which joins the training text
    if any(held_out.values()) and (config.split_fractions() or (0,))[0] != 1:
        listed = "; ".join(f"{split} is {names}" for split, names in held_out.items() if names)
        instead = f", not by --split {config.split}" if config.split else ""
        yield f"Split by the files' names{instead}: {listed}."


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"
