"""Selecting the files that make up the corpus, and assigning them to splits by their names."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from gptlab.config.formats import PLAIN_TEXT
from gptlab.config.registry import Registry
from gptlab.config.schema import DataConfig
from gptlab.ingest.decoding import find_encoding
from gptlab.ingest.detect_format import TOKENS, UnreadableError, detect_format, is_media
from gptlab.ingest.hub_configs import check_one_corpus
from gptlab.ingest.sources import TOKEN_SUFFIXES, Source, find_files, is_hidden
from gptlab.ingest.unpacking import list_zip_members
from gptlab.support.console import format_bytes
from gptlab.support.errors import GptlabError, short_list, unknown_name_error

RECORD_SUFFIXES = (".xml", ".jsonl", ".ndjson", ".parquet")
"""Unlike .json and .csv files, these seldom hold a folder's settings or its index."""
_MIN_CORPUS_BYTES = 10_000
"""Less text than this, beside larger files that are skipped, is taken for a note about them."""
_FEW_FILES = 5
"""Among this many files or fewer, `test.txt` is a split even if no file is called train."""
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|dev|test)(id|idation|ing)?(?![a-z])")


@dataclass
class FileSelection:
    """The files of a corpus in reading order, and the names of those that were skipped."""

    sources: list[Source]
    skipped: list[str]
    warnings: list[str] = field(default_factory=list)
    unused_texts: list[Source] = field(default_factory=list)
    """Text files beside the token files that were selected, which an error may suggest instead."""
    token_dtype: str | None = None
    """The dtype of token files that have no header. It is detected if None."""


def select_files(config: DataConfig, registry: Registry) -> FileSelection:
    """Find the files that --data names, and select those to read, each with its format."""
    find_encoding(config.encoding)  # rejects an unknown name before anything is downloaded
    if config.format and config.format not in registry.format_names():
        remedy = "A format of your own needs --plugin FILE.py."
        raise unknown_name_error("--format", config.format, registry.format_names(), remedy)
    mixtures = [text for name in config.data or () for text in check_one_corpus(name, registry)]
    suffixes = registry.format_by_suffix.keys()
    files = list(_expand_zips(find_files(config, [*suffixes, *TOKEN_SUFFIXES]), suffixes))
    readable = []
    skip_reasons = {}
    for file in files:
        if _is_ignored(file) or (file.suffix not in suffixes and is_media(file)):
            continue
        try:
            format = file.format or detect_format(file, config, registry)
        except UnreadableError as error:
            skip_reasons[file] = str(error)
        else:
            readable.append(replace(file, format=format))
    tokens = [file for file in readable if file.format == TOKENS]
    texts = _drop_metadata_files([file for file in readable if file.format != TOKENS], config)
    if _should_use_token_files(tokens, texts, config):
        unused_texts = [file for file in texts if _is_content(file)]
        selection = FileSelection(tokens, [], unused_texts=unused_texts)
    else:
        skip_reasons |= dict.fromkeys(tokens, "may hold token ids: name it alone with --data")
        warnings = _check_skipped_files(texts, skip_reasons, files, config)
        selection = FileSelection(_assign_splits(texts), [], warnings)
    selection.warnings += mixtures
    selected = {file.name for file in selection.sources}
    selection.skipped = [file.name for file in files if file.name not in selected]
    return selection


def check_selection(selection: FileSelection, config: DataConfig, registry: Registry) -> None:
    """Raise if no file is selected, or if --field is given and no selected file has fields."""
    if not selection.sources:
        raise GptlabError(f"No text in {short_list(config.data or ())}.")
    names = {source.format for source in selection.sources}
    may_have_fields = TOKENS in names or any(registry.formats[name][0].has_fields for name in names)
    if config.fields and not may_have_fields:
        raise GptlabError(
            f"--field {config.fields[0]} selects from records, as in CSV, JSON or XML, but --data "
            "has only plain text. Drop --field, or if the files do hold records, name their "
            "--format."
        )


