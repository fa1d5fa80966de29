"""Parquet files."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from roundel._data.files.calendars import Calendar
from roundel._data.files.columnar import ColumnarPart
from roundel._data.files.commits import Commits
from roundel._data.files.int96 import may_be_late, on_time
from roundel._data.files.locate import File, expand
from roundel._data.files.part import Sharing
from roundel._data.leaves import Kind, leaves_of, rewritten
from roundel._data.marks import in_utc
from roundel._data.peers import Steps
from roundel._data.sizes import row_bytes, slices_within

if TYPE_CHECKING:
    import pyarrow.parquet as pq

# Spark's and Hive's timestamps. In nanoseconds they would wrap around outside the years 1677 to 2262.
INT96_UNIT = "us"
_FEWEST_ROWS = 16


def _int96_columns(reader: "pq.ParquetFile") -> set[str]:
    leaves = (reader.schema.column(i) for i in range(len(reader.schema)))
    paths = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
    names = reader.schema_arrow.names if paths else []
    return {name for name in names if any(f"{path}.".startswith(f"{name}.") for path in paths)}


def _marked(schema: pa.Schema, int96: set[str]) -> pa.Schema:
    if not int96:
        return schema
    return pa.schema((in_utc(field) if field.name in int96 else field for field in schema), schema.metadata)


def _count_rows(reader: "pq.ParquetFile") -> int:
    """The file's own total can be wrong. A row group's count is checked against a column's."""
    columns = range(len(reader.schema))
    flat = next((i for i in columns if reader.schema.column(i).max_repetition_level == 0), None)
    total = 0
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        values = group.column(flat or 0).num_values if columns else 0
        if values != group.num_rows and (flat is not None or group.num_rows <= 0) and columns:
            raise ValueError(f"its footer gives row group {index} {group.num_rows} rows, but {values} values")
        total += group.num_rows
    return total


class ParquetPart(ColumnarPart):
    """Divided by rows. Only a row group that straddles two ranks is decoded by both."""

    def _divide(self, sharing: Sharing) -> Steps[None]:
        yield from super()._divide(sharing)
        self.expected_rows = sum(map(len, self._ranges.values()))

    def _inspect(self, stream: pa.NativeFile) -> tuple[pa.Schema, int]:
        import pyarrow.parquet as pq

        reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit=INT96_UNIT)
        return _marked(reader.schema_arrow, _int96_columns(reader)), _count_rows(reader)

    def _read_units(
        self, file: File, stream: pa.NativeFile, units: range, size: int
    ) -> Iterator[pa.RecordBatch]:
        return read_rows(stream, list(dict.fromkeys(self._schema.names)), units, size, file.is_local)


def names_in_file(stream: pa.NativeFile) -> list[str]:
    import pyarrow.parquet as pq

    return list(pq.ParquetFile(stream).schema_arrow.names)


