"""The readers of the releases 1da1cfe and 586c66b, wherever today's give other text.

They are used only to find the text that a stored run was trained on, so their faults must stay.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from html.parser import HTMLParser

from gptlab import DataFile, Format
from gptlab_variants.readers import documents, html
from gptlab_variants.readers.tables import read_table
from gptlab_variants.readers.xml import read_xml


def released_formats() -> list[Format]:
    """Return the earlier reader of each format NAME, under the private name _released-NAME."""
    readers: dict[str, Callable[[DataFile], Iterator[str | None]]] = {
        "csv": functools.partial(read_table, check_quotes=False),
        "xml": functools.partial(read_xml, text_of=lambda element: element.itertext()),
        "html": _read_html,
        "docx": _read_docx,
        "odt": _read_odt,
    }
    return [Format(f"_released-{name}", [], read) for name, read in readers.items()]


def _read_docx(file: DataFile) -> Iterator[str]:
    """Yield a Word file's text, with its hidden text."""
    with documents.open_zip(file) as archive:
        root = documents.parse_member(file, archive, "word/document.xml")
    yield documents.docx_text(root)


def _read_odt(file: DataFile) -> Iterator[str]:
    """Yield an OpenDocument file's text, with that of its shapes and its ruby annotations."""
    with documents.open_zip(file) as archive:
        root = documents.parse_member(file, archive, "content.xml")
    yield documents.odt_text(root)


def _read_html(file: DataFile) -> Iterator[str]:
    """Yield a web page's text, ignoring its charset and knowing only the commonest blocks."""
    parser = _TextParser()
    parser.feed(file.text())
    parser.close()
    yield html.lay_out(parser.pieces)


_PARAGRAPH_TAGS = (
    *("p", "div", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "dl", "table", "pre", "hr"),
    *("blockquote", "section", "article", "header", "footer", "nav", "figure", "aside", "body"),
)
_SEPARATOR_BEFORE = {
    **dict.fromkeys(_PARAGRAPH_TAGS, html.PARAGRAPH_BREAK),
    **dict.fromkeys(["br", "li", "tr", "dt", "dd"], html.LINE_BREAK),
    **dict.fromkeys(["td", "th"], " "),
}
_HIDDEN_TAGS = ("title", "script", "style", "svg", "noscript", "template", "rt", "rp")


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
        if tag == "ruby":
            self._open_tags["rt"] = self._open_tags["rp"] = 0
        if tag in _PARAGRAPH_TAGS:
            self.pieces.append(html.PARAGRAPH_BREAK)

    def handle_data(self, data: str) -> None:
        """Add text unless it is in a hidden tag, collapsing its white space outside <pre>."""
        if not any(self._open_tags[tag] for tag in _HIDDEN_TAGS):
            self.pieces.append(data if self._open_tags["pre"] else re.sub(r"[ \t\n\f]+", " ", data))