def _expand_zips(files: Iterable[Source], readable_suffixes: Collection[str]) -> Iterator[Source]:
    """Yield the files, replacing each zip archive with its members unless a format reads zips."""
    for file in files:
        is_zip = file.suffix == ".zip" and not file.compression and ".zip" not in readable_suffixes
        if is_zip and file.size and not _is_ignored(file):
            yield from list_zip_members(file)
        else:
            yield file


def _is_ignored(file: Source) -> bool:
    """Return whether an entry is not a file, or is a hidden file that the user did not ask for."""
    if file.size is None:
        return True
    parts = PurePosixPath(file.name).parts
    # Walking a folder skips its hidden folders, but an archive lists what is in them.
    names = parts[1:] if file.member else parts[-1:]
    is_hidden_file = any(is_hidden(name) for name in names)
    return is_hidden_file and (file.found == "in a folder" or not file.suffix)


def _is_unfollowed_link(file: Source) -> bool:
    """Return whether an entry of a folder is a symbolic link that was not followed."""
    return file.size is None and file.found == "in a folder" and file.path().is_symlink()


def _is_readme(file: Source) -> bool:
    """Return whether a file is a README or a licence, by its name."""
    name = PurePosixPath(file.name).name.lower()
    return bool(re.match(r"readme|(licen[sc]e|copying)(\.\w+)?$", name))


def _is_content(file: Source) -> bool:
    """Return whether a file is neither a README, a licence nor a Python script."""
    return not _is_readme(file) and file.suffix != ".py"


def _estimate_bytes(files: Iterable[Source]) -> int:
    """Estimate the total size of the files after decompression, leaving out READMEs."""
    return sum(
        (file.size or 0) * (4 if file.compression else 1) for file in files if not _is_readme(file)
    )


def _drop_metadata_files(files: list[Source], config: DataConfig) -> list[Source]:
    """Return the files without the settings, indexes, READMEs and scripts that accompany data."""
    has_records = any(file.suffix in RECORD_SUFFIXES for file in files)
    settings = [file for file in files if _may_be_settings(file, config, has_records)]
    others = [file for file in files if not _may_be_settings(file, config, has_records)]
    # A web page's size says little about its text, and a script or two only load the data.
    is_code = sum(file.suffix == ".py" for file in files) > 2
    texts = [file for file in others if file.format != "html" and (is_code or file.suffix != ".py")]
    if _estimate_bytes(settings) <= _estimate_bytes(texts):
        files = others
    is_data_set = any(file.format != PLAIN_TEXT or file.member for file in files)
    if not (config.fields or config.format or is_data_set):
        return files

    def describes_data(file: Source) -> bool:
        """Return whether a file in a folder is a README, or a script beside records."""
        is_script = file.suffix == ".py" and bool(config.fields)
        return file.found == "in a folder" and (is_script or _is_readme(file))

    return [file for file in files if not describes_data(file)]


def _may_be_settings(file: Source, config: DataConfig, has_records: bool) -> bool:
    """Return whether a structured file in a folder may hold settings or an index, and not text.

    `has_records` says whether some file of the corpus has one of the RECORD_SUFFIXES.
    """
    if file.found != "in a folder" or config.format:
        return False
    if file.suffix == ".json" and has_records:
        return not split_from_path(file.name)
    is_structured = file.format in ("json", "csv", "xml")
    return is_structured and file.suffix not in RECORD_SUFFIXES and not config.fields


def _should_use_token_files(tokens: list[Source], texts: list[Source], config: DataConfig) -> bool:
    """Return whether the corpus is the token files, and not the text files found with them."""
    # nanoGPT leaves input.txt and prepare.py beside its train.bin. A .npy file may hold anything,
    # so it counts only if the flags give a vocabulary that its ids could belong to.
    has_fixed_tokenizer = config.tokenizer not in (None, "bpe", "char")
    has_vocabulary = has_fixed_tokenizer or (bool(config.vocab_size) and len(tokens) > 1)
    training_files = [file for file in tokens if "train" in file.name.lower()]
    if any(file.suffix == ".bin" or has_vocabulary for file in training_files):
        return True
    has_text = any(_is_content(file) for file in texts)
    return bool(tokens) and not has_text and _estimate_bytes(tokens) >= _estimate_bytes(texts)


