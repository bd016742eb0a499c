"""Finding --field in records, at any depth, and listing the candidates when it is not found."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gptlab.support.errors import GptlabError, did_you_mean, short_list

_TEXT_KEYS = ("text", "content", "parts", "value")
"""The keys under which chat formats keep the text of a value that is an object."""
_MAX_CANDIDATES = 100
_MAX_MISSES_WITHOUT_FIELD = 100
"""Without --field, this many records are read to collect candidates for the error."""
_MAX_MISSES = 100_000
"""If this many records in a row lack --field, and none before had it, it is a mistake."""


class FieldSearch:
    """Extracts the `wanted` fields from records, and tracks which of them have been found.

    One search covers a whole corpus, since a file, like a record, may lack what the others have.
    """

    def __init__(self, wanted: Sequence[str]) -> None:
        self.wanted = wanted
        self.found: set[str] = set()
        self._candidates: dict[str, None] = {}
        self._file_and_kind: tuple[str, str] | None = None

    @property
    def has_missing_field(self) -> bool:
        """Whether some file has records, and yet a wanted field has not been found in any."""
        return self._file_and_kind is not None and not self.found.issuperset(self.wanted)

    def add_candidates(self, file: str, kind: str, names: Iterable[str]) -> None:
        """Remember field names to suggest in an error. `kind` is their noun, such as "column"."""
        if not self._candidates:
            self._file_and_kind = file, kind
        if len(self._candidates) < _MAX_CANDIDATES:
            self._candidates |= dict.fromkeys(names)

    def missing_field_error(self, suggest_plain_text: bool = True) -> GptlabError:
        """Return the error for a --field that is mistyped or not given, listing the candidates."""
        assert self._file_and_kind
        file, kind = self._file_and_kind
        names = [name[:60] for name in self._candidates]
        missing = [field for field in self.wanted if field not in self.found]
        if missing:
            return GptlabError(
                f"{file} has no text {kind} {missing[0]!r} (--field)."
                f"{did_you_mean(missing[0], names)} Candidates: {short_list(names, 20) or 'none'}."
            )
        return GptlabError(
            f"{file} is structured: name the {kind} that holds the text with --field. "
            f"Candidates: {short_list(names, 20) or 'none'}.\n"
            "Otherwise name only the other files with --data"
            + (", or pass --format text to train on its syntax too." if suggest_plain_text else ".")
        )

    def pick(self, file: str, records: Iterable[Any]) -> Iterator[str | None]:
        """Yield the text of the wanted fields in each record, or None or "" if it has none.

        With no wanted fields, a record must be a string or a list of strings.
        """
        max_misses = _MAX_MISSES if self.wanted else _MAX_MISSES_WITHOUT_FIELD
        misses = 0
        for record in records:
            text: str | None
            if self.wanted:
                text = self._join_fields(record)
                may_need_candidates = not self.found.issuperset(self.wanted)
            else:
                text = _text_without_fields(record)
                may_need_candidates = not text
            if may_need_candidates:
                self.add_candidates(file, "key", _keys_with_text(record))
            misses = 0 if text or self.found else misses + 1
            if misses == max_misses:
                raise self.missing_field_error()
            yield text
        if misses and not self.wanted:
            raise self.missing_field_error()

    def _join_fields(self, record: Any) -> str:
        """Return the texts of the wanted fields in a record, each starting on a new line."""
        matches = list(self._find_fields(record, self.wanted))
        # A field that occurs twice marks the turns of a conversation, which keep their order.
        if len(dict(matches)) == len(matches):
            matches.sort(key=lambda pair: self.wanted.index(pair[0]))
        return _join_lines(text for _, text in matches)

    def _find_fields(self, value: Any, fields: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield (field, text) for each outermost occurrence of `fields` in nested dicts and lists.

        Deeper occurrences are left out, so that a post is not mixed with the one that it quotes.
        """
        if isinstance(value, Mapping):
            absent = []
            for field in fields:
                if field not in value:
                    absent.append(field)
                elif (text := _extract_text(value[field])) is None:
                    yield from self._find_fields(value[field], [field])
                else:
                    self.found.add(field)
                    yield field, text
            if absent:
                children = [child for key, child in value.items() if key not in fields]
                yield from self._find_fields(children, absent)
        elif isinstance(value, list):
            for item in value:
                yield from self._find_fields(item, fields)


def _extract_text(value: Any) -> str | None:
    """Return the text in a string, a chat-style object or a list of those. None if it has none."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return next((_extract_text(value[key]) for key in _TEXT_KEYS if key in value), None)
    if not isinstance(value, list):
        return None
    texts = [text for text in map(_extract_text, value) if text is not None]
    if not texts:
        return None
    # Strings mixed with objects are the plain and the formatted parts of one line.
    is_one_line = {str, dict} <= {type(item) for item in value}
    return "".join(texts) if is_one_line else _join_lines(texts)


def _join_lines(texts: Iterable[str]) -> str:
    """Join the non-empty texts so that each starts on a new line."""
    lines = [text for text in texts if text]
    if not lines:
        return ""
    return "".join(line if line.endswith("\n") else f"{line}\n" for line in lines[:-1]) + lines[-1]


def _text_without_fields(record: Any) -> str | None:
    """Return the text of a record that is a string or a list of strings, and None otherwise."""
    parts = record if isinstance(record, list) else [record]
    return _join_lines(parts) if all(isinstance(part, str) for part in parts) else None


def _keys_with_text(value: Any) -> Iterator[str]:
    """Yield every key, at any depth, whose value is a string or a list that holds one."""
    if isinstance(value, list):
        for item in value:
            yield from _keys_with_text(item)
    elif isinstance(value, Mapping):
        for key, child in value.items():
            items = child if isinstance(child, list) else [child]
            if any(isinstance(item, str) for item in items):
                yield str(key)
            yield from _keys_with_text(child)
