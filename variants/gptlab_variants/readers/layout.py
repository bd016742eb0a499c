"""What the readers of HTML and XML share: which tags are blocks, and keeping their words apart."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

PARAGRAPH_TAGS = (
    *("p", "div", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "dl", "table", "pre", "hr"),
    *("blockquote", "section", "article", "header", "footer", "nav", "figure", "aside", "body"),
    *("main", "details", "summary", "address", "center", "figcaption", "caption", "hgroup"),
    *("form", "fieldset", "legend", "dialog", "menu", "dir", "search", "listing", "xmp"),
)
LINE_TAGS = ("br", "li", "tr", "dt", "dd")
CELL_TAGS = ("td", "th")
RUBY_ANNOTATION_TAGS = ("rt", "rp", "rtc")
"""The tags around a word's pronunciation, which is printed above the word and is not read twice."""


class Boundary(NamedTuple):
    """A place between two words, where `separator` is put unless there is white space already."""

    separator: str


def keep_apart(pieces: Iterable[str | Boundary]) -> Iterator[str]:
    """Yield the pieces of text, with a separator wherever two would touch across a boundary."""
    previous = " "
    separator = ""
    for piece in pieces:
        if isinstance(piece, Boundary):
            if separator in ("", " "):  # a line break beats a space
                separator = piece.separator or separator
        elif piece:
            if not (previous[-1].isspace() or piece[0].isspace()):
                yield separator
            yield piece
            previous, separator = piece, ""
