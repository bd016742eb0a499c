"""Turning the values of --data into an ordered list of files."""

import fnmatch
import functools
import glob
import os
import re
import sysconfig
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Literal

from gptlab.config.formats import PLAIN_TEXT
from gptlab.config.schema import HUB, STDLIB, TINY_SHAKESPEARE, DataConfig
from gptlab.ingest import hub
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, did_you_mean, short_list
from gptlab.support.files import file_hash, fingerprint, read_errors

COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd")
TOKEN_SUFFIXES = (".bin", ".npy")
_SKIPPED_IN_STDLIB = re.compile(
    r"tests?|idle_test|(site|dist)-packages|encodings|pydoc_data|config-.*|_sysconfigdata.*"
)

HowFound = Literal["by name", "in a folder", "by gptlab"]


@dataclass(frozen=True)
class Source:
    """One file that --data names: on disk, in a zip archive, or on the Hugging Face hub."""

    name: str
    """The name in messages. It is relative to what the user named, so it survives a move."""
    found: HowFound
    """gptlab finds the files of hub and built-in data sets, and trusts their extensions."""
    path: Callable[[], Path]
    """Returns the file's path on disk, downloading it first if necessary."""
    content_hash: Callable[[], str]
    """Returns a hash that changes whenever the content does."""
    size: int | None = 0
    """The bytes as stored. None for what is not a file, such as a folder that was not entered."""
    member: Callable[[], IO[bytes]] | None = None
    """Opens the file, if it is a member of the archive at `path`."""
    share_of_archive: float | None = None
    """A member's part of its archive's stored bytes, in proportion to its size."""
    format: str = ""
    split: str | None = None
    """The split that the file's name assigns it to, if any."""
    data_index: int = 0
    """Which of the values of --data it was found under."""

    @property
    def suffix(self) -> str:
        """The file's extension in lower case, ignoring compression: .csv for a.CSV.gz."""
        return content_suffix(PurePosixPath(self.name))

    @property
    def compression(self) -> str | None:
        """The extension of the file's compression, such as .gz, or None if it has none."""
        last = PurePosixPath(self.name).suffix.lower()
        return last if last in COMPRESSIONS else None


def content_suffix(path: PurePath) -> str:
    """Return a path's extension in lower case, ignoring compression: .csv for a.CSV.gz."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def find_files(config: DataConfig, suffixes: Collection[str]) -> list[Source]:
    """Return every file that --data names, in reading order, before any are filtered out.

    In a data set on the hub, only files with one of `suffixes` can be read.
    """
    if not config.data:
        raise GptlabError("This experiment trains on your own text. Name it with --data PATH.")
    files: list[Source] = []
    for index, name in enumerate(config.data):
        if name == STDLIB:
            found = _find_stdlib_files()
        elif name == TINY_SHAKESPEARE:
            found = [_local_source(hub.download_tiny_shakespeare(), name, "by gptlab", PLAIN_TEXT)]
        elif name.startswith(HUB):
            found = _find_hub_files(name, suffixes)
        else:
            with read_errors(Path(name)):
                found = _find_local_files(Path(name), prefix_folder=len(config.data) > 1)
        files += [replace(file, data_index=index) for file in found]
    return files


def sum_by_path(config: DataConfig, counts: Iterable[tuple[Source, int]]) -> list[int]:
    """Add up a count of each file into one for each value of --data."""
    totals = [0] * len(config.data or ())
    for source, count in counts:
        totals[source.data_index] += count
    return totals


def _local_source(path: Path, name: str, found: HowFound, format: str = "") -> Source:
    """Return the Source for a path on disk, which messages call `name`."""
    size = path.stat().st_size if path.is_file() else None
    return Source(name, found, lambda: path, lambda: file_hash(path), size, format=format)


def _find_stdlib_files() -> list[Source]:
    """Return the modules of Python's standard library, without tests and generated files."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = _walk(root, lambda folder: bool(_SKIPPED_IN_STDLIB.fullmatch(folder.name)))
    names = [
        path.relative_to(root).as_posix()
        for path in paths
        if path.suffix == ".py"
        and not _SKIPPED_IN_STDLIB.fullmatch(path.name)
        and path.stat().st_size
    ]
    # Shuffled by hash, so that the validation split is not just the end of the alphabet.
    names.sort(key=fingerprint)
    return [_local_source(root / name, name, "by gptlab", PLAIN_TEXT) for name in names]


