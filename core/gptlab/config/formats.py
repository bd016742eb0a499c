"""A file format, which a plugin offers in the same way as a variant."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gptlab.support.errors import GptlabError

Document = str | Iterable[str] | None
"""A document's text: whole, or in chunks if it may not fit in memory. None is an empty record."""

PLAIN_TEXT = "text"
"""The name of the format that reads a file when no other format claims it."""


@dataclass(frozen=True)
class Format:
    """A way to read one kind of file as documents of text.

    `name` is its value for --format, and `suffixes` are the file extensions that it reads.
    `read` takes a `DataFile` and yields the file's documents.
    """

    name: str
    suffixes: Sequence[str]
    read: Callable[[Any], Iterable[Document]]
    detect: Callable[[str, Sequence[str], bool], bool] | None = None
    """Recognises a file of this format by its content, when its extension is unknown or .txt.

    It is called as `detect(head, fields, strict)`. `head` is the text of the file's first 8 kB,
    without leading white space, and `fields` are the values of --field. `strict` is true for a
    .txt file, which should be claimed only if it cannot be prose. The format that was registered
    last is asked first. None is asked about a file that is recognisably binary, mail or YAML, or
    of another kind that gptlab rejects. Such a file needs one of `suffixes`, or --format.
    """
    has_fields: bool = True
    """False if --field means nothing for such files. It is rejected if that holds for them all."""

    def __post_init__(self) -> None:
        """Make `suffixes` a tuple in lower case, and raise if one is not a file extension."""
        suffixes = [self.suffixes] if isinstance(self.suffixes, str) else self.suffixes
        object.__setattr__(self, "suffixes", tuple(suffix.lower() for suffix in suffixes))
        for suffix in self.suffixes:
            if not re.fullmatch(r"\.[^.]+", suffix):
                raise GptlabError(
                    f"Format {self.name} has the suffix {suffix!r}. Give a file name's last "
                    "extension with its dot, such as '.srt'."
                )
