"""An idea's source: telling whether it has changed, and keeping a copy that will not."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gptlab import GptlabError
from gptlab.config import Origin
from gptlab.plugins import files_read_by, is_users_file, load_registry, origin_of, source_loaded_by
from gptlab.support import (
    atomic_write,
    code_tree,
    file_hash,
    fingerprint,
    parse_file,
    read_errors,
    source_fingerprint,
)
from gptlab_experiments.catalog import find_experiment, is_file, sets_experiment
from gptlab_experiments.study.parse_arms import is_change, parse_change, split_name

_MAX_COPIED_BYTES = 10**7
"""A larger data file, such as a teacher's weights, is linked to and not copied."""


@dataclass(frozen=True)
class Idea:
    """An arm as it was typed, and what is known of it without running its code."""

    spec: str
    name: str
    """The name to use until its experiment's is known."""
    key: str
    """A hash of its settings or its code. Comments, layout and its file's name do not count."""
    origin: Origin | None = None
    """The idea's file, with the neighbours that it imports."""
    plugins: tuple[Path, ...] = ()
    """The files of --plugin that offer a variant whose name it mentions."""

    @classmethod
    def read(cls, spec: str, plugins: Iterable[str]) -> "Idea":
        """Return the idea that `spec` names, or raise if there is no such file or experiment.

        `plugins` are the files of --plugin.
        """
        idea = cls._read_alone(spec)
        code = [code_tree(parse_file(file)) for file in idea.origin.files] if idea.origin else spec
        words = set(re.findall(r"[\w-]+", str(code)))
        named = [file for file in map(Path, plugins) if words & _variant_names(file)]
        key = fingerprint(idea.key, [*map(_hash, named)])
        return dataclasses.replace(idea, key=key, plugins=tuple(named))

    @classmethod
    def _read_alone(cls, spec: str) -> "Idea":
        """Return the idea that `spec` names, as if there were no --plugin."""
        name, typed = split_name(spec)
        arm = str(typed)
        if is_change(arm):
            return cls(spec, name or arm, fingerprint(parse_change(arm)))
        if not is_file(arm):
            return cls(spec, name or find_experiment(arm).name, fingerprint(arm))
        path = Path(arm).expanduser().resolve()
        with read_errors(path):
            if not path.is_file():
                raise GptlabError(f"{arm} does not exist, or is not a file.")
            origin = origin_of("file", path.name, None, path)
        return cls(spec, name or path.stem, fingerprint([*map(_hash, origin.files)]), origin)

    @property
    def file(self) -> Path | None:
        """The path of its .py file, if it is one."""
        return self.origin.path if self.origin else None

    @property
    def is_plain_plugin(self) -> bool:
        """Whether its file offers variants through the hook, and sets no experiment."""
        if not (self.origin and self.file):
            return False
        return b"gptlab_variants" in self.origin.contents[self.file] and not sets_experiment(
            self.file
        )

    def hash_dependencies(self, files: Iterable[Path]) -> dict[str, str]:
        """Hash the `files` that its key does not cover, by their paths from its own folder."""
        covered = {*(self.origin.files if self.origin else ()), *self.plugins}
        return {self._relative(file): _hash(file) for file in files if file not in covered}

    def has_dependencies(self, hashes: Mapping[str, str]) -> bool:
        """Return whether the files that `hash_dependencies` once hashed are unchanged."""
        files = {self._folder / path: old for path, old in hashes.items()}
        return all(file.is_file() and _hash(file) == old for file, old in files.items())

    def _relative(self, file: Path) -> str:
        """Return a file's path from the idea's folder, unless it is on another drive."""
        is_near = file.anchor == self._folder.anchor
        return os.path.relpath(file, self._folder) if is_near else str(file)

    @property
    def _folder(self) -> Path:
        return self.file.parent if self.file else Path.cwd()


def _variant_names(plugin: Path) -> set[str]:
    """Return the names of the variants that a plugin file offers."""
    registry = load_registry([plugin])
    return {variant.name for variant in registry if registry.origin(variant).kind == "file"}


def _hash(file: Path) -> str:
    """Hash the code of a valid Python file, or all the bytes of any other."""
    with read_errors(file):
        is_code = is_file(file.name) and parse_file(file).body
        return source_fingerprint([file]) if is_code else file_hash(file)


def loaded_files(origin: Origin) -> list[Path]:
    """Return a plugin's own files, the modules that it has loaded and the data that it has read."""
    data = (file for file in files_read_by(origin) if is_users_file(str(file)))
    return [*dict.fromkeys([*origin.files, *source_loaded_by(origin), *map(Path.resolve, data)])]


def copy_source(origins: Iterable[Origin], folder: Path) -> dict[Path, Path]:
    """Copy plugins' modules as they were loaded, and the data files near them, into `folder`.

    The files keep their places relative to each other. Returns each one's copy, by its path.
    """
    origins = list(origins)
    loaded = {file: text for origin in origins for file, text in source_loaded_by(origin).items()}
    modules = [file for file in loaded if file.anchor == next(iter(loaded)).anchor]
    if not modules:
        return {}
    files = [file for origin in origins for file in loaded_files(origin)]
    # A file that is read from elsewhere in the project may have been found through `__file__`.
    in_project = (
        f for f in files if f.is_relative_to(Path.cwd()) and f.anchor == modules[0].anchor
    )
    root = Path(os.path.commonpath([file.parent for file in (*modules, *in_project)]))
    copies = {file: folder / file.relative_to(root) for file in files if file.is_relative_to(root)}
    for file, copy in copies.items():
        if file in loaded or file.stat().st_size <= _MAX_COPIED_BYTES:
            with atomic_write(copy) as partial:
                partial.write_bytes(loaded[file] if file in loaded else file.read_bytes())
        else:
            with suppress(OSError):  # Windows may allow no links, and the idea then says so itself
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.symlink_to(file)
    return copies
