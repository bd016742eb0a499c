"""The reader of web pages, which lays out their text much as a browser would."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html.parser import HTMLParser

import webencodings

from gptlab import DataFile, GptlabError
from gptlab_variants.readers.layout import (
    CELL_TAGS,
    LINE_TAGS,
    PARAGRAPH_TAGS,
    RUBY_ANNOTATION_TAGS,
    Boundary,
    keep_apart,
)

_PAGE_START = r"(?is)(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*(<!doctype html|<html[^>]*>\s*<)"
_VALUE = r"\s*=[\s'\"]*([\w:.-]+)"
PARAGRAPH_BREAK = "\u2029"
LINE_BREAK = "\u2028"
_CONTROLS = dict.fromkeys(["button", "select", "option", "textarea"], Boundary(" "))
_BEFORE: dict[str, str | Boundary] = {
    **dict.fromkeys(PARAGRAPH_TAGS, PARAGRAPH_BREAK),
    **dict.fromkeys(LINE_TAGS, LINE_BREAK),
    **dict.fromkeys(CELL_TAGS, " "),
    **_CONTROLS,
}
_AFTER: dict[str, str | Boundary] = {
    **dict.fromkeys(PARAGRAPH_TAGS, PARAGRAPH_BREAK),
    **dict.fromkeys(LINE_TAGS, Boundary(LINE_BREAK)),
    **dict.fromkeys(CELL_TAGS, Boundary(" ")),
    **_CONTROLS,
}
_HIDDEN_TAGS = ("title", "script", "style", "svg", "noscript", "template", *RUBY_ANNOTATION_TAGS)


def looks_like_html(head: str, fields: Sequence[str], strict: bool) -> bool:
    """Return whether `head`, the start of a file, opens with an HTML doctype or <html> tag."""
    return bool(re.match(_PAGE_START, head))


def read_html(file: DataFile) -> Iterator[str]:
    """Yield the visible text of a web page as one document."""
    parser = _TextParser()
    parser.feed(_decode(file))
    parser.close()
    yield lay_out(keep_apart(parser.pieces))


def _decode(file: DataFile) -> str:
    """Return a page's markup, decoded by its byte-order mark, --encoding or its own charset."""
    head = next(file.byte_chunks(), b"")
    charset = None if file.encoding else _declared_charset(head)
    if charset is None:
        return file.text()
    file.encoding = charset
    try:
        return file.text()
    except GptlabError as error:
        raise GptlabError(f"{file.name} declares the charset {charset}.\n{error}") from error


def _declared_charset(head: bytes) -> str | None:
    """Return the charset that the start of a page declares, or None if Unicode is to be read."""
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    # A page that was saved again as UTF-8 often keeps its old declaration.
    as_utf8 = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape").decode(head)
    if not as_utf8.isascii() and not re.search(r"[\udc80-\udcff]", as_utf8):
        return None
    parser = _CharsetParser()
    parser.feed(re.split(rb"(?i)<body\b", head)[0].decode("latin-1"))
    name = next((each.name for each in map(webencodings.lookup, parser.labels) if each), None)
    return None if name is None or name.startswith("utf-") else str(name)


def lay_out(pieces: Iterable[str]) -> str:
    """Join pieces of text, turning each run of break markers into newlines."""
    gaps = f"[ {LINE_BREAK}{PARAGRAPH_BREAK}]+"
    return re.sub(gaps, _breaks_to_newlines, "".join(pieces)).strip()


def _breaks_to_newlines(gap: re.Match[str]) -> str:
    """Return the newlines that a run of spaces and break markers stands for, or else its spaces."""
    if PARAGRAPH_BREAK in gap[0]:
        return "\n\n"
    if LINE_BREAK in gap[0]:
        return "\n" * gap[0].count(LINE_BREAK)
    return gap[0]


class _CharsetParser(HTMLParser):
    """Collects in `labels` the charsets that a page declares."""

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        """Record the charset of a <meta> tag, in either of its forms."""
        values = {name: value or "" for name, value in attrs if tag == "meta"}
        if "charset" in values:
            self.labels.append(values["charset"])
        elif values.get("http-equiv", "").lower() == "content-type":
            self.labels += re.findall(f"(?i)charset{_VALUE}", values.get("content", ""))

    def handle_pi(self, data: str) -> None:
        """Record the encoding in XHTML's XML declaration."""
        self.labels += re.findall(rf"^xml\s.*encoding{_VALUE}", data)


class _TextParser(HTMLParser):
    """Collects a page's visible text in `pieces`, with markers for line and paragraph breaks."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str | Boundary] = []
        self._open_tags: Counter[str] = Counter()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        """Count the tag as open, and add the break or the space that precedes its content."""
        # The parts of a ruby need no end tags, since each ends where the next begins.
        if tag in ("rb", "rtc"):
            self._close(*RUBY_ANNOTATION_TAGS)
        elif tag in ("rt", "rp"):
            self._close("rt", "rp")
        self._open_tags[tag] += 1
        self.pieces.append(_BEFORE.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        """Count the tag as closed, and add the break or the space that follows its content."""
        self._open_tags[tag] = max(0, self._open_tags[tag] - 1)
        if tag in ("ruby", "rtc"):
            self._close(*RUBY_ANNOTATION_TAGS)
        self.pieces.append(_AFTER.get(tag, ""))

    def handle_data(self, data: str) -> None:
        """Add text unless it is in a hidden tag, collapsing its white space outside <pre>."""
        if any(self._open_tags[tag] for tag in _HIDDEN_TAGS):
            return
        self.pieces.append(data if self._open_tags["pre"] else re.sub(r"[ \t\n\f]+", " ", data))

    def _close(self, *tags: str) -> None:
        """Count all of these tags as closed."""
        for tag in tags:
            self._open_tags[tag] = 0
