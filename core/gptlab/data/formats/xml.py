"""XML: the text within each element that --field names, in whatever namespace."""

from collections.abc import Iterable, Iterator
from typing import Any

from gptlab.ingest.decoding import DataFile
from gptlab.ingest.unpacking import blocks, check_record
from gptlab.support.errors import GptlabError


def read_xml(file: DataFile) -> Iterator[str]:
    """With several fields, a document ends with its record, or where its first field recurs."""
    document: list[tuple[str, str]] = []

    def joined() -> str:
        ordered = sorted(document, key=lambda pair: file.fields.index(pair[0]))
        return "\n".join(text for _, text in ordered if text)

    before: Any = None
    for field, text, parent in _elements(file):
        is_next_record = None not in (parent, before) and parent is not before
        if document and (field == document[0][0] or (is_next_record and parent.tag == before.tag)):
            yield joined()
            document = []
        before = parent
        document.append((field, text))
    if document:
        yield joined()


def _elements(file: DataFile) -> Iterator[tuple[str, str, Any]]:
    search, wanted = file._search, {field.rpartition(":")[2]: field for field in file.fields}
    has_text, depth, held = False, 0, 0
    for length, events in _events(file):
        search.meet(file.name, "element")
        held += length
        for event, element in events:
            name = element.tag.rpartition("}")[2]
            if event == "start":
                depth += name in wanted
                continue
            depth -= name in wanted
            if depth:
                continue
            if name in wanted:
                search.seen.add(wanted[name])
                search.meet(file.name, "element", [name])
                yield wanted[name], "".join(element.itertext()), element.getparent()
            elif (element.text or "").strip():
                has_text = True
                search.meet(file.name, "element", [name])
            held = 0
            element.clear()
            while element.getparent() is not None and element.getprevious() is not None:
                del element.getparent()[0]
        check_record(file.name, held)
    if has_text and not wanted:
        raise search.refusal()


def _events(file: DataFile) -> Iterator[tuple[int, Iterable[Any]]]:
    from lxml import etree

    source, encoding = file._source, file._encoding
    parser = etree.XMLPullParser(
        events=("start", "end"),
        encoding="utf-8" if encoding else None,  # else the file's own declaration holds
        resolve_entities="internal",
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    chunks = (text.encode() for text in file._characters()) if encoding else blocks(source)
    started = False
    try:
        for chunk in chunks:
            if not started:
                chunk = chunk.removeprefix(b"\xef\xbb\xbf") if not chunk[3:].strip() else chunk
                chunk = chunk.lstrip()  # XML forbids blank lines before its declaration
            if chunk:
                started = True
                parser.feed(chunk)
                yield len(chunk), parser.read_events()
        if started:
            parser.close()
            yield 0, parser.read_events()
    except etree.XMLSyntaxError as error:
        raise GptlabError(
            f"{source.name} is not well-formed XML: {error.msg.strip()}.\n"
            "Mend it there, or pass --encoding if its bytes are not what it declares. Entities "
            "from outside the file are never read, and one run of text has a limit of 10 MB."
        ) from error
