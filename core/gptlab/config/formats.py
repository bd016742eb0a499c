"""A way to read one kind of file, which a plugin can offer as it offers a variant."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gptlab.support.errors import GptlabError

Document = str | Iterable[str] | None
"""Whole, or in pieces if it may be larger than memory. None counts a record with no text."""


@dataclass(frozen=True)
class Format:
    """`read` takes a `DataFile` and yields its documents. `--format` knows it by `name`."""

    name: str
    suffixes: Sequence[str]
    read: Callable[[Any], Iterable[Document]]

    def __post_init__(self) -> None:
        suffixes = [self.suffixes] if isinstance(self.suffixes, str) else self.suffixes
        object.__setattr__(self, "suffixes", tuple(suffix.lower() for suffix in suffixes))
        for suffix in self.suffixes:
            if not re.fullmatch(r"\.[^.]+", suffix):
                raise GptlabError(
                    f"Format {self.name} has the suffix {suffix!r}. Give a file name's last "
                    "extension with its dot, such as '.srt'."
                )
