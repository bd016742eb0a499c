"""Readers of files that are one document each: plain text, notebooks, Word and OpenDocument."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from gptlab import DataFile

_ODT_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


def read_text(file: DataFile) -> Iterator[Iterator[str]]:
    """Yield the whole file as one document, in chunks so that it can have any length."""
    yield file.text_chunks()


def read_notebook(file: DataFile) -> Iterator[str]:
    """Yield the source of a Jupyter notebook's cells, without their outputs, as one document."""
    text = file.text().strip()
    cells = json.loads(text)["cells"] if text else []
    sources = ["".join(cell["source"]) for cell in cells]
    yield "\n\n".join(source for source in sources if source)


def read_docx(file: DataFile) -> Iterator[str]:
    """Yield the paragraphs of a Word file, one on each line, as one document."""
    # Drawings hold their text twice, and a paragraph's properties (pPr) hold tab stops.
    drop = ("del", "moveFrom", "pPr", "drawing", "pict", "rt")
    root = _parse_zipped_xml(file, "word/document.xml", drop)
    characters = {"br": "\n", "cr": "\n", "tab": "\t", "noBreakHyphen": "-"}
    tags = [f"{{*}}{name}" for name in ("t", *characters)]
    yield "\n".join(
        "".join(characters.get(_local_name(run), run.text or "") for run in paragraph.iter(*tags))
        for paragraph in root.iter("{*}p")
    )


def read_odt(file: DataFile) -> Iterator[str]:
    """Yield the paragraphs of an OpenDocument text file, one on each line, as one document."""
    drop = ("tracked-changes", "annotation", "note", "frame")
    root = _parse_zipped_xml(file, "content.xml", drop)
    characters = {"line-break": "\n", "tab": "\t", "s": " "}
    for element in root.iter(*(_ODT_NAMESPACE + name for name in characters)):
        count = min(1000, int(element.get(f"{_ODT_NAMESPACE}c", 1)))
        element.text = characters[_local_name(element)] * count
    paragraphs = root.iter(f"{_ODT_NAMESPACE}p", f"{_ODT_NAMESPACE}h")
    yield "\n".join("".join(paragraph.itertext()) for paragraph in paragraphs)


def _parse_zipped_xml(file: DataFile, member: str, drop_tags: Sequence[str]) -> Any:
    """Return the root element of the XML file `member` in a zip, with `drop_tags` removed."""
    from lxml import etree

    with file.open() as raw, zipfile.ZipFile(raw) as archive:
        # zipfile never returns more bytes than a member declares.
        file.check_size(total=sum(info.file_size for info in archive.infolist()))
        file.check_size(record=archive.getinfo(member).file_size)
        root = etree.fromstring(archive.read(member), etree.XMLParser(resolve_entities=False))
    etree.strip_elements(root, *(f"{{*}}{tag}" for tag in drop_tags), with_tail=False)
    return root


def _local_name(element: Any) -> str:
    """Return an XML element's tag without its namespace."""
    return str(element.tag.rpartition("}")[2])
