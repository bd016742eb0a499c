"""From what --data names to an ordered list of files."""

import fnmatch
import functools
import glob
import mimetypes
import os
import re
import sysconfig
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

from gptlab.config.schema import HUB, STDLIB, TINY_SHAKESPEARE, DataConfig
from gptlab.data import downloads
from gptlab.support.errors import GptlabError, some, suggestion
from gptlab.support.files import file_hash, fingerprint, reading

_FORMATS = {".xml": "xml", ".parquet": "parquet", ".bin": "tokens"}
_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl")
_FORMATS |= dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".org", ".tex"], "text")
_FORMATS |= {".py": "text"}
_BINARY = {".db", ".docx", ".epub", ".heic", ".ini", ".odt", ".pdf", ".pkl", ".webp", ".zip"}
_NOT_STDLIB_PROSE = re.compile(
    r"tests?|idle_test|(site|dist)-packages|encodings|pydoc_data|config-.*|_sysconfigdata.*"
)


@dataclass(frozen=True)
class Source:
    name: str
    """As messages show it: relative to what the user named, so it survives a move."""
    format: str
    gzipped: bool
    path: Callable[[], Path]
    """Downloads the file if it must."""
    identity: Callable[[], str]
    """Changes whenever the content does."""


@dataclass(frozen=True)
class Listing:
    sources: list[Source]
    skipped: list[str]


def find_sources(config: DataConfig) -> Listing:
    if not config.data:
        raise GptlabError("This experiment trains on your own text. Name it with --data PATH.")
    listing = Listing([], [])
    for given in config.data:
        if given == STDLIB:
            listing.sources.extend(_standard_library())
        elif given == TINY_SHAKESPEARE:
            listing.sources.append(_local(downloads.tiny_shakespeare(), given, "text"))
        elif given.startswith(HUB):
            _add_data_set(listing, given)
        else:
            with reading(Path(given)):
                _add_local(listing, Path(given), config)
    if not listing.sources:
        skipped = f" Skipped: {some(listing.skipped)}." if listing.skipped else ""
        raise GptlabError(
            f"No text in {some(config.data)}.{skipped}\nA folder is searched for "
            f"{' '.join(sorted(_FORMATS))}; name other text with a glob, such as 'notes/*.log'."
        )
    return listing


def _local(path: Path, name: str, format: str) -> Source:
    return Source(name, format, _is_gzipped(path), lambda: path, lambda: file_hash(path))


def _is_gzipped(path: PurePath) -> bool:
    return path.suffix.lower() == ".gz"


def _suffix(path: PurePath) -> str:
    return (path.with_suffix("") if _is_gzipped(path) else path).suffix.lower()


def _standard_library() -> list[Source]:
    root = Path(sysconfig.get_path("stdlib"))
    files = _walk(root, lambda folder: bool(_NOT_STDLIB_PROSE.fullmatch(folder.name)))
    names = [
        path.relative_to(root).as_posix()
        for path in files
        if path.suffix == ".py"
        and not _NOT_STDLIB_PROSE.fullmatch(path.name)
        and path.stat().st_size
    ]
    # Shuffled, so that the validation split is not just the end of the alphabet.
    return [_local(root / name, name, "text") for name in sorted(names, key=fingerprint)]


def _walk(root: Path, prune: Callable[[Path], bool]) -> Iterator[Path]:
    """Every file under `root`, and every pruned folder in place of its content."""

    def refuse(error: OSError) -> None:
        raise GptlabError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(root, onerror=refuse):
        inner = (Path(folder, name) for name in folders)
        pruned = [path.name for path in inner if prune(path) or path.is_symlink()]
        folders[:] = [name for name in folders if name not in pruned]
        yield from (Path(folder, name) for name in [*names, *pruned])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "__pycache__"))


