"""The reader of web pages, which lays out their text much as a browser would."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from html.parser import HTMLParser

from gptlab import DataFile

_PAGE_START = r"(?is)(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*(<!doctype html|<html[^>]*>\s*<)"
_PARAGRAPH_BREAK = "\u2029"
_LINE_BREAK = "\u2028"
_PARAGRAPH_TAGS = (
    *("p", "div", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "dl", "table", "pre", "hr"),
    *("blockquote", "section", "article", "header", "footer", "nav", "figure", "aside", "body"),
)
_SEPARATOR_BEFORE = {
    **dict.fromkeys(_PARAGRAPH_TAGS, _PARAGRAPH_BREAK),
    **dict.fromkeys(["br", "li", "tr", "dt", "dd"], _LINE_BREAK),
    **dict.fromkeys(["td", "th"], " "),
}
_HIDDEN_TAGS = ("title", "script", "style", "svg", "noscript", "template", "rt", "rp")


def looks_like_html(head: str, fields: Sequence[str], strict: bool) -> bool:
    """Return whether `head`, the start of a file, opens with an HTML doctype or <html> tag."""
    return bool(re.match(_PAGE_START, head))


def read_html(file: DataFile) -> Iterator[str]:
    """Yield the visible text of a web page as one document."""
    parser = _TextParser()
    parser.feed(file.text())
    parser.close()
    gaps = f"[ {_LINE_BREAK}{_PARAGRAPH_BREAK}]+"
    yield re.sub(gaps, _breaks_to_newlines, "".join(parser.pieces)).strip()


def _breaks_to_newlines(gap: re.Match[str]) -> str:
    """Return the newlines that a run of spaces and break markers stands for, or else its spaces."""
    if _PARAGRAPH_BREAK in gap[0]:
        return "\n\n"
    if _LINE_BREAK in gap[0]:
        return "\n" * gap[0].count(_LINE_BREAK)
    return gap[0]


class _TextParser(HTMLParser):
    """Collects a page's visible text in `pieces`, with markers for line and paragraph breaks."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._open_tags: Counter[str] = Counter()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        """Count the tag as open, and add the break or the space that precedes its content."""
        self._open_tags[tag] += 1
        self.pieces.append(_SEPARATOR_BEFORE.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        """Count the tag as closed, and add a paragraph break if it ends a paragraph."""
        self._open_tags[tag] = max(0, self._open_tags[tag] - 1)
        if tag == "ruby":  # the annotations inside it need no end tags
            self._open_tags["rt"] = self._open_tags["rp"] = 0
        if _SEPARATOR_BEFORE.get(tag) == _PARAGRAPH_BREAK:
            self.pieces.append(_PARAGRAPH_BREAK)

    def handle_data(self, data: str) -> None:
        """Add text unless it is in a hidden tag, collapsing its white space outside <pre>."""
        if any(self._open_tags[tag] for tag in _HIDDEN_TAGS):
            return
        self.pieces.append(data if self._open_tags["pre"] else re.sub(r"[ \t\n\f]+", " ", data))
