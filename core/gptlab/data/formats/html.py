"""A web page's text, laid out much as a browser would."""

import re
from collections import Counter
from collections.abc import Iterator
from html.parser import HTMLParser

from gptlab.ingest.decoding import DataFile

_PARAGRAPH, _LINE = "\u2029", "\u2028"
_BLOCKS = "p div h1 h2 h3 h4 h5 h6 ul ol dl table pre blockquote hr section article header footer"
_STARTS = dict.fromkeys([*_BLOCKS.split(), "nav", "figure", "aside", "body"], _PARAGRAPH)
_STARTS |= dict.fromkeys(["br", "li", "tr", "dt", "dd"], _LINE) | {"td": " ", "th": " "}
_UNSEEN = ("title", "script", "style", "svg", "noscript", "template", "rt", "rp")


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._open: Counter[str] = Counter()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._open[tag] += 1
        self.pieces.append(_STARTS.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        self._open[tag] = max(0, self._open[tag] - 1)
        if tag == "ruby":  # whose readings need no end tags
            self._open["rt"] = self._open["rp"] = 0
        if _STARTS.get(tag) == _PARAGRAPH:
            self.pieces.append(_PARAGRAPH)

    def handle_data(self, data: str) -> None:
        if not any(self._open[tag] for tag in _UNSEEN):
            self.pieces.append(data if self._open["pre"] else re.sub(r"[ \t\n\f]+", " ", data))


def read_html(file: DataFile) -> Iterator[str]:
    page = _Page()
    page.feed(file.text())
    page.close()

    def as_newlines(gap: re.Match[str]) -> str:
        return "\n\n" if _PARAGRAPH in gap[0] else "\n" * gap[0].count(_LINE) or gap[0]

    yield re.sub(f"[ {_LINE}{_PARAGRAPH}]+", as_newlines, "".join(page.pieces)).strip()
