"""Which of the files are the corpus, and which split the name of each puts it in."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from gptlab.config.schema import DataConfig
from gptlab.ingest.detect_format import TOKENS, UnreadableError, is_media, recognise
from gptlab.ingest.sources import TOKEN_SUFFIXES, Source, find_files, is_hidden
from gptlab.ingest.unpacking import members
from gptlab.support.console import format_bytes
from gptlab.support.errors import GptlabError, short_list

RECORD_SUFFIXES = (".xml", ".jsonl", ".ndjson", ".parquet")
"""Unlike .json and .csv, these seldom hold a folder's settings or its index."""
_A_NOTE = 10_000
"""Bytes of text that, beside more that is skipped, are about a corpus rather than one."""
_A_FEW = 5
"""Files, among which `test.txt` is a split even though none is called train."""
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|dev|test)(id|idation|ing)?(?![a-z])")


@dataclass
class FileSelection:
    sources: list[Source]
    skipped: list[str]
    warnings: list[str] = field(default_factory=list)
    spare: list[Source] = field(default_factory=list)
    """Text that lies beside token files."""
    token_dtype: str | None = None
    """The dtype of token files that have no header. It is detected if None."""


def select_files(config: DataConfig, by_suffix: Mapping[str, str]) -> FileSelection:
    """`by_suffix` has the name of the format for each extension."""
    files = [*_unzipped(find_files(config, [*by_suffix, *TOKEN_SUFFIXES]), by_suffix)]
    readable, causes = [], {}
    for file in files:
        if _is_clutter(file) or (file.suffix not in by_suffix and is_media(file)):
            continue
        try:
            readable.append(replace(file, format=file.format or recognise(file, config, by_suffix)))
        except UnreadableError as cause:
            causes[file] = str(cause)
    tokens = [file for file in readable if file.format == TOKENS]
    texts = _wanted([file for file in readable if file.format != TOKENS], config)
    if _are_the_corpus(tokens, texts, config):
        listing = FileSelection(tokens, [], spare=[file for file in texts if _is_prose(file)])
    else:
        causes |= dict.fromkeys(tokens, "may hold token ids: name it alone with --data")
        warnings = _weigh_skipped(texts, causes, files, config)
        listing = FileSelection(_with_splits(texts), [], warnings)
    chosen = {file.name for file in listing.sources}
    listing.skipped = [file.name for file in files if file.name not in chosen]
    return listing


def _unzipped(files: Iterable[Source], by_suffix: Mapping[str, str]) -> Iterator[Source]:
    for file in files:
        is_zip = file.suffix == ".zip" and not file.compression and ".zip" not in by_suffix
        yield from members(file) if is_zip and file.size and not _is_clutter(file) else [file]


def _is_clutter(file: Source) -> bool:
    """A walk passes over hidden folders, but an archive lists what is in them."""
    parts = PurePosixPath(file.name).parts
    is_unseen = any(map(is_hidden, parts[1:] if file.member else parts[-1:]))
    return file.size is None or (is_unseen and (file.found == "in a folder" or not file.suffix))


def _is_link(file: Source) -> bool:
    return file.size is None and file.found == "in a folder" and file.path().is_symlink()


def _is_readme(file: Source) -> bool:
    name = PurePosixPath(file.name).name.lower()
    return bool(re.match(r"readme|(licen[sc]e|copying)(\.\w+)?$", name))


def _is_prose(file: Source) -> bool:
    return not _is_readme(file) and file.suffix != ".py"


def _weight(files: Iterable[Source]) -> int:
    """Compressed text is about four times what it seems."""
    return sum((f.size or 0) * (4 if f.compression else 1) for f in files if not _is_readme(f))


def _wanted(files: list[Source], config: DataConfig) -> list[Source]:
    """Without what lies in a corpus's folder but is not part of it."""
    has_records = any(file.suffix in RECORD_SUFFIXES for file in files)

    def may_be_settings(file: Source) -> bool:
        if file.found != "in a folder" or config.format:
            return False
        if file.suffix == ".json" and has_records:
            return not split_in(file.name)
        is_sure = file.suffix in RECORD_SUFFIXES
        return file.format in ("json", "csv", "xml") and not is_sure and not config.fields

    plain = [file for file in files if not may_be_settings(file)]
    # A page's size says little of its text, and a script or two only load the data.
    is_code = sum(file.suffix == ".py" for file in files) > 2
    weighty = (f for f in plain if f.format != "html" and (is_code or f.suffix != ".py"))
    if _weight(filter(may_be_settings, files)) <= _weight(weighty):
        files = plain
    is_download = any(file.format != "text" or file.member for file in files)
    is_about_them = config.fields or config.format or is_download

    def is_beside(file: Source) -> bool:
        is_script = file.suffix == ".py" and bool(config.fields)
        return file.found == "in a folder" and (is_script or _is_readme(file))

    return [file for file in files if not (is_about_them and is_beside(file))]


