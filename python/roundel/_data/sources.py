"""Recognising the kinds of table that users have."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from roundel._data.admit import table_of, unusable
from roundel._data.cells import from_dict, from_pandas, pandas_names
from roundel._data.files import is_path, open_files
from roundel._data.files.commits import check_dataset
from roundel._data.handoff import hand_off
from roundel._data.marks import DECLARED, declared_orders, marked, with_declared_order
from roundel._data.memory import piece_bytes, resolve_limit
from roundel._data.part import Part
from roundel._data.peers import Peers
from roundel._data.schema import Columns, choose, conform, names_in, positions_of, select, unify
from roundel._data.tables import snapshot_of
from roundel._data.tables.snapshot import Snapshot, SnapshotPart

_SCHEMA_SAMPLE_ROWS = 4096

_readers: dict[type, Callable[[Any, Columns], Part]] = {Snapshot: SnapshotPart}


def is_a(data: object, module: str, name: str) -> bool:
    """isinstance, without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def register(kind: type, open_part: Callable[[Any, Columns], Part]) -> None:
    """Let `Shard` take another kind of object, of which all ranks read their own parts."""
    _readers[kind] = open_part


def _reader_of(data: object) -> Callable[[Any, Columns], Part] | None:
    found = (reader for kind, reader in _readers.items() if isinstance(data, kind))
    return open_files if is_path(data) else next(found, None)


def needed(columns: Columns, available: list[str]) -> list[str]:
    """The columns that a frame must convert, before their types can tell which fields they have."""
    if columns is None:
        return available
    wanted = names_in(columns)
    inside = [name for name in wanted if name not in available]
    parents = [name for name in available if any(field.startswith(name + ".") for field in inside)]
    outside = [name for name in wanted if not any(name.startswith(parent + ".") for parent in parents)]
    choose(outside or parents, pa.schema((name, pa.null()) for name in available))
    return [name for name in available if name in wanted or name in parents]


def _from_polars(frame: Any, columns: Columns) -> pa.Table:
    """A column at a time, since Polars has types that Arrow lacks."""
    polars = sys.modules["polars"]
    names = needed(columns, frame.collect_schema().names())
    frame = frame.lazy().select(polars.selectors.by_name(names)).collect()
    converted = []
    for series in frame.iter_columns():
        try:
            if series.dtype == polars.Object:
                raise TypeError("it holds Python objects")
            array = pa.chunked_array([series.to_arrow()])
            field = pa.field(series.name, array.type)
            field = marked(field, DECLARED) if series.dtype == polars.Enum else field
        except (pa.ArrowException, TypeError) as error:
            field, array = unusable(series.name, f"cannot be converted from Polars: {error}", len(frame))
        converted.append((field, array))
    return table_of(converted)


def _from_datasets(dataset: Any, columns: Columns) -> pa.RecordBatchReader:
    """Its own table would lack what `select`, `filter` and `shuffle` have done."""
    if dataset.format["type"] == "custom":
        raise ValueError("the Dataset has a transform, which is not applied: use its map, or preprocess")
    chosen = dataset.select_columns(needed(columns, dataset.column_names)).with_format("arrow")
    schema = chosen.data.schema.remove_metadata()
    tables = (table.replace_schema_metadata() for table in chosen.iter(_SCHEMA_SAMPLE_ROWS))
    return pa.RecordBatchReader.from_batches(schema, (b for table in tables for b in table.to_batches()))


def _from_mapping(data: Mapping[Any, Any], columns: Columns) -> pa.Table:
    names = needed(columns, [str(name) for name in data])
    return from_dict({str(name): cells for name, cells in data.items() if str(name) in names})


def rereadable(data: Any) -> Any:
    """`data` in a form whose schema can be asked for before its rows. Some results open only once.

    A table's version is settled here.
    """
    if (table := snapshot_of(data)) is not None:
        return table
    if is_a(data, "duckdb", "DuckDBPyConnection"):  # What execute() returns.
        return (getattr(data, "to_arrow_reader", None) or data.fetch_record_batch)()
    frames = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("duckdb", "DuckDBPyRelation"))
    is_known = isinstance(data, pa.Table | pa.RecordBatch | pa.RecordBatchReader)
    if is_known or any(is_a(data, *kind) for kind in frames) or not hasattr(data, "__arrow_c_stream__"):
        return data
    return pa.RecordBatchReader.from_stream(data)


