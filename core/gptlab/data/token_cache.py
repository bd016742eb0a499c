"""Tokenizing a corpus once, and caching the tokens under a hash of all that they depend on."""

import dataclasses
import functools
import sys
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

from gptlab.config.registry import Origin, Registry
from gptlab.config.schema import DataConfig
from gptlab.data import vocabularies
from gptlab.data.concat import RawCorpus
from gptlab.data.corpus import Corpus, Split, Tokens, map_file
from gptlab.data.findings import Findings, check_text
from gptlab.data.halves import with_val_half
from gptlab.data.notices import corpus_notes, corpus_warnings, skipped_files
from gptlab.data.pretokenized import load_pretokenized
from gptlab.data.text import SPLITS, Span, Text
from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer
from gptlab.ingest.detect_format import TOKENS
from gptlab.ingest.select_files import FileSelection, check_selection, select_files
from gptlab.ingest.sources import sum_by_path
from gptlab.support.console import show_progress
from gptlab.support.errors import GptlabError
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
from gptlab.support.source_code import source_fingerprint

_CORE_FOLDER = Path(__file__).parents[1]
_CANNOT_CHANGE_TOKENS = {
    "__init__.py",
    # These choose the files and their formats, which are in the cache's key themselves.
    "sources.py",
    "hub.py",
    "hub_configs.py",
    "select_files.py",
    "detect_format.py",
    # These only read or describe finished tokens.
    "batches.py",
    "corpus.py",
    "halves.py",
    "healing.py",
    "notices.py",
    "pretokenized.py",
    "sampled_batches.py",
    "sampler.py",
    "scans.py",
    # These make tokens that are never cached.
    "task.py",
    "task_batches.py",
}
"""The code of every other file in ingest/ and data/ is part of the cache's key."""


def load_corpus(
    config: DataConfig,
    registry: Registry,
    tokenizer: Tokenizer | None = None,
    selection: FileSelection | None = None,
) -> Corpus:
    """Return the tokenized corpus that `config` names, from the cache if it is there.

    `tokenizer` is that of an existing model, and overrides --tokenizer. `selection` gives the
    files to read, which are otherwise found from --data.
    """
    selection = selection or select_files(config, registry)
    check_selection(selection, config, registry)
    if selection.sources[0].format == TOKENS:
        corpus = load_pretokenized(selection, config, tokenizer)
    else:
        with ExitStack() as stack:
            corpus = _CacheEntry(selection, config, registry, stack).load(tokenizer)
    return with_val_half(corpus, config.val_half)


def count_characters(config: DataConfig, registry: Registry) -> dict[str, int]:
    """Return how often each character occurs in the training split, without tokenizing it.

    The boundary between two documents counts as a newline. Token files give an empty dict.
    """
    selection = select_files(config, registry)
    check_selection(selection, config, registry)
    if selection.sources[0].format == TOKENS:
        return {}
    with ExitStack() as stack:
        return _CacheEntry(selection, config, registry, stack).count_characters()


@dataclasses.dataclass(frozen=True)
class _CharacterCounts:
    """The content of a cache entry's characters.json."""

    counts: dict[str, int]


