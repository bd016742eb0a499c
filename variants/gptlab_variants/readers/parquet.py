"""The reader of Parquet files, which holds only a few rows in memory at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from gptlab import DataFile, GptlabError


def read_parquet(file: DataFile) -> Iterator[str | None]:
    """Yield the text of --field in each row of a Parquet file, or None where there is none."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise GptlabError(f"{file.name} needs pyarrow: pip install pyarrow") from None

    try:
        with file.open() as raw:
            if not raw.read(1):
                return
            with pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as table:
                yield from _read_rows(file, table)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise GptlabError(
            f"{file.name} is not a complete Parquet file: {error} Replace or remove it."
        ) from error


def _read_rows(file: DataFile, table: Any) -> Iterator[str | None]:
    """Yield the text of each row of `table`, an open ParquetFile, enforcing the size limits."""
    text_paths = [leaf.path for leaf in table.schema if leaf.logical_type.type == "STRING"]
    file.report_fields("column", [_split_path(path)[-1] for path in text_paths])
    paths = _select_paths(text_paths, file.fields)
    if not paths:
        return
    batch_size = _safe_batch_size(file, table.metadata, paths)
    top_level = table.schema_arrow.names
    columns = {path if path in top_level else _split_path(path)[0] for path in paths}
    batches = table.iter_batches(batch_size, columns=list(columns), use_threads=False)
    total = 0
    for text in file.pick(row for batch in batches for row in batch.to_pylist()):
        length = len(text or "")
        total += length
        file.check_size(record=length, total=total)
        yield text


def _select_paths(paths: Sequence[str], fields: Sequence[str]) -> list[str]:
    """Return the column paths that `fields` name. A whole path wins over a nested column's name."""
    selected = []
    for field in fields:
        if field in paths:
            selected.append(field)
        else:
            selected += [path for path in paths if field in _split_path(path)]
    return selected


def _split_path(path: str) -> list[str]:
    """Split a nested column's dotted path into names, without the levels that encode a list."""
    return path.replace(".list.element", "").replace(".list.item", "").split(".")


def _safe_batch_size(file: DataFile, metadata: Any, paths: Sequence[str]) -> int:
    """Return how many rows of the columns `paths` can be decoded at once.

    Raise if the sizes in the file's `metadata` already exceed the limits.
    """
    largest = 1
    for group_index in range(metadata.num_row_groups):
        group = metadata.row_group(group_index)
        for column_index in range(group.num_columns):
            column = group.column(column_index)
            if column.path_in_schema in paths:
                size = column.total_uncompressed_size
                file.check_size(record=size // max(1, group.num_rows), total=size)
                largest = max(largest, size)
    # Dictionary encoding can repeat one huge value in every row.
    return max(1, min(256, file.max_record_size // largest))
