"""Files that are one document each: plain text, word processors' files, notebooks."""

import json
from collections.abc import Iterator
from typing import Any

from gptlab.ingest.decoding import DataFile
from gptlab.ingest.unpacking import check_record, opened_zip

_ODT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


def read_text(file: DataFile) -> Iterator[Iterator[str]]:
    yield file._characters()


def read_notebook(file: DataFile) -> Iterator[str]:
    """What was written in its cells, without their outputs."""
    cells = json.loads(file.text().strip() or '{"cells": []}')["cells"]
    yield "\n\n".join(filter(None, ("".join(cell["source"]) for cell in cells)))


def read_docx(file: DataFile) -> Iterator[str]:
    # Drawings hold their text twice, and a paragraph's properties have tab stops.
    root = _part(file, "word/document.xml", "del", "moveFrom", "pPr", "drawing", "pict", "rt")
    marks = {"br": "\n", "cr": "\n", "tab": "\t", "noBreakHyphen": "-"}
    tags = [f"{{*}}{name}" for name in ("t", *marks)]
    yield "\n".join(
        "".join(marks.get(_name(each), each.text or "") for each in paragraph.iter(*tags))
        for paragraph in root.iter("{*}p")
    )


def read_odt(file: DataFile) -> Iterator[str]:
    root = _part(file, "content.xml", "tracked-changes", "annotation", "note", "frame")
    marks = {"line-break": "\n", "tab": "\t", "s": " "}
    for each in root.iter(*(_ODT + name for name in marks)):
        each.text = marks[_name(each)] * min(1000, int(each.get(f"{_ODT}c", 1)))
    yield "\n".join("".join(each.itertext()) for each in root.iter(f"{_ODT}p", f"{_ODT}h"))


def _part(file: DataFile, name: str, *left_out: str) -> Any:
    """Both formats are XML in a zip."""
    from lxml import etree

    with file.open() as raw, opened_zip(file._source, raw) as archive:
        check_record(file.name, archive.getinfo(name).file_size)
        root = etree.fromstring(archive.read(name), etree.XMLParser(resolve_entities=False))
    etree.strip_elements(root, *(f"{{*}}{tag}" for tag in left_out), with_tail=False)
    return root


def _name(element: Any) -> str:
    return str(element.tag.rpartition("}")[2])
