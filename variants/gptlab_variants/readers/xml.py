"""The reader of XML, which takes the text in each element that --field names, in any namespace."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gptlab import DataFile, GptlabError

_DECLARATION = r"<\?xml\s"
_MARKUP_START = r"(?s)<(!DOCTYPE\s|!--|([A-Za-z][\w:.-]*)(\s[^<>]*=[^<>]*>|>(\s*<|.*</\2>)))"


def looks_like_xml(head: str, fields: Sequence[str], strict: bool) -> bool:
    """Return whether `head` opens with an XML declaration or, unless `strict`, with any markup."""
    if re.match(_DECLARATION, head):
        return True
    return not strict and bool(re.match(_MARKUP_START, head))


def read_xml(file: DataFile) -> Iterator[str]:
    """Yield the text of each element that --field names, as a document.

    Several fields are joined into one document. It ends with their parent element, or where its
    first field occurs again.
    """
    parts: list[tuple[str, str]] = []
    previous_parent: Any = None
    for field, text, parent in _find_elements(file):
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
        parts.append((field, text))
    if parts:
        yield _join_in_order(parts, file.fields)


def _join_in_order(parts: Iterable[tuple[str, str]], fields: Sequence[str]) -> str:
    """Join the texts of (field, text) pairs with newlines, in the order of `fields`."""
    ordered = sorted(parts, key=lambda pair: fields.index(pair[0]))
    return "\n".join(text for _, text in ordered if text)


def _find_elements(file: DataFile) -> Iterator[tuple[str, str, Any]]:
    """Yield (field, text, parent element) for each outermost element that --field names."""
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
                yield field, "".join(element.itertext()), element.getparent()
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
