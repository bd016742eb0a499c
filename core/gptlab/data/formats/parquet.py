"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

from gptlab.ingest.decoding import DataFile
from gptlab.ingest.unpacking import RECORD_LIMIT, check_expansion, check_record
from gptlab.support.errors import GptlabError


def read_parquet(file: DataFile) -> Iterator[str | None]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise GptlabError(f"{file.name} needs pyarrow: pip install pyarrow") from None

    if not (stored := file._source.path().stat().st_size):
        return
    try:
        with file.open() as raw, pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as table:
            leaves = [leaf for leaf in table.schema if leaf.logical_type.type == "STRING"]
            file._search.meet(file.name, "column", (_names(leaf.path)[-1] for leaf in leaves))
            if not file.fields:
                raise file._search.refusal(can_be_raw=False)
            # A column of that name comes before one that is nested in another.
            paths = [leaf.path for leaf in leaves]
            paths = [
                path
                for field in file.fields
                for path in ([field] if field in paths else paths)
                if field in (path, *_names(path))
            ]
            rows = _check_row_groups(file, table.metadata, paths, stored)
            columns = [p if p in table.schema_arrow.names else _names(p)[0] for p in paths]
            batches = table.iter_batches(rows, columns=[*{*columns}], use_threads=False)
            produced = 0
            for text in file.pick(row for batch in batches if paths for row in batch.to_pylist()):
                check_record(file.name, len(text or ""))
                check_expansion(file._source, produced := produced + len(text or ""), stored)
                yield text
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise GptlabError(
            f"{file.name} is not a whole Parquet file: {error} Replace or remove it."
        ) from error


def _names(path: str) -> list[str]:
    """Without the two levels that Parquet puts into every list."""
    return path.replace(".list.element", "").replace(".list.item", "").split(".")


def _check_row_groups(file: DataFile, metadata: Any, paths: list[str], stored: int) -> int:
    """Refuse from the footer what would not fit, and return how many rows are safe at once."""
    largest = 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema in paths:
                check_record(file.name, column.total_uncompressed_size // max(1, group.num_rows))
                check_expansion(file._source, column.total_uncompressed_size, stored)
                largest = max(largest, column.total_uncompressed_size)
    # A dictionary can repeat one huge value in every row.
    return max(1, min(256, RECORD_LIMIT // largest))
