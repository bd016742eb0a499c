"""A file as its reader sees it: bytes, characters, lines, and the text in its records."""

import codecs
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import webencodings

from gptlab.ingest.fields import Fields
from gptlab.ingest.sources import Source
from gptlab.ingest.unpacking import blocks, check_record
from gptlab.support.errors import GptlabError


def find_encoding(label: str | None) -> Any:
    """By its web label (shift_jis) or its Python name (cp932)."""
    label = label or "utf-8"
    try:
        encoding = webencodings.lookup(label) or webencodings.Encoding(label, codecs.lookup(label))
        "".encode(encoding.codec_info.name)  # refuses codecs that are not for text, such as zip
    except LookupError:
        raise GptlabError(
            f"Unknown --encoding {label!r}. Try utf-8, shift_jis, euc-jp, gbk, big5 or latin1."
        ) from None
    return encoding


class DataFile:
    """What a `Format` reads. Any compression is undone, and --encoding is applied."""

    def __init__(self, source: Source, encoding: str | None, search: Fields, alone: bool) -> None:
        self.name = source.name
        self.fields = tuple(search.wanted)
        """Each --field."""
        self._source, self._encoding, self._search, self._alone = source, encoding, search, alone
        self._line: int | None = None

    @property
    def _place(self) -> str:
        return f"{self.name}, line {self._line}," if self._line else self.name

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Its bytes, in a file that can seek."""
        is_packed = self._source.compression or self._source.member
        with tempfile.TemporaryFile() if is_packed else self._source.path().open("rb") as file:
            if is_packed:
                file.writelines(blocks(self._source))
                file.seek(0)
            yield file

    def text(self) -> str:
        """All of it, up to the limit of one record."""
        pieces, length = [], 0
        for piece in self._characters():
            pieces.append(piece)
            check_record(self.name, length := length + len(piece))
        return "".join(pieces)

    def lines(self) -> Iterator[str]:
        """One at a time, each ending in \\n."""
        unfinished: list[str] = []
        length, self._line = 0, 1
        for text in self._characters():
            *ends, rest = text.split("\n")
            for end in ends:
                yield "".join([*unfinished, end, "\n"])
                unfinished, length, self._line = [], 0, self._line + 1
            unfinished.append(rest)
            check_record(self._place, length := length + len(rest))
        if length:
            yield "".join([*unfinished, "\n"])

    def pick(self, records: Iterable[Any]) -> Iterator[str | None]:
        """A document for each record, which is made of dicts and lists: the text of its --field."""
        return self._search.pick(self.name, records)

    def _characters(self) -> Iterator[str]:
        """With \\n for every line ending. A byte-order mark outranks --encoding."""
        encoding = find_encoding(self._encoding)
        decoder = webencodings.IncrementalDecoder(encoding, errors="strict")
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        try:
            for block in itertools.chain(blocks(self._source), [b""]):
                text = newlines.decode(decoder.decode(block, final=not block), final=not block)
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise GptlabError(
                        f"{self.name}, line {line}, has a NUL character, so it is not text in "
                        f"{encoding.name}. Remove the file, unless it is UTF-16."
                        + self._remedy("utf-16le")
                    )
                line += text.count("\n")
                yield text
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise GptlabError(
                f"{self.name}, line {line}, is not valid {error.encoding} "
                f"(byte 0x{error.object[error.start]:02x})."
                + self._remedy("windows-1252", "shift_jis")
            ) from error

    def _remedy(self, *likely: str) -> str:
        flags = " or ".join(f"--encoding {name}" for name in likely)
        if self._alone:
            return f" Save it as UTF-8, or name its encoding, such as {flags}."
        return (
            "\n--encoding applies to every file, so if the others are "
            f"{self._encoding or 'UTF-8'}, convert this one to that, with an editor or iconv. "
            f"Only if they all share its encoding, name it, such as {flags}."
        )