def _are_the_corpus(tokens: list[Source], texts: list[Source], config: DataConfig) -> bool:
    """nanoGPT leaves input.txt and prepare.py beside its train.bin. An array may be anything."""
    is_fixed = config.tokenizer not in (None, "bpe", "char") or (config.vocab_size and tokens[1:])
    for_training = (f for f in tokens if "train" in f.name.lower())
    if any(file.suffix == ".bin" or is_fixed for file in for_training):
        return True
    has_no_text = not any(map(_is_prose, texts))
    return bool(tokens) and has_no_text and _weight(tokens) >= _weight(texts)


def _weigh_skipped(
    texts: list[Source], causes: Mapping[Source, str], files: list[Source], config: DataConfig
) -> list[str]:
    """A refusal if what is left is no corpus, and a warning if it is the lesser part."""
    heaviest = sorted(causes, key=lambda file: (_is_readme(file), -(file.size or 0)))
    why = "".join(f"\n  {file.name} {causes[file]}." for file in heaviest[:3])
    have, lost, where = _weight(texts), _weight(causes), short_list(config.data or ())
    if not texts:
        skipped = f" Skipped: {short_list(file.name for file in files)}." if files else ""
        raise GptlabError(f"No text in {where}.{skipped}{why}")
    is_outweighed = lost > have
    has_more = any(not (_is_readme(f) or is_hidden(PurePosixPath(f.name).name)) for f in files)
    if (is_outweighed and have < _A_NOTE) or (has_more and all(map(_is_readme, texts))):
        linked = [file for file in files if _is_link(file)]
        why += "".join(f"\n  {file.name} is a link: name it with --data." for file in linked[:3])
        raise GptlabError(
            f"The only text found in {where} is {short_list(file.name for file in texts)}, beside "
            "more "
            f"that is skipped.{why}\nIf that text is what you meant, name it alone with --data."
        )
    if is_outweighed:
        return [
            f"Most of --data is skipped: {format_bytes(lost)}, against {format_bytes(have)} that "
            f"is read.{why}"
        ]
    named = [file for file in heaviest if file.found == "by name"]
    return [f"{file.name} is skipped. It {causes[file]}." for file in named[:3]]


def split_in(path: str) -> str | None:
    """The split that a folder is called, or else that a word of the name is: `wiki.valid.raw`."""
    *folders, name = PurePosixPath(path.lower()).parts
    matches = [*map(_SPLIT_NAME.fullmatch, reversed(folders))]
    matches += [_SPLIT_NAME.search(part) for part in (name, *reversed(folders))]
    return next((match[1].replace("dev", "val") for match in matches if match), None)


def _with_splits(files: list[Source]) -> list[Source]:
    """Names count where they are a data set's, and not where `driving test.md` is one note."""

    def word_of(file: Source) -> str | None:
        return split_in("/".join(p for p in PurePosixPath(file.name).parts if " " not in p) or "-")

    def bare(file: Source) -> str | None:
        stem = PurePosixPath(file.name).name.partition(".")[0].lower()
        return split_in(stem) if stem in ("train", "val", "valid", "validation", "test") else None

    corpus = [*filter(_is_prose, files)]
    worded = [*filter(word_of, corpus)]
    if len(files) - len(corpus) > max(3, len(corpus)):  # a program's source
        return files
    if "train" in map(word_of, worded) and _weight(worded) >= 0.4 * _weight(corpus):
        splits = [word_of(file) or "train" for file in corpus]
    elif "train" in map(bare, corpus) or len(corpus) <= _A_FEW:
        splits = [bare(file) or "train" for file in corpus]
    else:
        return files
    if "train" not in splits or len(set(splits)) == 1:
        return files
    named = [replace(file, split=split) for file, split in zip(corpus, splits, strict=True)]
    return [file for split in ("train", "val", "test") for file in named if file.split == split]
