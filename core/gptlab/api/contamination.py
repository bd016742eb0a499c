"""Whether the weights that a run takes from other runs were trained on its validation text."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from gptlab.config.resolve import Config
from gptlab.data.corpus import Corpus, Split
from gptlab.data.findings import fraction_copied
from gptlab.data.notices import MUCH_OVERLAP
from gptlab.data.text import SEPARATOR, Text
from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer
from gptlab.plugins.reads import files_read_by
from gptlab.storage.folder import RunFolder
from gptlab.storage.sources import RunSource, open_source
from gptlab.support.errors import GptlabError
from gptlab.support.files import cache_dir, fingerprint, read_dataclass, write_errors, write_record

_MAX_TOKENS = 10**8
"""A longer training split would take minutes to search, so it counts as unknown."""


@dataclass(frozen=True)
class _CachedOverlap:
    """The content of a file in the cache of overlaps."""

    fraction: float


def init_overlap(config: Config, corpus: Corpus) -> float | None:
    """Return the fraction of the validation split that weights from other runs were trained on.

    Those are the model of --init-from and any that a plugin loads, with the runs that they started
    from. Return None if there are none, or if it cannot be known.
    """
    read = (file for v in config.variants for file in files_read_by(config.registry.origin(v)))
    teachers = [str(file.parent) for file in read if file == RunFolder(file.parent).vocabulary]
    names = [*filter(None, [config.training.init_from]), *dict.fromkeys(teachers)]
    overlaps = []
    has_text = corpus.val.tokens and not config.data.task
    for name in names if has_text else ():  # the list grows as earlier runs are found
        with suppress(GptlabError):  # a run or its text is gone
            source = open_source(name, config.registry)
            if isinstance(source, RunSource):
                if (earlier := source.config.training.init_from) and earlier not in names:
                    names.append(earlier)
                overlaps.append(_overlap_with(source, config, corpus))
    largest = max(overlaps, default=0)
    is_known = bool(names) and len(overlaps) == len(names)
    return largest if is_known or largest >= MUCH_OVERLAP else None


def _overlap_with(source: RunSource, config: Config, corpus: Corpus) -> float:
    """Return the fraction of the validation split that is in one run's training split, or raise."""
    stored = source.record
    if stored.data.val.fingerprint == corpus.val.fingerprint and stored.overlap is not None:
        return stored.overlap
    key = fingerprint(stored.data.train.fingerprint, corpus.val.fingerprint)
    path = cache_dir() / "overlaps" / f"{key}.json"
    with suppress(GptlabError):  # absent, or damaged since
        return read_dataclass(_CachedOverlap, path).fraction
    if stored.data.train.tokens > _MAX_TOKENS:
        raise GptlabError(f"The text of {source.name} is too long to search.")
    is_same_text = stored.data.fingerprint == corpus.fingerprint
    trained_on = source.corpus(config.data.data if is_same_text else None)
    tokenizer = corpus.tokenizer if trained_on.tokenizer else None
    with _as_text(corpus.val, tokenizer) as val, _as_text(trained_on.train, tokenizer) as train:
        fraction = fraction_copied(val, train)
    with suppress(GptlabError):  # the cache only saves time
        write_record(path, _CachedOverlap(fraction))
    return fraction


@contextmanager
def _as_text(split: Split, tokenizer: Tokenizer | None) -> Iterator[Text]:
    """Decode a split into a temporary file. Without a tokenizer, its ids are written as digits."""
    with write_errors(cache_dir()), tempfile.TemporaryFile() as file:
        for ids in (chunk.tolist() for chunk in split.tokens.chunks()):
            raw = tokenizer.to_bytes(ids) if tokenizer else b"".join(b"%d " % id for id in ids)
            file.write(raw.replace(END_OF_TEXT.encode(), SEPARATOR))
        yield Text(file, file.tell())