def _check_skipped_files(
    texts: list[Source], reasons: Mapping[Source, str], all_files: list[Source], config: DataConfig
) -> list[str]:
    """Return warnings about unreadable files. Raise if the remaining `texts` are no real corpus.

    `reasons` says why each unreadable file is skipped.
    """
    largest = sorted(reasons, key=lambda file: (_is_readme(file), -(file.size or 0)))
    details = "".join(f"\n  {file.name} {reasons[file]}." for file in largest[:3])
    data = short_list(config.data or ())
    if not texts:
        skipped = f" Skipped: {short_list(file.name for file in all_files)}." if all_files else ""
        raise GptlabError(f"No text in {data}.{skipped}{details}")
    read_bytes = _estimate_bytes(texts)
    skipped_bytes = _estimate_bytes(reasons)
    is_mostly_skipped = skipped_bytes > read_bytes
    has_other_files = any(
        not _is_readme(file) and not is_hidden(PurePosixPath(file.name).name) for file in all_files
    )
    reads_only_readmes = has_other_files and all(_is_readme(file) for file in texts)
    if reads_only_readmes or (is_mostly_skipped and read_bytes < _MIN_CORPUS_BYTES):
        links = [file for file in all_files if _is_unfollowed_link(file)]
        details += "".join(f"\n  {file.name} is a link: name it with --data." for file in links[:3])
        raise GptlabError(
            f"The only text found in {data} is {short_list(file.name for file in texts)}, and the "
            f"other files are skipped.{details}\n"
            "If that text is what you meant, name it alone with --data."
        )
    if is_mostly_skipped:
        return [
            f"Most of --data is skipped: {format_bytes(skipped_bytes)}, against "
            f"{format_bytes(read_bytes)} that is read.{details}"
        ]
    named = [file for file in largest if file.found == "by name"]
    return [f"{file.name} is skipped. It {reasons[file]}." for file in named[:3]]


def split_from_path(path: str) -> str | None:
    """Return "train", "val" or "test" if a path names that split, and None otherwise.

    A folder with exactly such a name wins over one word of a name, as in `wiki.valid.raw`.
    """
    *folders, name = PurePosixPath(path.lower()).parts
    matches = [_SPLIT_NAME.fullmatch(folder) for folder in reversed(folders)]
    matches += [_SPLIT_NAME.search(part) for part in (name, *reversed(folders))]
    return next((match[1].replace("dev", "val") for match in matches if match), None)


def _split_from_word(file: Source) -> str | None:
    """Return the split that a word of a file's path names, ignoring names that contain a space."""
    # `driving test.md` is a note, and not a data set's test split.
    parts = [part for part in PurePosixPath(file.name).parts if " " not in part]
    return split_from_path("/".join(parts)) if parts else None


def _split_from_stem(file: Source) -> str | None:
    """Return the split that a file's whole name is, apart from extensions, as in `valid.txt`."""
    stem = PurePosixPath(file.name).name.partition(".")[0].lower()
    is_split_name = stem in ("train", "val", "valid", "validation", "test")
    return split_from_path(stem) if is_split_name else None


def _assign_splits(files: list[Source]) -> list[Source]:
    """Set each file's `split` and sort by it, if the files are named like a data set's splits.

    READMEs and scripts are then dropped. Otherwise the files are returned unchanged.
    """
    content = [file for file in files if _is_content(file)]
    is_source_code = len(files) - len(content) > max(3, len(content))
    if is_source_code:
        return files
    by_word = [_split_from_word(file) for file in content]
    by_stem = [_split_from_stem(file) for file in content]
    named_by_word = [file for file, split in zip(content, by_word, strict=True) if split]
    if "train" in by_word and _estimate_bytes(named_by_word) >= 0.4 * _estimate_bytes(content):
        splits = [split or "train" for split in by_word]
    elif "train" in by_stem or len(content) <= _FEW_FILES:
        splits = [split or "train" for split in by_stem]
    else:
        return files
    if "train" not in splits or len(set(splits)) == 1:
        return files
    assigned = [replace(file, split=split) for file, split in zip(content, splits, strict=True)]
    return [file for split in ("train", "val", "test") for file in assigned if file.split == split]
