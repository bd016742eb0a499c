"""Finding --field in records, at any depth, and saying what there is when it is not found."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gptlab.support.errors import GptlabError, did_you_mean, short_list

_TEXT_KEYS = ("text", "content", "parts", "value")
"""Where chat formats keep the text of a value that is an object."""
_ENOUGH_FOR_CANDIDATES = 100
_PATIENCE = 100_000
"""Records in a row without the field, after which it counts as a mistake."""


class Fields:
    """One search through a whole corpus, since a file, like a record, may lack what others have."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self.wanted = wanted
        self.seen: set[str] = set()
        self._candidates: dict[str, None] = {}
        self._first: tuple[str, str] | None = None

    @property
    def was_searched(self) -> bool:
        return self._first is not None

    def meet(self, file: str, kind: str, candidates: Iterable[str] = ()) -> None:
        """`kind` is what the file calls a field, such as a column."""
        if not self._candidates:
            self._first = file, kind
        if len(self._candidates) < 100:
            self._candidates |= dict.fromkeys(candidates)

    def refusal(self, can_be_raw: bool = True) -> GptlabError:
        assert self._first
        (file, kind), names = self._first, [name[:60] for name in self._candidates]
        listed = f"Candidates: {short_list(names, 20) or 'none'}."
        for field in (field for field in self.wanted if field not in self.seen):
            hint = did_you_mean(field, names)
            return GptlabError(f"{file} has no text {kind} {field!r} (--field).{hint} {listed}")
        raw = ", or pass --format text to train on its syntax too" if can_be_raw else ""
        return GptlabError(
            f"{file} is structured: name the {kind} that holds the text with --field. {listed}\n"
            f"Otherwise name only the other files with --data{raw}."
        )

    def pick(self, file: str, records: Iterable[Any]) -> Iterator[str | None]:
        """Each record's text, or None."""
        misses = 0
        for record in records:
            text = self._text(record) if self.wanted else _bare(record)
            if not self.seen.issuperset(self.wanted) or not (text or self.wanted):
                self.meet(file, "key", _keys_with_text(record))
            misses = 0 if text or self.seen else misses + 1
            if misses == (_PATIENCE if self.wanted else _ENOUGH_FOR_CANDIDATES):
                raise self.refusal()
            yield text
        if misses and not self.wanted:
            raise self.refusal()

    def _text(self, record: Any) -> str:
        found = [*self._find(record, self.wanted)]
        if len(dict(found)) == len(found):  # or else they are turns, which keep their order
            found.sort(key=lambda pair: self.wanted.index(pair[0]))
        return _joined(text for _, text in found)

    def _find(self, value: Any, fields: Sequence[str]) -> Iterator[tuple[str, str]]:
        """The outermost of each, so that a post is not mixed with the one that it quotes."""
        if isinstance(value, Mapping):
            for field in (field for field in fields if field in value):
                if (text := _text_of(value[field])) is None:
                    yield from self._find(value[field], [field])
                else:
                    self.seen.add(field)
                    yield field, text
            deeper = [field for field in fields if field not in value]
            inner = [each for key, each in value.items() if key not in fields] if deeper else []
            yield from self._find(inner, deeper)
        elif isinstance(value, list):
            for item in value:
                yield from self._find(item, fields)


def _text_of(value: Any) -> str | None:
    if isinstance(value, Mapping):
        return next((_text_of(value[key]) for key in _TEXT_KEYS if key in value), None)
    if not isinstance(value, list):
        return value if isinstance(value, str) else None
    texts = [text for text in map(_text_of, value) if text is not None]
    # Strings among objects are the plain and the marked-up runs of one line.
    are_runs = {str, dict} <= set(map(type, value))
    return ("".join(texts) if are_runs else _joined(texts)) if texts else None


def _joined(texts: Iterable[str]) -> str:
    """Each on a line of its own."""
    *earlier, last = [*filter(None, texts)] or [""]
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in earlier) + last


def _bare(record: Any) -> str | None:
    """A record that is nothing but text needs no field."""
    parts = record if isinstance(record, list) else [record]
    return _joined(parts) if all(isinstance(part, str) for part in parts) else None


def _keys_with_text(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _keys_with_text(item)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            if any(isinstance(x, str) for x in (inner if isinstance(inner, list) else [inner])):
                yield str(key)
            yield from _keys_with_text(inner)
