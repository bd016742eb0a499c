"""CSV and TSV as spreadsheets save them: with any delimiter, and a title above the header."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gptlab.ingest.decoding import DataFile
from gptlab.ingest.unpacking import RECORD_LIMIT
from gptlab.support.errors import GptlabError

_ONE_COLUMN = "\x1f"
"""A delimiter that no text holds, since a lone column's commas may be unquoted."""
_TOP_LINES = 200


class Header(NamedTuple):
    delimiter: str
    row: int
    names: list[str]


def read_table(file: DataFile, quoted: bool = True) -> Iterator[str | None]:
    limit = csv.field_size_limit(RECORD_LIMIT)  # which the csv module keeps for the whole process
    try:
        top = [*itertools.islice(file.lines(), _TOP_LINES)]
        if not (header := find_header(top, file.fields, quoted)):
            return
        file._search.meet(file.name, "column", filter(None, header.names))
        if not file.fields:
            raise file._search.refusal()
        if columns := _columns(file, header):
            file._search.seen.update(columns)
            yield from file.pick(_records(file, header, columns, quoted))
    finally:
        csv.field_size_limit(limit)


def _rows(lines: Iterable[str], delimiter: str, quoted: bool, strict: bool) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _plain(name: str) -> str:
    return " ".join(name.removeprefix("\ufeff").split()).casefold()


def find_header(top: list[str], fields: Sequence[str], quoted: bool = True) -> Header | None:
    """The row that names most `fields`, and that best fits the rows beneath it. Then the first."""
    wanted, scored = set(map(_plain, fields)), []
    for delimiter in (_ONE_COLUMN, "\t", ";", ",", "|"):
        rows = []
        with suppress(csv.Error):  # the real reading will say where
            rows = [*_rows(top, delimiter, quoted, strict=False)]
        filled = [(index, row) for index, row in enumerate(rows) if any(map(str.strip, row))]
        widths = Counter(len(row) for _, row in filled)
        for index, row in filled[:20]:
            names = [name.strip() for name in row]
            named = len(wanted.intersection(map(_plain, names)))
            # A title may be padded to the table's width, but most of its cells are empty.
            is_full = sum(map(bool, names)) >= max(2, len(row) / 2)
            is_usual = named or widths[len(row)] > max(1, len(filled) / 3)
            fit = widths[len(row)] * len(row) if is_full and is_usual else 0
            is_split = bool(named) and len(row) > 1
            are_names = not any(re.search("[;\t\n]", name) for name in names)
            scored.append(
                ((named, fit * are_names, is_split, -index), Header(delimiter, index, names))
            )
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def _columns(file: DataFile, header: Header) -> dict[str, int]:
    columns = {}
    for field in file.fields:
        exact = [index for index, name in enumerate(header.names) if name == field]
        alike = [index for index, name in enumerate(header.names) if _plain(name) == _plain(field)]
        if len(found := exact or alike) > 1:
            raise GptlabError(f"{file.name} has {len(found)} columns called {field!r}. Rename one.")
        if found:
            columns[field] = found[0]
    return columns


def _records(
    file: DataFile, header: Header, columns: dict[str, int], quoted: bool
) -> Iterator[dict[str, str]]:
    start, names = 1, [*map(_plain, header.names)]
    try:
        for index, row in enumerate(_rows(file.lines(), header.delimiter, quoted, strict=True)):
            is_data = index > header.row and any(map(str.strip, row))
            if is_data and any(map(str.strip, row[len(names) :])):
                raise GptlabError(
                    f"{file.name}, line {start}, has {len(row)} cells under a header of "
                    f"{len(names)}. Put double quotes around a cell that holds "
                    f"{header.delimiter!r}, or give the header a name for every column."
                )
            # Tables that were joined end to end repeat their header.
            if is_data and not (_plain(row[0]) == names[0] and [*map(_plain, row)] == names):
                yield {field: row[at].strip() for field, at in columns.items() if at < len(row)}
            start = (file._line or 0) + 1
    except csv.Error as error:
        raise GptlabError(
            f"{file.name} has a row, from line {start}, whose quotes do not pair up ({error}). "
            "Mend it there, or pass --format unquoted-csv if quotes in this file are only text."
        ) from error
