"""The reader of JSON: a value on each line, an array, or an object that holds the records."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gptlab import DataFile, GptlabError

_MAX_IN_MEMORY = 8 * 10**6
"""A file of more characters is streamed, since its parsed objects take several times its size."""
_MIN_WRAPPED_RECORDS = 10
"""An object that has the field itself is a wrapper, not a record, if it holds this many more."""
_JSON_START = r'(\[\s*)*\{\s*"[^\n]*?"\s*:|\[\s*("[^"\n]*"\s*,\s*){3}'
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile("[\\s\ufeff]*")  # files joined with `cat` keep their byte-order marks
_TURN_KEYS = ({"role", "content"}, {"role", "parts"}, {"from", "value"})


def looks_like_json(head: str, fields: Sequence[str], strict: bool) -> bool:
    """Return whether `head`, the start of a file, opens as JSON objects or a list of strings."""
    return bool(re.match(_JSON_START, head))


def read_json(file: DataFile) -> Iterator[str | None]:
    """Yield the text of --field in each record of a JSON file, or None where there is none."""
    try:
        yield from file.pick(_read_records(file))
    except RecursionError:
        location = f"{file.name}, line {file.line}," if file.line else file.name
        raise GptlabError(
            f"{location} is nested too deeply to be read. Flatten it, or remove the file."
        ) from None


def _read_records(file: DataFile) -> Iterable[Any]:
    """Return the parsed records of a JSON file, whichever layout it has."""
    head = ""
    for chunk in file.text_chunks():
        head += chunk
        if len(head) > _MAX_IN_MEMORY:
            break
    if _is_json_lines(head):
        return (value for line in file.lines() for value in _parse_values(file, line))
    if len(head) > _MAX_IN_MEMORY:
        return _RecordStream(file).records()
    is_one_line = "\n" not in head.rstrip()
    if is_one_line:
        file.line = 1
    values = list(_parse_values(file, head))
    if len(values) != 1:
        return values
    # Among many files, one of a single line is a record of JSON Lines, whatever it holds.
    may_be_wrapper = file.is_only_file or not is_one_line
    return _group_conversations(_unwrap_records(values[0], file.fields, may_be_wrapper))


def _is_json_lines(head: str) -> bool:
    """Return whether the first line of `head` is a whole JSON value, and more lines follow."""
    first, _, rest = head.lstrip().partition("\n")
    if not rest.strip():
        return False
    try:
        _DECODER.decode(first)
    except ValueError:
        return False
    return True


def _parse_values(file: DataFile, text: str) -> Iterator[Any]:
    """Yield the JSON values that follow one another in `text`. Errors name `file`."""
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise GptlabError(
                f"{file.name}, line {file.line or error.lineno}, is not valid JSON at column "
                f"{error.colno}: {error.msg}. Fix the file."
            ) from error
        yield value


def _unwrap_records(value: Any, fields: Sequence[str], may_be_wrapper: bool = True) -> list[Any]:
    """Return the records in a JSON value: the items of its outermost lists, or the value itself.

    Only the parts that contain one of the keys `fields` are searched. An object that has such a
    key itself is one record, unless it holds many more and `may_be_wrapper` is true.
    """
    if isinstance(value, list):
        return value
    if not (isinstance(value, dict) and _contains_field(value, fields)):
        return [value]
    direct = {key: value[key] for key in fields if key in value}
    if direct and all(_is_pandas_column(column) for column in direct.values()):
        rows = dict.fromkeys(itertools.chain(*direct.values()))
        return [{key: column.get(row) for key, column in direct.items()} for row in rows]
    nested = [
        record
        for key, child in value.items()
        if key not in direct and _contains_field(child, fields)
        for record in _unwrap_records(child, fields)
    ]
    if not direct:
        return nested
    if may_be_wrapper and len(nested) >= _MIN_WRAPPED_RECORDS:
        return [direct, *nested]
    return [value]


def _is_pandas_column(value: Any) -> bool:
    """Return whether `value` is an object keyed by row numbers, as pandas writes a column."""
    return isinstance(value, dict) and all(key.isdigit() for key in value)


def _contains_field(value: Any, fields: Sequence[str]) -> bool:
    """Return whether a JSON value has one of the keys `fields`, at any depth."""
    if isinstance(value, dict):
        return bool(value.keys() & fields) or _contains_field(list(value.values()), fields)
    return isinstance(value, list) and any(_contains_field(item, fields) for item in value)


def _group_conversations(records: Iterable[Any]) -> Iterator[Any]:
    """Yield the records, merging consecutive chat messages into one list, which is one document."""
    for are_turns, group in itertools.groupby(records, _is_chat_turn):
        if are_turns:
            yield list(group)
        else:
            yield from group


def _is_chat_turn(record: Any) -> bool:
    """Return whether a record has the keys of one message in a common chat format."""
    return isinstance(record, dict) and any(record.keys() >= keys for keys in _TURN_KEYS)


class _RecordStream:
    """Parses a JSON file that is too large for memory, one record at a time."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._events = self._parse_events()
        self._record_length = 0
        self._has_seen_field = False

    def records(self) -> Iterator[Any]:
        """Yield each item of the file's outermost lists, and the fields outside those lists."""
        fields = self._file.fields
        for event, _ in self._events:
            for record in self._records_in_value(event, is_top_level=True):
                self._record_length = 0
                self._has_seen_field = self._has_seen_field or _contains_field(record, fields)
                yield record

    def _parse_events(self) -> Iterator[tuple[str, Any]]:
        """Yield ijson's (event, value) pairs for the file, enforcing the size limit of a record."""
        import ijson

        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        line = 1
        try:
            for chunk in self._file.text_chunks():
                if not chunk:  # ijson would take it for the end of the file
                    continue
                self._record_length += len(chunk)
                self._file.check_size(record=self._record_length)
                parser.send(chunk.encode())
                line += chunk.count("\n")
                yield from events
                events.clear()
            parser.close()
        except ijson.JSONError as error:
            reason = str(error).partition("\n")[0]
            raise GptlabError(
                f"{self._file.name} is not valid JSON, soon after line {line}: {reason} "
                "Fix the file."
            ) from error
        yield from events

    def _events_until(self, end: str) -> Iterator[tuple[str, Any]]:
        """Yield the next (event, value) pairs, stopping at the event `end`, which is consumed."""
        return itertools.takewhile(lambda pair: pair[0] != end, self._events)

    def _build_value(self, event: str, value: Any) -> Any:
        """Return the JSON value that starts with `event`, consuming the rest of its events."""
        if event == "start_map":
            keys = self._events_until("end_map")
            return {key: self._build_value(*next(self._events)) for _, key in keys}
        if event == "start_array":
            return [self._build_value(*pair) for pair in self._events_until("end_array")]
        return value

    def _records_in_value(self, event: str, is_top_level: bool) -> Iterator[Any]:
        """Yield the records inside the array or object that starts with `event`."""
        fields = self._file.fields
        if event == "start_array":
            items = (self._build_value(*pair) for pair in self._events_until("end_array"))
            records = (item for item in items if is_top_level or isinstance(item, dict | list))
            yield from _group_conversations(records)
        elif event == "start_map":
            # Other strings are kept too, so that an error can list their keys as candidates.
            direct: dict[str, Any] = {}
            for _, key in self._events_until("end_map"):
                event, value = next(self._events)
                if key in fields or (event == "string" and len(direct) < 100):
                    direct[key] = self._build_value(event, value)
                else:
                    yield from self._records_in_value(event, is_top_level=False)
            if direct.keys() & fields or (direct and not self._has_seen_field):
                yield from _unwrap_records(direct, fields)
