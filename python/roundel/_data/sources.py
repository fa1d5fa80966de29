"""Recognising the kinds of table that users have."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from roundel._data.cells import from_cells, from_pandas, pandas_names
from roundel._data.handoff import hand_off
from roundel._data.part import Part
from roundel._data.schema import Columns, choose

__all__ = ["Part", "choose", "open_part", "schema_of", "split", "to_table"]


def _is_a(data: object, module: str, name: str) -> bool:
    """isinstance, without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _select(data: pa.Table | pa.RecordBatch, columns: Columns) -> pa.Table | pa.RecordBatch:
    if columns is None:
        return data
    indices = data.schema.get_all_field_indices
    return data.select([i for name in choose(columns, data.schema) for i in indices(name)])


def _pandas_table(frame: Any, columns: Columns) -> pa.Table:
    if columns is None:
        return from_pandas(frame)
    try:
        names = choose(columns, pa.schema((name, pa.null()) for name in pandas_names(frame)))
    except ValueError:  # It may name a field inside a column, whose type is not known yet.
        names = None
    return _select(from_pandas(frame, names), columns)


def _open(data: Any, columns: Columns) -> tuple[pa.Schema | None, Iterator[pa.RecordBatch]]:
    """The schema, if it is known before the rows, and the chosen columns of those."""
    if _is_a(data, "pandas", "DataFrame"):
        data, columns = _pandas_table(data, columns), None
    elif _is_a(data, "polars", "LazyFrame"):
        data = data.collect()
    elif _is_a(data, "duckdb", "DuckDBPyConnection"):  # What execute() returns.
        data = data.arrow()
    elif isinstance(data, Mapping):
        data = pa.table({str(name): from_cells(values, False) for name, values in data.items()})

    if isinstance(data, pa.Table | pa.RecordBatch):
        data = _select(data, columns)
        return data.schema, iter(data.to_batches() if isinstance(data, pa.Table) else [data])
    if hasattr(data, "__arrow_c_stream__"):
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        fields = [
            reader.schema.field(reader.schema.get_all_field_indices(n)[0])
            for n in choose(columns, reader.schema)
        ]
        return pa.schema(fields), (_select(batch, columns) for batch in reader)
    if isinstance(data, Iterator | list | tuple):
        return None, (batch for item in data for batch in _open(item, columns)[1])
    raise TypeError(
        f"cannot read a table from {type(data).__name__}: pass a pandas or Polars frame, Arrow data or "
        "anything else with __arrow_c_stream__, or the path of Parquet, Arrow IPC or CSV files"
    )


class _LocalPart(Part):
    def __init__(self, data: object) -> None:
        self._data = data

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        return _open(self._data, None)[1]


def open_part(data: object) -> Part:
    """What a rank passed to Shard."""
    if isinstance(data, Part):
        return data
    return _LocalPart([] if data is None else data)


def split(df: object, num_parts: int, columns: Columns = None) -> list[Part]:
    """A small picklable Part for each of the workers on this host. Keep the list until they have finished."""
    parts = hand_off(_open(df, columns)[1], num_parts)
    if not parts:
        raise ValueError("the data has zero rows")
    return parts


def schema_of(df: object) -> pa.Schema:
    """Reads no rows from a stream."""
    schema = _open(df, None)[0]
    if schema is None:
        raise TypeError("an iterable of tables has no schema: wrap it in a pyarrow.RecordBatchReader")
    return schema


def to_table(df: object, columns: Columns = None) -> pa.Table:
    schema, batches = _open(df, columns)
    return pa.Table.from_batches(batches, schema)
