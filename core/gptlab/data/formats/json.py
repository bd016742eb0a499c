"""JSON in any layout: a value on each line, an array, or an object that holds the records."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gptlab.data.decoding import DataFile
from gptlab.data.unpacking import check_record
from gptlab.support.errors import GptlabError

_WHOLE = 8 * 10**6
"""Characters up to which a file is parsed at once. Its objects take several times as much."""
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile("[\\s\ufeff]*")  # files joined with `cat` keep their byte-order marks


def read_json(file: DataFile) -> Iterator[str | None]:
    try:
        yield from file.pick(_records(file))
    except RecursionError:
        raise GptlabError(f"{file._place} is nested too deeply to be read.") from None


def _records(file: DataFile) -> Iterable[Any]:
    head, is_whole = "", True
    for piece in file._characters():
        if len(head := head + piece) > _WHOLE:
            is_whole = False
            break
    if _is_one_a_line(head):
        return (value for line in file.lines() for value in _values(file, line))
    if not is_whole:
        return _conversations_whole(_streamed(file))
    file._line = None if "\n" in head.rstrip() else 1
    values = [*_values(file, head)]
    return values if len(values) != 1 else _conversations_whole(_within(values[0], file.fields))


def _is_one_a_line(head: str) -> bool:
    first, _, rest = head.lstrip().partition("\n")
    if not rest.strip():
        return False
    try:
        _DECODER.decode(first)
    except ValueError:
        return False
    return True


def _values(file: DataFile, text: str) -> Iterator[Any]:
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise GptlabError(
                f"{file.name}, line {file._line or error.lineno}, is not valid JSON at column "
                f"{error.colno}: {error.msg}. Mend it there."
            ) from error
        yield value


def _within(value: Any, fields: Sequence[str]) -> list[Any]:
    """The records of a file that is one value: those of its outermost lists, or itself."""
    if isinstance(value, list):
        return value
    if not (isinstance(value, dict) and _has(value, fields)) or value.keys() & fields:
        return [value]
    return [each for v in value.values() if _has(v, fields) for each in _within(v, fields)]


def _has(value: Any, fields: Sequence[str]) -> bool:
    if isinstance(value, dict):
        return bool(value.keys() & fields) or _has([*value.values()], fields)
    return isinstance(value, list) and any(_has(item, fields) for item in value)


def _conversations_whole(records: Iterable[Any]) -> Iterator[Any]:
    """A file may be a single conversation, whose turns are not documents of their own."""

    def is_turn(record: Any) -> bool:
        keys = record.keys() if isinstance(record, dict) else set()
        return keys >= {"role", "content"} or keys >= {"role", "parts"} or keys >= {"from", "value"}

    for are_turns, run in itertools.groupby(records, is_turn):
        if are_turns:
            yield [*run]
        else:
            yield from run


def _streamed(file: DataFile) -> Iterator[Any]:
    """As `_within` would give them, from a file too large to hold."""
    import ijson

    def fed(parse: Any, *arguments: Any) -> Iterator[Any]:
        found, held, line = ijson.sendable_list(), 0, 1
        parser = parse(found, *arguments, multiple_values=True)
        try:
            for piece in file._characters():
                parser.send(piece.encode()) if piece else None
                held, line = 0 if found else held + len(piece), line + piece.count("\n")
                check_record(file.name, held)
                yield from found
                found.clear()
            parser.close()
        except ijson.JSONError as error:
            reason = str(error).partition("\n")[0]
            raise GptlabError(
                f"{file.name} is not valid JSON, soon after line {line}: {reason}. Mend it there."
            ) from error
        yield from found

    # The first path that leads to a field, cut at its first list, is the path of every record.
    keys = (e for e in fed(ijson.parse_coro) if e[1] in ("map_key", "string"))
    paths = [(path.split("."), value) for path, _, value in itertools.islice(keys, 100_000)]
    listed = [path for path, _ in paths if "item" in path]
    path = min((p for p, key in paths if key in file.fields), key=len, default=None)
    path = path or max(listed, key=len, default=[""])
    if "item" in path:
        return fed(ijson.items_coro, ".".join(path[: path.index("item") + 1]))
    if path != [""]:  # records that are keyed by an id
        return (record for _, record in fed(ijson.kvitems_coro, ".".join(path[:-1])))
    return fed(ijson.items_coro, "")
