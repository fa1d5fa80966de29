"""Results and output that reach the driver as the barrier stage's rows.

`spark.driver.maxResultSize` limits what one query brings. So the executors keep the rows, and the driver
fetches them in as many queries as that takes.
"""

import io
import itertools
import pickle
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as sql

SCHEMA = "rank long, number long, pieces long, piece binary"

Printed = Sequence[tuple[str, bytes]]  # each piece with its stream

_LARGEST_PIECE = 32 << 20
_HEADROOM = 2  # Spark also counts each task's metrics


def piece_bytes(size: int, limit: int | None) -> int:
    """Return a size at which one query can bring a piece from every rank."""
    return _LARGEST_PIECE if limit is None else max(min(limit // _HEADROOM // size, _LARGEST_PIECE), 1)


def rows_of(rank: int, output: Printed, result: bytes, step: int) -> Iterator[pa.RecordBatch]:
    """On a worker: yield at least one row."""
    whole = pickle.dumps(output) + result
    starts = range(0, len(whole), step)
    for number, start in enumerate(starts):
        row = {"rank": rank, "number": number, "pieces": len(starts), "piece": whole[start : start + step]}
        yield pa.RecordBatch.from_pylist([row])


def fetch(stage: DataFrame, size: int, limit: int | None) -> list[Row]:
    """Run the stage once, and return all its rows."""
    if limit is None:
        return stage.collect()
    kept = stage.localCheckpoint(eager=False)  # a cache would run the stage again if it lost a block
    rows = kept.where("number = 0").collect()
    wanted = [number * size + row.rank for row in rows for number in range(1, row.pieces)]
    at_once = max(limit // _HEADROOM // piece_bytes(size, limit), 1)
    for first in range(0, len(wanted), at_once):
        rows += kept.where(
            sql.expr(f"number * {size} + rank").isin(wanted[first : first + at_once])
        ).collect()
    return rows


def opened(rows: Sequence[Row]) -> Iterator[tuple[Printed, memoryview]]:
    """Yield each rank's output and pickled result, in order."""
    ordered = sorted(rows, key=lambda row: (row.rank, row.number))
    for _, own in itertools.groupby(ordered, lambda row: row.rank):
        whole = b"".join(row.piece for row in own)
        output = pickle.load(file := io.BytesIO(whole))
        yield output, memoryview(whole)[file.tell() :]