def _open(data: Any, columns: Columns) -> tuple[pa.Schema | None, Iterator[pa.RecordBatch]]:
    """The schema, if it is known before the rows, and the chosen columns of those."""
    data = snapshot_of(data) or data
    if isinstance(data, Part) or _reader_of(data):
        part = open_part(data, columns)
        part.limit = limit = resolve_limit(None)
        Peers().run(part.agree(Peers()))
        return None, part.batches(limit, piece_bytes(limit))
    if is_a(data, "pandas", "DataFrame"):
        data = from_pandas(data, needed(columns, pandas_names(data)))
    elif is_a(data, "polars", "DataFrame") or is_a(data, "polars", "LazyFrame"):
        data = _from_polars(data, columns)
    elif is_a(data, "pyarrow.dataset", "Dataset"):
        check_dataset(data)
        data = data.scanner(columns=needed(columns, data.schema.names)).to_reader()
    elif is_a(data, "datasets", "Dataset"):
        data = _from_datasets(data, columns)
    elif is_a(data, "datasets", "DatasetDict"):
        raise TypeError(f"a DatasetDict has several frames: choose one of {list(data)}")
    elif isinstance(data, Mapping):
        data = _from_mapping(data, columns)
    data = rereadable(data)

    if isinstance(data, pa.Table | pa.RecordBatch):
        data = with_declared_order(select(data, columns))
        return data.schema, iter(data.to_batches() if isinstance(data, pa.Table) else [data])
    if hasattr(data, "__arrow_c_stream__"):
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        indices = positions_of(choose(columns, reader.schema), reader.schema)
        schema = pa.schema(map(declared_orders(reader.schema).field, indices))
        return schema, (batch.select(indices) for batch in reader)
    if isinstance(data, Iterator | list | tuple):
        return None, (batch for item in data for batch in _open(item, columns)[1])
    raise TypeError(
        f"cannot read a table from {type(data).__name__}: pass a pandas or Polars frame, Arrow data or "
        "anything else with __arrow_c_stream__, or the path of Parquet, Arrow IPC or CSV files"
    )


class _LocalPart(Part):
    def __init__(self, data: object, columns: Columns) -> None:
        self._data = data
        self._columns = columns

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        return _open(self._data, self._columns)[1]


def open_part(data: Any, columns: Columns = None) -> Part:
    """What a rank passed to Shard."""
    if isinstance(data, Part):
        return data
    data = snapshot_of(data) or data
    if reader := _reader_of(data):
        return reader(data, columns)
    return _LocalPart([] if data is None else data, columns)


def split(
    df: object, num_parts: int, columns: Columns = None, memory_limit: int | str | None = None
) -> list[Part]:
    """A small picklable Part for each of the workers on this host. Keep the list until they have finished."""
    df = snapshot_of(df) or df
    if isinstance(df, Snapshot):
        if not df.files:
            raise ValueError("the data has zero rows")
        return [SnapshotPart(df, columns)] * num_parts
    if is_path(df):
        part = open_files(df, columns)
        part.schema()  # A misspelt column need not wait for the workers.
        if all(file.protocol != "memory" for file in part.files):  # Those exist only in this process.
            return [part] * num_parts
    parts = hand_off(_open(df, columns)[1], num_parts, resolve_limit(memory_limit))
    if not parts:
        raise ValueError("the data has zero rows")
    return parts


def schema_of(df: Any) -> pa.Schema:
    """Reads no rows from a stream. Where types must be inferred, the first rows decide."""
    df = snapshot_of(df) or df
    if reader := _reader_of(df):
        return reader(df, None).schema()
    if is_a(df, "pyarrow.dataset", "Dataset"):
        return declared_orders(df.schema)
    if is_a(df, "pandas", "DataFrame"):
        df = df.head(_SCHEMA_SAMPLE_ROWS)
    elif is_a(df, "polars", "LazyFrame") or is_a(df, "duckdb", "DuckDBPyRelation"):
        df = df.limit(0)
    elif isinstance(df, list | tuple) and df:
        return schema_of(df[0])
    schema = _open(df, None)[0]
    if schema is None:
        raise TypeError("an iterator of tables has no schema: wrap it in a pyarrow.RecordBatchReader")
    return schema


def first_rows(df: Any, columns: Columns, count: int) -> pa.Table | None:
    """None unless they are at hand, and taking them changes nothing."""
    if is_a(df, "pandas", "DataFrame") or is_a(df, "polars", "DataFrame"):
        return to_table(df.head(count), columns)
    return to_table(df.slice(0, count), columns) if isinstance(df, pa.Table | pa.RecordBatch) else None


def to_table(df: object, columns: Columns = None) -> pa.Table:
    schema, batches = _open(df, columns)
    if schema is not None:
        return pa.Table.from_batches(batches, schema)
    chunks = list(batches)
    if not chunks:
        return select(schema_of(df).empty_table(), columns)
    schema = unify((f"batch {index}", batch.schema) for index, batch in enumerate(chunks))
    return pa.Table.from_batches([conform(batch, schema) for batch in chunks], schema)
