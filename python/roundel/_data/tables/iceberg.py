"""Iceberg tables, which pyiceberg reads file by file, with their deletes and their columns' ids."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from roundel._data.tables.snapshot import Snapshot

SUFFIX = ".metadata.json"
VERSION = re.compile(r"v?([0-9]+)([-.].*)?\.metadata\.json")


def open_table(url: str, names: list[str], options: dict[str, str]) -> Any:
    """`names` are the files in the folder `metadata`."""
    from pyiceberg.table import StaticTable

    if url.endswith(SUFFIX):
        return StaticTable.from_metadata(url, options)
    # A version-hint.text is left behind by some writers, so the numbers decide.
    versions = sorted((int(found[1]), found[0]) for found in map(VERSION.fullmatch, names) if found)
    numbers = [number for number, _ in versions]
    # A commit that lost a race leaves a twin, and a table that was made anew starts from 0 again.
    if numbers.count(numbers[-1]) > 1 or numbers.count(0) > 1:
        raise ValueError(
            "only its catalog knows which version is current: pass the table that pyiceberg loads from that, "
            f"or the path of a {SUFFIX} file"
        )
    return StaticTable.from_metadata(f"{url}/metadata/{versions[-1][1]}", options)


def snapshot(table: Any) -> Snapshot:
    tasks = sorted(table.scan().plan_files(), key=lambda task: task.file.file_path)
    schema = pa.schema(field.remove_metadata() for field in table.schema().as_arrow())
    files = [(task.file.file_size_in_bytes, task) for task in tasks]
    read = functools.partial(_read, table.metadata, table.io)
    return Snapshot(f"{table.location()} {table.metadata.table_uuid}", schema, files, read)


def _read(metadata: Any, io: Any, tasks: list[Any], schema: pa.Schema, _: int) -> Iterator[pa.RecordBatch]:
    from pyiceberg.expressions import AlwaysTrue
    from pyiceberg.io.pyarrow import ArrowScan

    scan = ArrowScan(metadata, io, metadata.schema().select(*schema.names), AlwaysTrue())
    for task in tasks:  # It reads all that it is given at once.
        for batch in scan.to_record_batches([task]):
            columns = [batch.column(field.name).cast(field.type) for field in schema]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
