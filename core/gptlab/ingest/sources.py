"""From what --data names to an ordered list of files."""

import fnmatch
import functools
import glob
import os
import re
import sysconfig
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Literal

from gptlab.config.schema import HUB, STDLIB, TINY_SHAKESPEARE, DataConfig
from gptlab.ingest import downloads, hub
from gptlab.support.errors import GptlabError, did_you_mean, short_list
from gptlab.support.files import file_hash, fingerprint, read_errors

COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd")
TOKEN_SUFFIXES = (".bin", ".npy")
_NOT_STDLIB_PROSE = re.compile(
    r"tests?|idle_test|(site|dist)-packages|encodings|pydoc_data|config-.*|_sysconfigdata.*"
)


@dataclass(frozen=True)
class Source:
    name: str
    """As messages show it: relative to what the user named, so it survives a move."""
    found: Literal["by name", "in a folder", "for the user"]
    """The last are the hub's and the built-in ones, which go by their extensions alone."""
    path: Callable[[], Path]
    """Downloads the file if it must."""
    identity: Callable[[], str]
    """Changes whenever the content does."""
    size: int | None = 0
    """As it is stored. None for what is not a file, such as a folder that was not entered."""
    member: Callable[[], IO[bytes]] | None = None
    """Opens it, if it lies in the archive at `path`."""
    allowance: int | None = None
    """Its share of the bytes to which that archive may expand."""
    format: str = ""
    split: str | None = None
    """If its name gives one."""

    @property
    def suffix(self) -> str:
        return suffix_of(PurePosixPath(self.name))

    @property
    def compression(self) -> str | None:
        last = PurePosixPath(self.name).suffix.lower()
        return last if last in COMPRESSIONS else None


def suffix_of(path: PurePath) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def find_files(config: DataConfig, suffixes: Collection[str]) -> list[Source]:
    """All of them, wanted or not. Of a data set on the hub, only those with `suffixes`."""
    if not config.data:
        raise GptlabError("This experiment trains on your own text. Name it with --data PATH.")
    files: list[Source] = []
    for given in config.data:
        if given == STDLIB:
            files += _standard_library()
        elif given == TINY_SHAKESPEARE:
            files.append(_local(downloads.tiny_shakespeare(), given, "for the user", "text"))
        elif given.startswith(HUB):
            files += _data_set(given, suffixes)
        else:
            with read_errors(Path(given)):
                files += _local_files(Path(given), is_alone=len(config.data) == 1)
    return files


def _local(
    path: Path,
    name: str,
    found: Literal["by name", "in a folder", "for the user"],
    format: str = "",
) -> Source:
    size = path.stat().st_size if path.is_file() else None
    return Source(name, found, lambda: path, lambda: file_hash(path), size, format=format)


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
    return [
        _local(root / name, name, "for the user", "text") for name in sorted(names, key=fingerprint)
    ]


def _walk(root: Path, prune: Callable[[Path], bool]) -> Iterator[Path]:
    """Every file under `root`, and every pruned folder in place of its content."""

    def refuse(error: OSError) -> None:
        raise GptlabError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(root, onerror=refuse):
        inner = (Path(folder, name) for name in folders)
        pruned = [path.name for path in inner if prune(path) or path.is_symlink()]
        folders[:] = [name for name in folders if name not in pruned]
        yield from (Path(folder, name) for name in [*names, *pruned])


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "__pycache__"))


def _local_files(given: Path, is_alone: bool) -> list[Source]:
    root, paths = _expand(given)
    # Files of one name in two folders must stay apart.
    prefix = "" if is_alone else f"{root.name}/"
    return [
        _local(
            path,
            prefix + path.relative_to(root).as_posix(),
            "in a folder" if root == given else "by name",
        )
        for path in sorted(paths, key=reading_order)
    ]


def _expand(given: Path) -> tuple[Path, list[Path]]:
    """The folder that names are relative to, and the paths. Our own runs are never text."""
    if given.is_dir():
        return given, list(_walk(given, lambda folder: is_hidden(folder.name) or _is_run(folder)))
    if given.exists():
        return given.parent, [given]
    root = next(parent for parent in given.parents if parent.is_dir())
    pattern = str(given.relative_to(root))
    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden)
    if not matches:
        hint = did_you_mean(pattern, [TINY_SHAKESPEARE, *(path.name for path in root.iterdir())])
        raise GptlabError(f"--data {given} does not exist, and matches no file.{hint}")
    in_no_run = (m for m in matches if not any(_is_run(root / up) for up in Path(m).parents[:-1]))
    return root, [root / match for match in in_no_run]


def _is_run(folder: Path) -> bool:
    # Windows removes a lock's file when it is released.
    has_begun = (folder / ".lock").exists() or (folder / "runs").is_dir()
    is_study = has_begun and (folder / "plan.json").exists()
    return is_study or (folder / "data-files.json").exists()


def reading_order(path: PurePath) -> tuple[list[list[str | int]], str]:
    """The same on every system, with 2.txt before 10.txt."""
    parts = [re.split(r"(\d+)", unicodedata.normalize("NFC", p).casefold()) for p in path.parts]
    return [[int(bit) if i % 2 else bit for i, bit in enumerate(p)] for p in parts], str(path)


def _data_set(given: str, suffixes: Collection[str]) -> list[Source]:
    commit, part = hub.data_set(given)
    chosen = _data_files(commit.files, part, suffixes)
    if not chosen:
        raise GptlabError(
            f"{given} has no data files that gptlab reads among: {short_list(commit.files)}."
        )

    def source(file: str, size: int | None) -> Source:
        path = functools.cache(functools.partial(commit.fetch, file))
        identity = functools.partial(fingerprint, commit.repository, commit.sha, file)
        return Source(file, "for the user", path, identity, size)

    others = sorted(set(commit.files) - set(chosen))
    return [*(source(file, 0) for file in chosen), *(source(file, None) for file in others)]


def _data_files(names: Sequence[str], part: str, suffixes: Collection[str]) -> list[str]:
    """The files under or matching `part`; of those, the training split's if it can be told."""
    files = [
        path
        for path in map(PurePosixPath, names)
        if suffix_of(path) in suffixes
        and not re.search(r"(^|/)(\.|README|LICENSE|dataset_infos?\.json)|\.py$", str(path))
        and (not part or path.is_relative_to(part) or fnmatch.fnmatchcase(str(path), part))
    ]
    training = [path for path in files if re.search(r"(?<![a-z])train(?![a-z])", str(path).lower())]
    if not training or all(suffix_of(path) in TOKEN_SUFFIXES for path in files):
        training = files  # tokens bring their own split
    return [*map(str, sorted(training, key=reading_order))]