def _walk(root: Path, prune: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield every file under `root`. A linked or pruned folder is yielded but not entered."""

    def raise_read_error(error: OSError) -> None:
        """Raise an error that names the folder which could not be listed."""
        raise GptlabError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, subfolders, names in os.walk(root, onerror=raise_read_error):
        paths = [Path(folder, name) for name in subfolders]
        pruned = [path.name for path in paths if prune(path) or path.is_symlink()]
        subfolders[:] = [name for name in subfolders if name not in pruned]
        yield from (Path(folder, name) for name in [*names, *pruned])


def is_hidden(name: str) -> bool:
    """Return whether a name is that of a hidden file, an editor's lock or a system's folder."""
    return name.startswith((".", "~$", "__MACOSX", "__pycache__"))


def _find_local_files(target: Path, prefix_folder: bool) -> list[Source]:
    """Return the files that `target`, a file, folder or glob, names, in reading order.

    `prefix_folder` starts their names with their folder's, to tell apart files in two folders.
    """
    root, paths = _expand_path(target)
    prefix = f"{root.name}/" if prefix_folder else ""
    found: HowFound = "in a folder" if root == target else "by name"
    return [
        _local_source(path, prefix + path.relative_to(root).as_posix(), found)
        for path in sorted(paths, key=natural_sort_key)
    ]


def _expand_path(target: Path) -> tuple[Path, list[Path]]:
    """Expand a file, folder or glob into (root folder, paths), skipping gptlab's output folders."""
    if target.is_dir():
        paths = _walk(target, lambda folder: is_hidden(folder.name) or _is_output_folder(folder))
        return target, list(paths)
    if target.exists():
        return target.parent, [target]
    root = next(parent for parent in target.parents if parent.is_dir())
    pattern = str(target.relative_to(root))
    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden)
    if not matches:
        hint = did_you_mean(pattern, [TINY_SHAKESPEARE, *(path.name for path in root.iterdir())])
        raise GptlabError(f"--data {target} does not exist, and matches no file.{hint}")
    return root, [
        root / match
        for match in matches
        if not any(_is_output_folder(root / parent) for parent in Path(match).parents[:-1])
    ]


def _is_output_folder(folder: Path) -> bool:
    """Return whether gptlab wrote a run or a study to this folder."""
    # Windows removes a lock's file when the lock is released.
    has_started = (folder / ".lock").exists() or (folder / "runs").is_dir()
    is_study = has_started and (folder / "plan.json").exists()
    return is_study or (folder / "data-files.json").exists()


def natural_sort_key(path: PurePath) -> tuple[list[list[str | int]], str]:
    """Return a sort key that puts 2.txt before 10.txt, and is the same on every system."""
    key = []
    for part in path.parts:
        pieces = re.split(r"(\d+)", unicodedata.normalize("NFC", part).casefold())
        key.append([int(piece) if index % 2 else piece for index, piece in enumerate(pieces)])
    return key, str(path)


def _find_hub_files(name: str, suffixes: Collection[str]) -> list[Source]:
    """Return the files of a data set on the hub, without downloading them.

    Those that are not its training data have the size None, so that they are skipped.
    """
    commit, subset = hub.resolve_data_set(name)
    selected = select_training_files(commit.files, subset, suffixes)
    if not selected:
        raise GptlabError(
            f"{name} has no data files that gptlab reads among: {short_list(commit.files)}."
        )

    @functools.cache  # so that it is said once
    def announce() -> None:
        """Say how much may be downloaded."""
        note(
            f"Downloading {hub.unpinned(name)} as it is read: {len(selected):,} "
            f"file{'s' * (len(selected) > 1)}{commit.describe_size(selected)}."
        )

    def download(file: str) -> Path:
        """Return the local path of one of the selected files."""
        if not commit.is_downloaded(file):
            announce()
        return commit.download(file)

    others = sorted(set(commit.files) - set(selected))
    sizes = dict.fromkeys(selected, 0) | dict.fromkeys(others, None)
    return [
        Source(
            file,
            "by gptlab",
            path=functools.cache(functools.partial(download, file)),
            content_hash=functools.partial(fingerprint, commit.repository, commit.sha, file),
            size=size,
        )
        for file, size in sizes.items()
    ]


def select_training_files(
    names: Sequence[str], subset: str, suffixes: Collection[str]
) -> list[str]:
    """Return a hub data set's data files that are under, or match, the folder or glob `subset`.

    If some have "train" in their path, only those are returned.
    """
    files = [
        path
        for path in map(PurePosixPath, names)
        if content_suffix(path) in suffixes
        and not re.search(r"(^|/)(\.|README|LICENSE|dataset_infos?\.json)|\.py$", str(path))
        and (not subset or path.is_relative_to(subset) or fnmatch.fnmatchcase(str(path), subset))
    ]
    training = [path for path in files if re.search(r"(?<![a-z])train(?![a-z])", str(path).lower())]
    # Token files cannot be split afterwards, so their validation files are needed too.
    if not training or all(content_suffix(path) in TOKEN_SUFFIXES for path in files):
        training = files
    return [str(path) for path in sorted(training, key=natural_sort_key)]
