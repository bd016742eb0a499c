"""Readers of files that are one document each: plain text, notebooks, Word and OpenDocument."""

import json
import posixpath
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gptlab import DataFile

_ODT_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_ODT_DRAWING_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"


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
    with open_zip(file) as archive:
        # Word Online, for one, calls the main part document2.xml.
        main = _related_part(file, archive, "", "officeDocument") or "word/document.xml"
        root = parse_member(file, archive, main)
        styles = _related_part(file, archive, main, "styles")
        hidden_styles = _hidden_styles(parse_member(file, archive, styles)) if styles else set()
    _remove_hidden_runs(root, hidden_styles)
    yield docx_text(root)


def _related_part(file: DataFile, archive: zipfile.ZipFile, part: str, kind: str) -> str | None:
    """Return the member of a Word file that `part`, or the file itself if "", names as `kind`."""
    folder, name = posixpath.split(part)
    relationships = posixpath.join(folder, "_rels", f"{name}.rels")
    if relationships not in archive.namelist():
        return None
    for relationship in parse_member(file, archive, relationships).iter("{*}Relationship"):
        target = posixpath.normpath(posixpath.join(folder, relationship.get("Target"))).lstrip("/")
        if relationship.get("Type").endswith(f"/{kind}") and target in archive.namelist():
            return str(target)
    return None


def _hidden_styles(styles: Any) -> set[str | None]:
    """Return the ids of a Word file's styles that hide their text, or inherit that."""
    by_id = {_attribute(style, "styleId"): style for style in styles.iter("{*}style")}
    hidden = {id for id, style in by_id.items() if _is_hidden(style)}
    heirs = defaultdict(list)
    for id, style in by_id.items():
        if _is_hidden(style) is None:
            heirs[_attribute(style.find("{*}basedOn"), "val")].append(id)
    unvisited = list(hidden)
    while unvisited:
        found = heirs.pop(unvisited.pop(), [])
        hidden.update(found)
        unvisited += found
    return hidden - {None}


def _is_hidden(element: Any) -> bool | None:
    """Return whether a run or a style of Word's is formatted as hidden, or None if not said."""
    vanish = element.find("{*}rPr/{*}vanish")
    return None if vanish is None else _attribute(vanish, "val") not in ("0", "false", "off")


def _remove_hidden_runs(root: Any, hidden_styles: set[str | None]) -> None:
    """Remove a Word document's hidden text, and the paragraphs that have no other."""
    for paragraph in list(root.iter("{*}p")):
        paragraph_style = _attribute(paragraph.find("{*}pPr/{*}pStyle"), "val")
        runs = list(paragraph.iter("{*}r"))
        for run in runs:
            is_hidden = _is_hidden(run)
            if is_hidden is None:
                run_style = _attribute(run.find("{*}rPr/{*}rStyle"), "val")
                is_hidden = bool({paragraph_style, run_style} & hidden_styles)
            if is_hidden:
                run.getparent().remove(run)
        if runs and paragraph.find(".//{*}r") is None:
            paragraph.getparent().remove(paragraph)


def docx_text(root: Any) -> str:
    """Return the paragraphs of a Word document's XML, without drawings or deleted text."""
    # Drawings hold their text twice, and a paragraph's properties (pPr) hold tab stops.
    _strip(root, "{*}del", "{*}moveFrom", "{*}pPr", "{*}drawing", "{*}pict", "{*}rt")
    characters = {"br": "\n", "cr": "\n", "tab": "\t", "noBreakHyphen": "-"}
    tags = [f"{{*}}{name}" for name in ("t", *characters)]
    return "\n".join(
        "".join(characters.get(_local_name(run), run.text or "") for run in paragraph.iter(*tags))
        for paragraph in root.iter("{*}p")
    )


def read_odt(file: DataFile) -> Iterator[str]:
    """Yield the paragraphs of an OpenDocument text file, one on each line, as one document."""
    with open_zip(file) as archive:
        root = parse_member(file, archive, "content.xml")
    # A shape is anchored in a paragraph and holds paragraphs itself, which would be read twice.
    _strip(root, f"{_ODT_DRAWING_NAMESPACE}*", f"{_ODT_NAMESPACE}ruby-text")
    yield odt_text(root)


def odt_text(root: Any) -> str:
    """Return the paragraphs of an OpenDocument text's XML, without notes or deleted text."""
    _strip(root, "{*}tracked-changes", "{*}annotation", "{*}note", "{*}frame")
    characters = {"line-break": "\n", "tab": "\t", "s": " "}
    for element in root.iter(*(_ODT_NAMESPACE + name for name in characters)):
        count = min(1000, int(element.get(f"{_ODT_NAMESPACE}c", 1)))
        element.text = characters[_local_name(element)] * count
    paragraphs = root.iter(f"{_ODT_NAMESPACE}p", f"{_ODT_NAMESPACE}h")
    return "\n".join("".join(paragraph.itertext()) for paragraph in paragraphs)


@contextmanager
def open_zip(file: DataFile) -> Iterator[zipfile.ZipFile]:
    """Open a word processor's file as the zip archive that it is. Raise if it expands too far."""
    with file.open() as raw, zipfile.ZipFile(raw) as archive:
        # zipfile never returns more bytes than a member declares.
        file.check_size(total=sum(info.file_size for info in archive.infolist()))
        yield archive


def parse_member(file: DataFile, archive: zipfile.ZipFile, member: str) -> Any:
    """Return the root element of the XML file `member` in `archive`."""
    from lxml import etree

    file.check_size(record=archive.getinfo(member).file_size)
    return etree.fromstring(archive.read(member), etree.XMLParser(resolve_entities=False))


def _strip(root: Any, *tags: str) -> None:
    """Remove the elements with these tags, and keep the text that follows them."""
    from lxml import etree

    etree.strip_elements(root, *tags, with_tail=False)


def _attribute(element: Any, name: str) -> str | None:
    """Return an attribute in the element's own namespace, or None if either is missing."""
    if element is None:
        return None
    value: str | None = element.get(element.tag.removesuffix(_local_name(element)) + name)
    return value


def _local_name(element: Any) -> str:
    """Return an XML element's tag without its namespace."""
    return str(element.tag.rpartition("}")[2])
