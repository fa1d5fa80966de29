"""Delta tables. deltalake reads the log, but cannot read one file with its deletion vector or its names."""

import dataclasses
import functools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from roundel._data.files.parquet import names_in_file, read_rows
from roundel._data.tables.snapshot import Snapshot

_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


@dataclasses.dataclass(frozen=True)
class _File:
    path: str  # Within the table.
    size: int
    partition: Mapping[str, pa.Scalar]
    kept: pa.BooleanArray | None  # By its deletion vector. Rows past its end are kept.


def open_table(url: str, options: dict[str, str]) -> Any:
    from deltalake import DeltaTable

    return DeltaTable(url, storage_options=options or None)


def snapshot(table: Any) -> Snapshot:
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _FEATURES):
        raise ValueError(f"it uses the feature {unknown[0]}, which Roundel lacks; read it with Spark")
    schema, metadata = pa.schema(table.schema().to_arrow()), table.metadata()
    stored = _stored_names(table, metadata.configuration.get("delta.columnMapping.mode", "none"))
    vectors = _deletion_vectors(table) if "deletionVectors" in features else {}
    actions = pa.table(table.get_add_actions(flatten=True))
    partitions = {name: actions[f"partition.{name}"] for name in metadata.partition_columns if len(actions)}
    files = []
    for i, path in enumerate(actions["path"].to_pylist()):
        if path.startswith("/") or ":/" in path:
            raise ValueError("it has files outside its folder, as a shallow clone does; read it with Spark")
        partition = {name: values[i] for name, values in partitions.items()}
        size = actions["size_bytes"][i].as_py()
        files.append((size, _File(unquote(path), size, partition, vectors.pop(unquote(path), None))))
    if vectors:
        raise ValueError(f"its deletion vector for {min(vectors)} matches none of its files")
    read = functools.partial(_read, table.table_uri, table._storage_options, stored)
    schema = pa.schema(field.remove_metadata() for field in schema)
    return Snapshot(
        f"{table.table_uri} {metadata.id}", schema, sorted(files, key=lambda each: each[1].path), read
    )


def _deletion_vectors(table: Any) -> dict[str, pa.BooleanArray]:
    root = unquote(table.table_uri)
    return {
        unquote(url).removeprefix(root).lstrip("/"): pa.concat_arrays([kept.values])
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for url, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True)
    }


def _stored_names(table: Any, mode: str) -> dict[str, str | None]:
    """What the files call each column. None where they also have other names for its fields."""
    if mode.lower() == "id":
        raise ValueError("it has column mapping by id, which Roundel lacks; read it with Spark")
    key, fields = "delta.columnMapping.physicalName", json.loads(table.schema().to_json())["fields"]
    if mode.lower() == "none":
        return {field["name"]: field["name"] for field in fields}
    return {f["name"]: None if key in json.dumps(f["type"]) else f["metadata"][key] for f in fields}


def _read(
    url: str,
    options: dict[str, str] | None,
    stored: Mapping[str, str | None],
    files: list[_File],
    schema: pa.Schema,
    batch_bytes: int,
) -> Iterator[pa.RecordBatch]:
    from deltalake.fs import DeltaStorageHandler

    for name in (name for name in schema.names if stored[name] is None):
        raise ValueError(f"column {name!r} has column mapping within it: leave it out, or read it with Spark")
    storage = DeltaStorageHandler(url, options, {file.path: file.size for file in files})
    for file in files:
        with storage.open_input_file(file.path) as stream:
            present = {name.lower(): name for name in names_in_file(stream)}  # Delta ignores case.
            own = {name: present.get(str(stored[name]).lower()) for name in schema.names}
            names = [name for name in own.values() if name] or [*present.values()][:1]
            row = 0
            for batch in read_rows(stream, names, range(sys.maxsize), batch_bytes, is_local=False):
                columns = [_column(field, own[field.name], batch, file) for field in schema]
                result = pa.RecordBatch.from_arrays(columns, schema=schema)
                if file.kept is not None:
                    kept = file.kept[row : row + len(batch)]
                    result = result.filter(pa.concat_arrays([kept, pa.repeat(True, len(batch) - len(kept))]))
                row += len(batch)
                yield result


def _column(field: pa.Field, stored: str | None, batch: pa.RecordBatch, file: _File) -> pa.Array:
    if field.name in file.partition:
        return pa.repeat(file.partition[field.name], len(batch)).cast(field.type)
    if stored not in batch.schema.names:  # It was added after the file was written.
        return pa.nulls(len(batch), field.type)
    return batch.column(stored).cast(field.type)
