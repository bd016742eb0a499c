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

from gptlab.config import HUB, STDLIB, TINY_SHAKESPEARE, DataConfig
from gptlab.data import downloads
from gptlab.errors import GptlabError, some, suggestion
from gptlab.files import file_hash, fingerprint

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
            _add_local(listing, given, config)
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
    files = _walk(root, lambda name: bool(_NOT_STDLIB_PROSE.fullmatch(name)))
    names = [
        path.relative_to(root).as_posix()
        for path in files
        if path.suffix == ".py"
        and not _NOT_STDLIB_PROSE.fullmatch(path.name)
        and path.stat().st_size
    ]
    # Shuffled, so that the validation split is not just the end of the alphabet.
    return [_local(root / name, name, "text") for name in sorted(names, key=fingerprint)]


def _walk(root: Path, prune: Callable[[str], bool]) -> Iterator[Path]:
    """Every file under `root`, and every pruned folder in place of its content."""

    def refuse(error: OSError) -> None:
        raise GptlabError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(root, onerror=refuse):
        pruned = [name for name in folders if prune(name) or Path(folder, name).is_symlink()]
        folders[:] = [name for name in folders if name not in pruned]
        yield from (Path(folder, name) for name in [*names, *pruned])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "__pycache__"))


def _add_local(listing: Listing, given: str, config: DataConfig) -> None:
    root = Path(given)
    searched = root.is_dir()
    if searched:
        paths = list(_walk(root, _is_hidden))
    elif root.exists():
        paths, root = [root], root.parent
    else:
        root = next(parent for parent in root.parents if parent.is_dir())
        pattern = str(Path(given).relative_to(root))
        matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden)
        if not matches:
            hint = suggestion(pattern, [TINY_SHAKESPEARE, *(p.name for p in root.iterdir())])
            raise GptlabError(f"--data {given} does not exist, and matches no file.{hint}")
        paths = [root / match for match in matches]
    for path in sorted(paths, key=_reading_order):
        name = path.relative_to(root).as_posix()
        format = _FORMATS.get(_suffix(path))
        if not searched and format is None and not _is_binary(path):
            format = "text"
        # A stray .json beside prose is a settings file more often than a corpus.
        stray = searched and (
            _is_hidden(path.name) or (_suffix(path) == ".json" and not config.field)
        )
        if format is None or stray or not path.is_file():
            listing.skipped.append(name)
        else:
            listing.sources.append(_local(path, name, format))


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
