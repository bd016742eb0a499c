"""JSON in any layout: a value on each line, an array, or an object that holds the records."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gptlab.ingest.decoding import DataFile
from gptlab.ingest.unpacking import check_record
from gptlab.support.errors import GptlabError

_WHOLE = 8 * 10**6
"""Characters up to which a file is parsed at once. Its objects take several times as much."""
_MANY = 10
"""Records within an object that has the field too, from which it is an export and not a post."""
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
        return _streamed(file)
    file._line = None if "\n" in head.rstrip() else 1
    values = [*_values(file, head)]
    if len(values) != 1:
        return values
    # One of many files that are each a single line is a record of JSON Lines, whatever it holds.
    may_wrap = file._alone or not file._line
    return _conversations_whole(_within(values[0], file.fields, may_wrap))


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


def _within(value: Any, fields: Sequence[str], may_wrap: bool = True) -> list[Any]:
    """The records of a file that is one value: those of its outermost lists, or itself."""
    if isinstance(value, list):
        return value
    if not (isinstance(value, dict) and _has(value, fields)):
        return [value]
    own = {key: value[key] for key in fields if key in value}
    if own and all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in own.values()):
        rows = dict.fromkeys(itertools.chain(*own.values()))  # pandas writes a column at a time
        return [{key: column.get(row) for key, column in own.items()} for row in rows]
    others = (each for key, each in value.items() if key not in own and _has(each, fields))
    inner = [record for each in others for record in _within(each, fields)]
    if not own:
        return inner
    return [own, *inner] if may_wrap and len(inner) >= _MANY else [value]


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
    """From a file too large to hold: each item of an outermost list, and what lies around them."""
    import ijson

    held = 0

    def parsed() -> Iterator[tuple[str, Any]]:
        nonlocal held
        found, line = ijson.sendable_list(), 1
        parser = ijson.basic_parse_coro(found, multiple_values=True)
        try:
            for piece in filter(None, file._characters()):
                check_record(file.name, held := held + len(piece))
                parser.send(piece.encode())
                line += piece.count("\n")
                yield from found
                found.clear()
            parser.close()
        except ijson.JSONError as error:
            reason = str(error).partition("\n")[0]
            raise GptlabError(
                f"{file.name} is not valid JSON, soon after line {line}: {reason} Mend it there."
            ) from error
        yield from found

    def until(end: str) -> Iterator[tuple[str, Any]]:
        return itertools.takewhile(lambda pair: pair[0] != end, events)

    def whole(event: str, value: Any) -> Any:
        if event == "start_map":
            return {key: whole(*next(events)) for _, key in until("end_map")}
        return [whole(*pair) for pair in until("end_array")] if event == "start_array" else value

    def records(event: str, is_top: bool) -> Iterator[Any]:
        if event == "start_array":
            items = (whole(*pair) for pair in until("end_array"))
            yield from _conversations_whole(
                x for x in items if is_top or isinstance(x, dict | list)
            )
        elif event == "start_map":
            own: dict[str, Any] = {}
            for _, key in until("end_map"):
                event, value = next(events)
                if key in file.fields or (event == "string" and len(own) < 100):
                    own[key] = whole(event, value)
                else:
                    yield from records(event, is_top=False)
            if own.keys() & file.fields or (own and not file._search.seen):
                yield from _within(own, file.fields)

    events = parsed()
    for event, _ in events:
        for record in records(event, is_top=True):
            held = 0
            yield record
