"""The reader of XML, which takes the text in each element that --field names, in any namespace."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gptlab import DataFile, GptlabError
from gptlab_variants.readers.layout import (
    CELL_TAGS,
    LINE_TAGS,
    PARAGRAPH_TAGS,
    RUBY_ANNOTATION_TAGS,
    Boundary,
    keep_apart,
)

_DECLARATION = r"<\?xml\s"
_MARKUP_START = r"(?s)<(!DOCTYPE\s|!--|([A-Za-z][\w:.-]*)(\s[^<>]*=[^<>]*>|>(\s*<|.*</\2>)))"

# XML does not say which elements are blocks. These are those of HTML, TEI, DocBook, JATS and ODF.
_PARAGRAPHS = {"p", "para", "simpara", "paragraph", "l", "line", "v", "ab", "h", "li", "item"}
_PARAGRAPHS |= {f"h{level}" for level in range(1, 7)}
_BLOCKS = {*PARAGRAPH_TAGS, *LINE_TAGS, *_PARAGRAPHS, "lb", "line-break", "break", "sbr", "lg"}
_BLOCKS |= {"list", "listitem", "list-item", "row", "sec", "sp", "speaker", "note", "footnote"}
_CELLS = {*CELL_TAGS, "cell", "entry", "tab"}
_HEADINGS = {"title", "subtitle", "head", "heading"}
_INLINE = {"a", "b", "i", "u", "em", "strong", "span", "font", "sub", "sup", "small", "code", "hi"}
_INLINE |= {"emph", "emphasis", "bold", "italic", "sc", "link", "ruby", "rb", "r", "del", "ins"}
_RUNNING_TEXT = _PARAGRAPHS | _HEADINGS | _INLINE


def looks_like_xml(head: str, fields: Sequence[str], strict: bool) -> bool:
    """Return whether `head` opens with an XML declaration or, unless `strict`, with any markup."""
    if re.match(_DECLARATION, head):
        return True
    return not strict and bool(re.match(_MARKUP_START, head))


def _visible_text(element: Any) -> Iterator[str]:
    """Yield the text in an element, with its blocks kept apart and no ruby annotations."""
    return keep_apart(_pieces(element, in_paragraph=False))


def _pieces(element: Any, in_paragraph: bool) -> Iterator[str | Boundary]:
    """Yield the text in an element, with a boundary on each side of the blocks in it."""
    yield element.text or ""
    if not len(element):
        return
    in_paragraph = in_paragraph or _name(element) in _RUNNING_TEXT
    follows_text = bool((element.text or "").strip())
    has_text = follows_text or any((child.tail or "").strip() for child in element)
    for child in element:
        if _name(element) != "ruby" or _name(child) not in RUBY_ANNOTATION_TAGS:
            boundary = Boundary(_separator_around(child, in_paragraph, has_text, follows_text))
            yield boundary
            yield from _pieces(child, in_paragraph or (has_text and not boundary.separator))
            yield boundary
        yield child.tail or ""
        follows_text = follows_text or bool((child.tail or "").strip())


def _separator_around(
    element: Any, in_paragraph: bool, among_text: bool, follows_text: bool
) -> str:
    """Return what keeps an element's words from its neighbours', which is "" if it is inline.

    `among_text` says whether its parent has text of its own, and `follows_text` whether some of
    that comes before it.
    """
    name = _name(element)
    if name in _INLINE or element.get("break") == "no":  # TEI's line break inside a word
        return ""
    if name in _BLOCKS or (name in _HEADINGS and not (in_paragraph or follows_text)):
        return "\n"
    if name in _CELLS or (name in ("s", "w") and not among_text):  # TEI's sentences and words
        return " "
    # An unknown element is inline among text, and is otherwise one part of a record.
    return "" if in_paragraph or among_text else "\n"


def _name(element: Any) -> str:
    """Return an element's tag in lower case, without its namespace."""
    return str(element.tag).rpartition("}")[2].lower()


def read_xml(
    file: DataFile, text_of: Callable[[Any], Iterable[str]] = _visible_text
) -> Iterator[str]:
    """Yield the text of each element that --field names, as a document.

    Several fields are joined into one document. It ends with their parent element, or where its
    first field occurs again.
    """
    parts: list[tuple[str, str]] = []
    previous_parent: Any = None
    for field, element in _find_elements(file):
        parent = element.getparent()
        is_next_record = (
            parent is not None
            and previous_parent is not None
            and parent is not previous_parent
            and parent.tag == previous_parent.tag
        )
        if parts and (field == parts[0][0] or is_next_record):
            yield _join_in_order(parts, file.fields)
            parts = []
        previous_parent = parent
        parts.append((field, "".join(text_of(element))))
    if parts:
        yield _join_in_order(parts, file.fields)


def _join_in_order(parts: Iterable[tuple[str, str]], fields: Sequence[str]) -> str:
    """Join the texts of (field, text) pairs with newlines, in the order of `fields`."""
    ordered = sorted(parts, key=lambda pair: fields.index(pair[0]))
    return "\n".join(text for _, text in ordered if text)


def _find_elements(file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (field, element) for each outermost element that --field names, and then clear it."""
    field_by_tag = {field.rpartition(":")[2]: field for field in file.fields}
    depth = 0  # how many of the open elements are fields
    record_length = 0
    for chunk_length, events in _parse_chunks(file):
        if file.fields:  # a missing field is an error even if no element has text
            file.report_fields("element", [])
        record_length += chunk_length
        for event, element in events:
            tag = element.tag.rpartition("}")[2]
            field = field_by_tag.get(tag)
            if field is not None:
                depth += 1 if event == "start" else -1
            if event == "start" or depth:
                continue
            if field is not None:
                file.report_fields("element", [tag], found=[field])
                yield field, element
            elif element.text and element.text.strip():
                file.report_fields("element", [tag])
            # Free what has been read, so that memory does not grow with the file.
            record_length = 0
            element.clear()
            while element.getparent() is not None and element.getprevious() is not None:
                del element.getparent()[0]
        file.check_size(record=record_length)


def _parse_chunks(file: DataFile) -> Iterator[tuple[int, Iterable[Any]]]:
    """Parse the file in chunks, and yield each one's length and lxml's (event, element) pairs."""
    from lxml import etree

    # Without --encoding, the parser gets the raw bytes and follows the file's own declaration.
    chunks = (text.encode() for text in file.text_chunks()) if file.encoding else file.byte_chunks()
    parser = etree.XMLPullParser(
        events=("start", "end"),
        encoding="utf-8" if file.encoding else None,
        resolve_entities="internal",
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    has_started = False
    try:
        for chunk in chunks:
            if not has_started:
                if not chunk[len(codecs.BOM_UTF8) :].strip():  # the file may be otherwise empty
                    chunk = chunk.removeprefix(codecs.BOM_UTF8)
                chunk = chunk.lstrip()  # XML forbids blank lines before its declaration
            if chunk:
                has_started = True
                parser.feed(chunk)
                yield len(chunk), parser.read_events()
        if has_started:
            parser.close()
            yield 0, parser.read_events()
    except etree.XMLSyntaxError as error:
        raise GptlabError(
            f"{file.name} is not well-formed XML: {error.msg.strip()}.\n"
            "Fix the file, or pass --encoding if it declares the wrong encoding. Entities from "
            "outside the file are never read, and one run of text has a limit of 10 MB."
        ) from error
