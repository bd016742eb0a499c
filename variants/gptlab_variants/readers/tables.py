"""The reader of CSV and TSV as spreadsheets save them: any delimiter, perhaps a title on top."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gptlab import DataFile, GptlabError

_NO_DELIMITER = "\x1f"
"""A character that no text holds. It reads a single column, whose commas may be unquoted."""
_HEAD_LINES = 200
"""The delimiter and the header are chosen from this many lines."""


class Header(NamedTuple):
    """A table's delimiter, the index of its header row, and its column names."""

    delimiter: str
    row: int
    names: list[str]


def looks_like_table(head: str, fields: Sequence[str], strict: bool) -> bool:
    """Return whether `head`, the start of a file, has a header row above delimited rows.

    A header that names one of `fields` is enough. Otherwise `strict` accepts only a tab-separated
    table of three or more columns.
    """
    lines = [line for line in head.splitlines(keepends=True) if line.endswith("\n")]
    if strict and not fields and "\t" not in "".join(lines[:5]):
        return False
    header = _find_header(lines, fields)
    if header is None or len(header.names) < 2:
        return False
    if {field.casefold() for field in fields} & {name.casefold() for name in header.names}:
        return True
    width = len(header.names)
    if strict and (header.delimiter != "\t" or width < 3 or not all(header.names)):
        return False
    # Lines of verse may have one comma each, but they do not follow a row of short names.
    if f"{header.delimiter} " in lines[header.row]:
        max_words = 1
    elif width == 2:
        max_words = 2
    else:
        max_words = 4
    short_name = rf"([^\W\d][\w.-]*( [\w()]+){{0,{max_words - 1}}})?"
    if not all(re.fullmatch(short_name, name) for name in header.names):
        return False
    body = [line for line in lines[header.row + 1 :] if line.strip()]
    full_rows = sum(line.count(header.delimiter) >= width - 1 for line in body)
    return full_rows >= max(2, len(body) / 3)


def read_table(
    file: DataFile, quoted: bool = True, check_quotes: bool = True
) -> Iterator[str | None]:
    """Yield the text of --field in each row. If `quoted` is false, quotes are ordinary text.

    With `check_quotes`, a tab-separated file is refused if its quotes may be ordinary text.
    """
    # The csv module has one limit for the whole process, so it is restored afterwards.
    previous_limit = csv.field_size_limit(file.max_record_size)
    try:
        head = list(itertools.islice(file.lines(), _HEAD_LINES))
        header = _find_header(head, file.fields, quoted)
        if header is None:
            return
        columns = _find_columns(file, header)
        file.report_fields("column", [name for name in header.names if name], found=columns)
        if columns:
            yield from file.pick(_read_records(file, header, columns, quoted, check_quotes))
    finally:
        csv.field_size_limit(previous_limit)


def _parse_rows(
    lines: Iterable[str], delimiter: str, quoted: bool, strict: bool
) -> Iterator[list[str]]:
    """Return a csv.reader over `lines`. With `strict`, it raises on unbalanced quotes."""
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _normalize(name: str) -> str:
    """Return a column's name in lower case, without extra white space or a byte-order mark."""
    return " ".join(name.removeprefix("\ufeff").split()).casefold()


def _has_text(cells: Iterable[str]) -> bool:
    """Return whether any of the cells holds more than white space."""
    return any(cell.strip() for cell in cells)