class _CacheEntry:
    """The cache's folder for one text and split, with a subfolder of tokens for each tokenizer.

    The text is read only if something is missing from the folder. Every file is written
    atomically, and corpus.json last, so a killed process leaves nothing that looks complete.
    """

    def __init__(
        self, selection: FileSelection, config: DataConfig, registry: Registry, stack: ExitStack
    ) -> None:
        """Find or create the entry's folder, and lock it until `stack` is closed."""
        self._selection = selection
        self._config = config
        self._stack = stack
        self._formats = {name: format for name, (format, _) in registry.formats.items()}
        self._reader_origins = {s.format: registry.formats[s.format][1] for s in selection.sources}
        self._file_hashes = [source.content_hash() for source in selection.sources]
        self._root = cache_dir() / "corpora"
        stack.enter_context(write_errors(self._root))
        self._root.mkdir(parents=True, exist_ok=True)
        self._folder = self._root / self._compute_key()
        self._folder.mkdir(mode=0o700, exist_ok=True)  # tokens are as private as their text
        stack.enter_context(filelock.FileLock(self._folder / ".lock"))
        remove_partial_files(self._folder)

    def _compute_key(self) -> str:
        """Return a hash of the files, the settings and the code that decide the text and splits."""
        config = self._config
        readers = [_reader_fingerprint(origin) for origin in self._reader_origins.values()]
        parts: list[object] = [
            _core_fingerprint(),
            readers,
            self._file_hashes,
            [(file.format, file.compression, file.split) for file in self._selection.sources],
            (config.fields, config.encoding, config.max_documents, config.dedupe),
            (config.split_fractions(), config.fold_index()),
        ]
        if None in readers:
            # A reader with no source file may have changed, so the text itself is hashed.
            parts += [self._text.statistics(self._text.whole), self._raw_corpus.file_ends]
        return fingerprint(*parts)

    def load(self, tokenizer: Tokenizer | None) -> Corpus:
        """Return the corpus, tokenizing it first unless its tokens are cached.

        If `tokenizer` is None, the one that the settings name is used.
        """
        tokenizer = tokenizer or self._load_tokenizer()
        folder = self._folder / tokenizer.fingerprint
        with suppress(GptlabError):  # a file is missing or damaged
            record = read_record(folder / "corpus.json")
            if record.pop("checksum", None) == _checksum(folder, record):
                return self._open_corpus(folder, tokenizer)
        self._write_tokens(folder, tokenizer)
        return self._open_corpus(folder, tokenizer)

    def count_characters(self) -> dict[str, int]:
        """Return how often each character occurs in the training split, and cache the counts."""
        path = self._folder / "characters.json"
        with suppress(GptlabError):  # the file is missing or damaged
            return read_dataclass(_CharacterCounts, path).counts
        by_code_point = np.zeros(sys.maxunicode + 1, np.int64)
        for _, chunk in self._text.text_chunks(self._spans["train"]):
            code_points = np.frombuffer(chunk.replace(END_OF_TEXT, "\n").encode("utf-32-le"), "<u4")
            np.add.at(by_code_point, code_points, 1)
        counts = {chr(code): int(by_code_point[code]) for code in np.flatnonzero(by_code_point)}
        write_record(path, _CharacterCounts(counts))
        return counts

    @functools.cached_property
    def _raw_corpus(self) -> RawCorpus:
        """The documents of all the files, which are read into a temporary file on first use."""
        sources = self._selection.sources
        output = self._stack.enter_context(tempfile.TemporaryFile(dir=self._root))  # noqa: SIM115
        raw_corpus = RawCorpus(output, sources, self._config, self._formats)
        for source, earlier_hash in zip(sources, self._file_hashes, strict=True):
            if source.content_hash() != earlier_hash:
                raise GptlabError(f"{source.name} changed while it was being read. Run again.")
        return raw_corpus

    @property
    def _text(self) -> Text:
        """The concatenated text of the corpus, which is read on first use."""
        return self._raw_corpus.text

    @functools.cached_property
    def _spans(self) -> dict[str, Span]:
        """The byte range in the text of each split (train, val and test), after any --fold."""
        spans = self._text.split(self._config.split_fractions(), self._raw_corpus.named_splits)
        if fold := self._config.fold_index():
            return self._text.split_for_fold(spans, *fold)
        return spans

    def _load_tokenizer(self) -> Tokenizer:
        """Return the tokenizer that the settings name, caching one that depends on the text."""
        config = self._config
        name = vocabularies.tokenizer_name(config)
        if name not in vocabularies.LEARNT and not config.compact_vocab:
            return vocabularies.fixed(name, config.vocab_size)
        size = config.vocab_size or (vocabularies.DEFAULT_BPE_SIZE if name == "bpe" else None)
        path = self._folder / f"{name}-{size}-{config.compact_vocab}.json"
        with suppress(GptlabError):  # the file is missing or damaged
            return Tokenizer.load(path)
        tokenizer = self._build_tokenizer(name, size)
        if config.compact_vocab:
            tokenizer = self._drop_unused_tokens(tokenizer)
        tokenizer.save(path)
        return tokenizer

    def _build_tokenizer(self, name: str, size: int | None) -> Tokenizer:
        """Return the tokenizer `name` with `size` tokens, training bpe and char on the text."""
        train = self._spans["train"]
        if name == "bpe" and size:
            with show_progress("Learning a vocabulary", 1):
                sample = self._text.sample(train, vocabularies.BPE_SAMPLE_BYTES)
                return vocabularies.train_bpe(sample, size)
        if name == "char":
            texts = (chunk.replace(END_OF_TEXT, "") for _, chunk in self._text.text_chunks(train))
            return vocabularies.train_characters(texts, size)
        return vocabularies.fixed(name, size)

    def _drop_unused_tokens(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return a tokenizer with only the tokens that the training split needs."""
        train = self._spans["train"]
        is_used = np.zeros(tokenizer.size, bool)
        with show_progress("Finding the tokens in use", len(train)) as advance:
            for ids in self._encode(train, tokenizer, advance):
                is_used[ids] = True
        return vocabularies.compact(tokenizer, np.flatnonzero(is_used).tolist())

    def _encode(
        self, span: Span, tokenizer: Tokenizer, advance: Callable[[float], None]
    ) -> Iterator[NDArray[np.uint32]]:
        """Tokenize a span of the text on several threads, and yield its ids in order, in chunks.

        `advance` is called with each chunk's bytes, to move a progress bar.
        """
        workers = torch.get_num_threads()
        queue: deque[Future[NDArray[np.uint32]]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for length, chunk in self._text.text_chunks(span, tokenizer.find_safe_cut):
                queue.append(pool.submit(tokenizer.encode_chunk, chunk))
                if len(queue) > 2 * workers:  # so that only a few chunks are in memory
                    yield queue.popleft().result()
                advance(length)
            yield from (future.result() for future in queue)

    def _write_tokens(self, folder: Path, tokenizer: Tokenizer) -> None:
        """Tokenize each split into a .bin file in `folder`, and describe them in corpus.json."""
        text = self._text
        remove_partial_files(folder)
        splits: dict[str, dict[str, Any]] = {}
        by_file: dict[str, list[int]] = {}
        with show_progress("Tokenizing", len(text.whole)) as advance:
            for name, span in self._spans.items():
                is_used = np.zeros(tokenizer.size, bool)
                with atomic_write(folder / f"{name}.bin") as partial, partial.open("wb") as file:
                    for ids in self._encode(span, tokenizer, advance):
                        file.write(ids.astype(_id_dtype(tokenizer)).tobytes())
                        is_used[ids] = True
                splits[name] = dataclasses.asdict(text.statistics(span))
                splits[name]["distinct_tokens"] = int(is_used.sum())
                tokens = _map_tokens(folder, name, tokenizer)
                by_file[name] = self._raw_corpus.tokens_by_file(span, tokens, tokenizer.end_of_text)
        with show_progress("Checking the text", None):
            findings = check_text(self._raw_corpus, self._spans)
        record = {"whole": text.statistics(text.whole), "splits": splits, "findings": findings}
        record["tokens_by_file"] = by_file
        checksum = _checksum(folder, versioned_dict(record))
        write_record(folder / "corpus.json", record | {"checksum": checksum})

    def _open_corpus(self, folder: Path, tokenizer: Tokenizer) -> Corpus:
        """Memory-map the cached tokens in `folder`, and return them as a Corpus."""
        record = read_record(folder / "corpus.json")
        splits, tokens_by_path = {}, {}
        for name in SPLITS:
            splits[name] = Split(_map_tokens(folder, name, tokenizer), **record["splits"][name])
            by_file = zip(self._selection.sources, record["tokens_by_file"][name], strict=True)
            tokens_by_path[name] = sum_by_path(self._config, by_file)
        findings = Findings(**record["findings"])
        hashes = zip(self._selection.sources, self._file_hashes, strict=True)
        origins = self._reader_origins.values()
        return Corpus(
            splits=splits,
            tokenizer=tokenizer,
            vocab_size=tokenizer.size,
            fingerprint=record["whole"]["fingerprint"],
            files={source.name: hash[:16] for source, hash in hashes},
            skipped=skipped_files(self._selection, findings),
            notes=corpus_notes(self._selection, findings, self._config),
            warnings=corpus_warnings(self._selection, findings, self._config),
            overlap=findings.overlap.get("val"),
            readers=[origin.name for origin in origins if origin.name != "gptlab"],
            documents=record["whole"]["documents"],
            tokens_by_path=tokens_by_path,
        )


def hash_tokenizing_code(registry: Registry) -> None:
    """Hash the code that the cache is keyed on, so that forks of this process need not."""
    _core_fingerprint()
    for _, origin in registry.formats.values():
        _reader_fingerprint(origin)


def tokenizing_files() -> list[Path]:
    """Return the core's source files whose code can change what the token cache holds."""
    files = [*(_CORE_FOLDER / "ingest").rglob("*.py"), *(_CORE_FOLDER / "data").rglob("*.py")]
    return sorted(file for file in files if file.name not in _CANNOT_CHANGE_TOKENS)


@functools.cache  # this process keeps running the source that it imported
def _core_fingerprint() -> str:
    """Return a hash of the core's code that turns files into tokens."""
    return source_fingerprint(tokenizing_files())


@functools.cache
def _reader_fingerprint(origin: Origin) -> str | None:
    """Return a hash of the code of the plugin that a format came from. None if it has no file."""
    # A plugin's `source` covers its messages too, which gptlab's own may reword in any release.
    if origin.name == "gptlab":
        return source_fingerprint(origin.files)
    return origin.source and origin.contents_fingerprint


def _checksum(folder: Path, record: dict[str, Any]) -> str:
    """Return a hash of the token files in `folder` and their `record`, to detect damage."""
    return fingerprint(record, [file_hash(folder / f"{name}.bin") for name in SPLITS])


def _map_tokens(folder: Path, split: str, tokenizer: Tokenizer) -> Tokens:
    """Memory-map one split's cached tokens."""
    return Tokens([map_file(folder / f"{split}.bin", _id_dtype(tokenizer))])


def _id_dtype(tokenizer: Tokenizer) -> str:
    """Return the dtype in which token ids are stored: 16 bits if they fit, and otherwise 32."""
    return "<u2" if tokenizer.size <= 2**16 else "<u4"
