"""From a file to its documents: plain text, JSON Lines, XML and Parquet."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from gptlab.config.schema import DataConfig
from gptlab.data.decoding import RECORD_LIMIT, blocks, characters, check_expansion, check_record
from gptlab.data.sources import Source
from gptlab.support.errors import GptlabError, some, suggestion

Document = Iterable[str]
"""In pieces, because a text file may be larger than memory."""


class FieldNotFoundError(GptlabError):
    """In one XML file of many, such as an index, this only means that the file is skipped."""


def documents(source: Source, config: DataConfig) -> Iterator[Document]:
    if source.format == "text":
        yield characters(source, config.encoding)
        return
    read = {"jsonl": _json_lines, "xml": _xml, "parquet": _parquet}[source.format]
    for text in read(source, config):
        yield [text.replace("\r\n", "\n").replace("\r", "\n")]


def _field_message(place: str, kind: str, field: str | None, candidates: list[str]) -> str:
    listed = f"Candidates: {some(candidates, 20) or 'none'}."
    if field is None:
        return f"{place} is structured: name the {kind} that holds the text with --field. {listed}"
    return (
        f"{place} has no text {kind} {field!r} (--field).{suggestion(field, candidates)} {listed}"
    )


def _json_lines(source: Source, config: DataConfig) -> Iterator[str]:
    for number, line in enumerate(_lines(source, config), start=1):
        if not line.strip():
            continue
        place = f"{source.name}, line {number},"
        try:
            # Files joined with `cat` keep their byte-order marks.
            record = json.loads(line.removeprefix("\ufeff"), strict=False)
        except (ValueError, RecursionError) as error:
            column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            raise GptlabError(
                f"{place} is not valid JSON{column}: {getattr(error, 'msg', error)}. "
                "JSON Lines has one whole object on each line; mend or remove this one."
            ) from error
        if not isinstance(record, dict):
            raise GptlabError(f"{place} is not a JSON object. Put one object on each line.")
        text = record.get(config.field, False)
        if not isinstance(text, str | None):
            keys = [key for key, value in record.items() if isinstance(value, str)]
            raise GptlabError(_field_message(place, "key", config.field, keys))
        try:
            (text or "").encode()
        except UnicodeEncodeError:
            raise GptlabError(
                f"{place} has half of a \\u surrogate pair, as a cut emoji leaves. Remove it."
            ) from None
        yield text or ""


def _lines(source: Source, config: DataConfig) -> Iterator[str]:
    unfinished: list[str] = []
    length, number = 0, 1
    for text in itertools.chain(characters(source, config.encoding), "\n"):
        *ends, rest = text.split("\n")
        for end in ends:
            yield "".join([*unfinished, end])
            unfinished, length, number = [], 0, number + 1
        unfinished.append(rest)
        length += len(rest)
        check_record(f"{source.name}, line {number},", length)


def _xml(source: Source, config: DataConfig) -> Iterator[str]:
    """The text within each element called `field`, in whatever namespace."""
    candidates: dict[str, None] = {}
    found, depth, held = False, 0, 0
    for length, events in _xml_events(source, config.encoding):
        held += length
        for event, element in events:
            name = element.tag.rpartition("}")[2]
            wanted = name == (config.field or "").rpartition(":")[2]
            if event == "start":
                depth += wanted
                continue
            depth -= wanted
            if depth:
                continue
            if wanted:
                found = True
                yield "".join(element.itertext())
            elif (element.text or "").strip() and len(candidates) < 100:
                candidates[name] = None
            held = 0
            element.clear()
            while element.getparent() is not None and element.getprevious() is not None:
                del element.getparent()[0]
        check_record(source.name, held)
    if not found:
        error = FieldNotFoundError if config.field or not candidates else GptlabError
        raise error(_field_message(source.name, "element", config.field, list(candidates)))


def _xml_events(source: Source, encoding: str | None) -> Iterator[tuple[int, Iterable[Any]]]:
    from lxml import etree

    parser = etree.XMLPullParser(
        events=("start", "end"),
        encoding="utf-8" if encoding else None,  # else the file's own declaration holds
        resolve_entities="internal",
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    chunks = (
        (text.encode() for text in characters(source, encoding)) if encoding else blocks(source)
    )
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


def _parquet(source: Source, config: DataConfig) -> Iterator[str]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise GptlabError(f"{source.name} needs pyarrow: pip install pyarrow") from None

    stored = source.path().stat().st_size
    if not stored:
        return
    try:
        with ExitStack() as stack:
            path: Any = source.path()
            if source.gzipped:  # Parquet is read from its end
                path = stack.enter_context(tempfile.TemporaryFile())
                path.writelines(blocks(source))
            file = stack.enter_context(pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False))
            texts = (pa.string(), pa.large_string(), pa.string_view())
            names = [
                c.name
                for c in file.schema_arrow
                if getattr(c.type, "value_type", c.type) in texts and not pa.types.is_nested(c.type)
            ]
            if config.field not in names:
                raise GptlabError(_field_message(source.name, "column", config.field, names))
            rows = _check_row_groups(source, file.metadata, config.field, stored)
            produced = 0
            for batch in file.iter_batches(rows, columns=[config.field], use_threads=False):
                for text in filter(None, batch.column(0).to_pylist()):
                    produced += len(text)
                    check_record(source.name, len(text))
                    check_expansion(source, produced, stored)
                    yield text
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise GptlabError(
            f"{source.name} is not a whole Parquet file: {error} Replace or remove it."
        ) from error


def _check_row_groups(source: Source, metadata: Any, field: str | None, stored: int) -> int:
    """Refuse from the footer what would not fit, and return how many rows are safe at once."""
    largest = 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema == field:
                check_record(source.name, column.total_uncompressed_size // max(1, group.num_rows))
                check_expansion(source, column.total_uncompressed_size, stored)
                largest = max(largest, column.total_uncompressed_size)
    # A dictionary can repeat one huge value in every row.
    return max(1, min(256, RECORD_LIMIT // largest))