def _find_header(lines: list[str], fields: Sequence[str], quoted: bool = True) -> Header | None:
    """Guess the delimiter and the header row from a table's first lines. None if they are blank.

    The best row names the most `fields`. Ties go to the row whose width best fits the other rows,
    and then to the earliest.
    """
    wanted = {_normalize(field) for field in fields}
    scored = []
    for delimiter in (_NO_DELIMITER, "\t", ";", ",", "|"):
        rows = []
        with suppress(csv.Error):  # reading the records reports it, with its line
            rows = list(_parse_rows(lines, delimiter, quoted, strict=False))
        filled = [(index, row) for index, row in enumerate(rows) if _has_text(row)]
        widths = Counter(len(row) for _, row in filled)
        for index, row in filled[:20]:
            names = [name.strip() for name in row]
            matches = len(wanted & {_normalize(name) for name in names})
            # A title may be padded to the table's width, but most of its cells are empty.
            is_full = sum(bool(name) for name in names) >= max(2, len(row) / 2)
            is_plausible = matches > 0 or widths[len(row)] > max(1, len(filled) / 3)
            has_other_delimiter = any(re.search("[;\t\n]", name) for name in names)
            fits = is_full and is_plausible and not has_other_delimiter
            cells_that_fit = widths[len(row)] * len(row) if fits else 0
            matches_among_columns = matches > 0 and len(row) > 1
            score = (matches, cells_that_fit, matches_among_columns, -index)
            scored.append((score, Header(delimiter, index, names)))
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def _find_columns(file: DataFile, header: Header) -> dict[str, int]:
    """Return the column index of each --field that the header has, preferring an exact match."""
    columns = {}
    for field in file.fields:
        matches = [i for i, name in enumerate(header.names) if name == field]
        if not matches:
            normalized = _normalize(field)
            matches = [i for i, name in enumerate(header.names) if _normalize(name) == normalized]
        if len(matches) > 1:
            raise GptlabError(
                f"{file.name} has {len(matches)} columns called {field!r}. Rename one."
            )
        if matches:
            columns[field] = matches[0]
    return columns


def _read_records(
    file: DataFile, header: Header, columns: dict[str, int], quoted: bool, check_quotes: bool
) -> Iterator[dict[str, str]]:
    """Yield each data row as a dict of its cells in `columns`, which maps a field to its index."""
    names = [_normalize(name) for name in header.names]
    first_line = 1  # of the current row, which may span several
    may_be_unquoted = check_quotes and header.delimiter == "\t"
    try:
        rows = _parse_rows(file.lines(), header.delimiter, quoted, strict=True)
        for index, row in enumerate(rows):
            if may_be_unquoted and _swallows_cells(row, len(names)):
                raise GptlabError(
                    f"{file.name} has quotes, from line {first_line}, around what look like other "
                    "cells or rows. Pass --format unquoted-csv if the quotes in this file are "
                    "ordinary text, or --format quoted-csv if they do enclose one cell."
                )
            if index > header.row and _has_text(row):
                if len(row) > len(names) and _has_text(row[len(names) :]):
                    raise GptlabError(
                        f"{file.name}, line {first_line}, has {len(row)} cells under a header of "
                        f"{len(names)}. Put double quotes around a cell that holds "
                        f"{header.delimiter!r}, or give the header a name for every column."
                    )
                if not _repeats_header(row, names):
                    yield {field: row[i].strip() for field, i in columns.items() if i < len(row)}
            first_line = (file.line or 0) + 1
    except csv.Error as error:
        raise GptlabError(
            f"{file.name} has a row, from line {first_line}, whose quotes do not pair up "
            f"({error}). Fix the row, or pass --format unquoted-csv if the quotes in this file "
            "are ordinary text."
        ) from error


def _swallows_cells(row: list[str], width: int) -> bool:
    """Return whether a row's quoted cells, read as ordinary text, would give rows of `width`."""
    # Much TSV has no quoting, so that one line can open a quotation and a later one close it.
    text = "\t".join(row)
    if text.count("\t") < len(row):  # no cell holds a tab
        return False
    lines = [line for line in text.split("\n") if line.strip()]
    # A line that starts with a tab is likelier to be indented code than a row.
    full_rows = sum(line.count("\t") == width - 1 and line[0] != "\t" for line in lines)
    return 2 * full_rows > len(lines)


def _repeats_header(row: list[str], names: list[str]) -> bool:
    """Return whether `row` equals the normalized header `names`, as in concatenated tables."""
    # The first cell alone rules out nearly every row, at a fraction of the cost.
    return _normalize(row[0]) == names[0] and [_normalize(cell) for cell in row] == names