def _add_local(listing: Listing, given: Path, config: DataConfig) -> None:
    root, paths = _expand(given)
    paths.sort(key=_reading_order)
    has_records = any(_suffix(path) in (".xml", ".jsonl", ".ndjson", ".parquet") for path in paths)
    # Files of one name in two folders must stay apart.
    prefix = f"{root.name}/" if len(config.data or ()) > 1 else ""

    def is_stray(path: Path) -> bool:
        """What lies in a corpus's folder without being part of it."""
        if _suffix(path) == ".json":  # more often settings than text
            return has_records or not config.field
        about_the_corpus = _suffix(path) == ".py" or path.name.lower().startswith("readme")
        return _is_hidden(path.name) or (about_the_corpus and bool(config.field))

    for path in paths:
        name = prefix + path.relative_to(root).as_posix()
        format = _FORMATS.get(_suffix(path))
        if root != given and format is None and not _is_binary(path):
            format = "text"
        if format is None or (root == given and is_stray(path)) or not path.is_file():
            listing.skipped.append(name)
        else:
            listing.sources.append(_local(path, name, format))


def _expand(given: Path) -> tuple[Path, list[Path]]:
    """The folder that names are relative to, and the paths. Our own runs are never text."""
    if given.is_dir():
        return given, list(_walk(given, lambda folder: _is_hidden(folder.name) or _is_run(folder)))
    if given.exists():
        return given.parent, [given]
    root = next(parent for parent in given.parents if parent.is_dir())
    pattern = str(given.relative_to(root))
    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden)
    if not matches:
        hint = suggestion(pattern, [TINY_SHAKESPEARE, *(path.name for path in root.iterdir())])
        raise GptlabError(f"--data {given} does not exist, and matches no file.{hint}")
    in_no_run = (m for m in matches if not any(_is_run(root / up) for up in Path(m).parents[:-1]))
    return root, [root / match for match in in_no_run]


def _is_run(folder: Path) -> bool:
    is_study = (folder / "plan.json").exists() and (folder / ".lock").exists()
    return is_study or (folder / "data-files.json").exists()


def _is_binary(path: Path) -> bool:
    kind = (mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
    media = kind in ("image", "audio", "video", "font")
    return media or _suffix(path) in _BINARY or _is_hidden(path.name)


def _reading_order(path: PurePath) -> tuple[list[list[str | int]], str]:
    """The same on every system, with 2.txt before 10.txt."""
    parts = [re.split(r"(\d+)", unicodedata.normalize("NFC", p).casefold()) for p in path.parts]
    return [[int(bit) if i % 2 else bit for i, bit in enumerate(p)] for p in parts], str(path)


def _add_data_set(listing: Listing, given: str) -> None:
    import huggingface_hub

    owner, _, rest = given.removeprefix(HUB).partition("/")
    name, _, part = rest.partition("/")
    if not name:
        raise GptlabError(f"A data set is named {HUB}OWNER/NAME, not {given!r}.")
    repository = f"{owner}/{name}"
    with downloads.using_hub(given):
        info = huggingface_hub.HfApi().dataset_info(repository, timeout=downloads.TIMEOUT)
    everything = [file.rfilename for file in info.siblings or []]
    chosen = _data_files(everything, part.strip("/"))
    if not chosen:
        raise GptlabError(f"{given} has no data files that gptlab reads among: {some(everything)}.")

    def fetch(file: str) -> Path:
        with downloads.using_hub(f"{repository}/{file}"):
            return Path(
                huggingface_hub.hf_hub_download(
                    repository, file, repo_type="dataset", revision=info.sha
                )
            )

    for file in chosen:
        identity = functools.partial(fingerprint, repository, info.sha, file.as_posix())
        path = functools.cache(functools.partial(fetch, file.as_posix()))
        format = _FORMATS[_suffix(file)]
        listing.sources.append(Source(file.as_posix(), format, _is_gzipped(file), path, identity))
    listing.skipped.extend(sorted(set(everything) - {file.as_posix() for file in chosen}))


def _data_files(names: Sequence[str], part: str) -> list[PurePosixPath]:
    """The files under or matching `part`; of those, the training split's if it can be told."""
    files = [
        path
        for path in map(PurePosixPath, names)
        if _suffix(path) in _FORMATS
        and not re.search(r"(^|/)(\.|README|LICENSE|dataset_infos?\.json)|\.py$", str(path))
        and (not part or path.is_relative_to(part) or fnmatch.fnmatchcase(str(path), part))
    ]
    if all(_suffix(path) == ".bin" for path in files):
        return sorted(files, key=_reading_order)  # tokens bring their own split
    training = [path for path in files if re.search(r"(?<![a-z])train(?![a-z])", str(path).lower())]
    return sorted(training or files, key=_reading_order)