def read_rows(
    stream: pa.NativeFile, names: list[str], units: range, size: int, is_local: bool
) -> Iterator[pa.RecordBatch]:
    """Some columns of a range of a file's rows, in batches of about `size` bytes."""
    import pyarrow.parquet as pq

    # With a buffer, a row group is read a page at a time rather than whole.
    buffer_size = max(size // len(names), 64 << 10 if is_local else 1 << 20)
    open_file = functools.partial(
        pq.ParquetFile,
        stream,
        buffer_size=buffer_size,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=INT96_UNIT,
    )
    reader = open_file()
    int96 = _int96_columns(reader)
    calendar = Calendar(reader.metadata.metadata or {}, int96)
    doubtful = [name for name in names if {name, name.partition(".")[0]} & int96]
    again = None
    if doubtful and may_be_late(reader.metadata.created_by):
        again = open_file(metadata=reader.metadata, coerce_int96_timestamp_unit="ns")
    start = 0
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        row, start = start, start + group.num_rows
        if start <= units.start or row >= units.stop or group.num_rows == 0:
            continue
        rows = max(1, size * group.num_rows // max(1, _decoded_bytes(group, names)))
        exact = again and again.read_row_group(index, doubtful, use_threads=False)
        for batch in _batches(reader, open_file, index, names, min(rows, group.num_rows), size):
            if exact is not None:
                batch, exact = on_time(batch, exact.slice(0, len(batch))), exact.slice(len(batch))
            first = max(units.start - row, 0)
            if first < len(batch):
                own = batch.slice(first, units.stop - row - first)
                if int96:
                    own = pa.RecordBatch.from_arrays(own.columns, schema=_marked(own.schema, int96))
                yield calendar.gregorian(own)
            row += len(batch)
            if row >= units.stop:
                return
        if row != start:
            found = row - start + group.num_rows
            raise ValueError(f"its footer gives row group {index} {group.num_rows} rows, but it has {found}")


def _batches(
    reader: "pq.ParquetFile",
    open_file: Callable[..., Any],
    index: int,
    names: list[str],
    rows: int,
    size: int,
) -> Iterator[pa.RecordBatch]:
    """Repeated text may be any multiple of its size in the file, so it is decoded once that is known."""
    group, wanted = reader.metadata.row_group(index), {name.partition(".")[0] for name in names}
    texts = {
        chunk.path_in_schema: chunk.total_uncompressed_size
        for chunk in map(group.column, range(group.num_columns))
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.path_in_schema.partition(".")[0] in wanted
        and any("DICTIONARY" in encoding for encoding in chunk.encodings)
        and chunk.total_uncompressed_size * chunk.num_values > size
    }
    if not texts:
        yield from reader.iter_batches(rows, [index], names, use_threads=False)
        return

    def batches(coded: list[str], rows: int) -> Any:
        file = open_file(metadata=reader.metadata, read_dictionary=coded)
        return file.iter_batches(rows, [index], names, use_threads=False)

    schema = next(batches([], 1)).schema
    others = {field.name for field in schema if re.search("dictionary|extension|view|map<", str(field.type))}
    paths = [path for path in texts if not any(f"{path}.".startswith(f"{name}.") for name in others)]
    # Arrow would gather all of a large column in its dictionary, so its longest repeated value sets the pace.
    if large := [path for path in paths if texts[path] > 4 * size]:
        first = [column for column in next(batches(large, 1)).columns if pa.types.is_dictionary(column.type)]
        longest = sum(np.max(row_bytes(column.dictionary), initial=0) for column in first)
        rows = min(rows, max(_FEWEST_ROWS, 4 * size // max(int(longest), 1)))
    for batch in batches([path for path in paths if path not in large], rows):
        changed = [each for each, field in zip(batch.columns, schema, strict=True) if each.type != field.type]
        for part in slices_within(batch, changed, size) if changed else [batch]:
            yield pa.RecordBatch.from_arrays(list(map(_decoded, part.columns, schema)), schema=schema)


def _decoded(column: pa.Array, field: pa.Field) -> pa.Array:
    if column.type == field.type:
        return column
    plain = {
        leaf.path[1:]: pa.DictionaryArray.dictionary_decode
        for leaf in leaves_of(field.with_type(column.type))
        if leaf.kind is Kind.CATEGORY
    }
    return rewritten(column, plain).cast(field.type)


def _decoded_bytes(group: "pq.RowGroupMetaData", names: list[str]) -> int:
    """An estimate. Encodings can make a column far smaller than its values, even before compression."""
    wanted = {name.partition(".")[0] for name in names}
    chunks = (group.column(i) for i in range(group.num_columns))
    return sum(
        max(chunk.total_uncompressed_size, 8 * chunk.num_values)
        for chunk in chunks
        if chunk.path_in_schema.partition(".")[0] in wanted
    )


def parquet_dataset(filesystem: Any, path: str) -> "pq.ParquetDataset":
    """pyarrow's view of the current rows at `path`."""
    import pyarrow.parquet as pq

    commits = Commits(filesystem)
    paths = [file.path for file in expand(filesystem, path, commits)]
    if commits.met_a_stream and not paths:
        raise ValueError(f"{path} has nothing that its Spark streaming query has committed")
    source = paths if commits.met_a_stream else path
    opened = functools.partial(pq.ParquetDataset, source, filesystem=filesystem)
    dataset = opened(coerce_int96_timestamp_unit=INT96_UNIT)
    is_late = any(may_be_late(first.metadata.created_by) for first in dataset.fragments[:1])
    return opened() if is_late else dataset
