"""Bringing a DataFrame's rows to exactly one barrier task per rank.

Spark shuffles rows slowly, and delivers them in the order in which blocks happen to arrive. So each input
partition is first turned into Arrow messages, and what is shuffled is their bytes, in numbered pieces that
the barrier stage sorts. A rank's stream then depends only on the input partitions. The pieces are small
because Spark 3.5 limits a batch by rows alone, and would put ten thousand whole messages into one.

That takes a Python task for each partition, which costs more than a small frame's rows do. Such a frame is
shuffled as rows, which are dealt and sorted to give the same streams.
"""

import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from roundel._engines.spark.layout import Layout

Batches = Iterator[pa.RecordBatch]
Reader = Callable[[Batches], Batches]

_BATCH_BYTES = 40 << 20
_PIECE_BYTES = (1024, 4096)  # the least and the most
_SMALL_BYTES_PER_RANK = 32 << 20


def shuffled(
    df: DataFrame, layout: Layout, size: int, deal: bool, estimated_bytes: int | None
) -> tuple[DataFrame, Reader]:
    """Return a frame of `size` partitions, and the function that gets a rank's batches from one.

    With `deal`, each partition's batches go round the ranks, which leaves little for balancing to move.
    """
    rows = int(df.sparkSession.conf.get("spark.sql.execution.arrow.maxRecordsPerBatch") or 0)
    if _batches_are_counted(layout.schema, rows) and _is_small(layout, estimated_bytes, size):
        return _shuffled_rows(df, size, rows if deal else None), layout.restore
    piece = int(np.clip(_BATCH_BYTES // rows if rows > 0 else 0, *_PIECE_BYTES))
    cut = functools.partial(_cut, layout, partition_keys(size), deal, piece)
    pieces = df.mapInArrow(lambda batches: cut(batches), "key int, position long, piece binary")
    # Adaptive execution leaves a shuffle alone if its partition count was given.
    ordered = pieces.repartition(size, "key").sortWithinPartitions("position").select("piece")
    return ordered, functools.partial(_join, layout.schema)


def _batches_are_counted(schema: pa.Schema, rows: int) -> bool:
    """Whether Spark ends each batch after `rows` rows, and never earlier for its bytes."""
    if not all(map(pa.types.is_primitive, schema.types)) or any(map(pa.types.is_null, schema.types)):
        return False
    return 0 < rows * sum(type.bit_width for type in schema.types) // 8 <= _BATCH_BYTES


def _is_small(layout: Layout, estimated_bytes: int | None, size: int) -> bool:
    """Spark counts 8 bytes for a row, and an array as one of its items, however many a bundle holds."""
    widths = [max(type.bit_width // 8, 1) for type in layout.schema.types]
    counted = 8 + sum(widths[bundle[0]] for bundle in layout.bundles)
    limit = _SMALL_BYTES_PER_RANK * size * counted // (8 + sum(widths))
    return estimated_bytes is not None and estimated_bytes <= limit


def _shuffled_rows(df: DataFrame, size: int, batch_rows: int | None) -> DataFrame:
    # This id holds the partition, and in its lower 33 bits the row's number there.
    numbered = df.withColumn("position", sql.monotonically_increasing_id())
    turn = "shiftright(position, 33)"
    if batch_rows is not None:
        turn += f" + (position & {2**33 - 1}) div {batch_rows}"
    key = sql.expr(f"array({', '.join(map(str, partition_keys(size)))})[int(({turn}) % {size})]")
    return numbered.repartition(size, key).sortWithinPartitions("position").drop("position")


def partition_keys(size: int) -> list[int]:
    """Return, for each of `size` partitions, a key that Spark's hash partitioning sends there."""
    keys: dict[int, int] = {}
    for key in itertools.count():
        keys.setdefault(_murmur3(key) % size, key)
        if len(keys) == size:
            break
    return [keys[partition] for partition in range(size)]


def _murmur3(key: int) -> int:
    """Spark's hash() of an int. Bucketed tables are stored by it, so it does not change."""

    def times(value: int, factor: int) -> int:
        return value * factor & 0xFFFFFFFF

    def rotate(value: int, bits: int) -> int:
        return (value << bits | value >> 32 - bits) & 0xFFFFFFFF

    state = 42 ^ times(rotate(times(key, 0xCC9E2D51), 15), 0x1B873593)
    state = (rotate(state, 13) * 5 + 0xE6546B64) & 0xFFFFFFFF ^ 4
    state = times(state ^ state >> 16, 0x85EBCA6B)
    state = times(state ^ state >> 13, 0xC2B2AE35)
    state ^= state >> 16
    return state - (state >> 31 << 32)


def _cut(layout: Layout, keys: Sequence[int], deal: bool, piece: int, batches: Batches) -> Iterator[Any]:
    context = TaskContext.get()
    assert context is not None
    partition = context.partitionId()
    position = partition << 36
    for number, batch in enumerate(layout.restore(batches)):
        key = keys[(partition + number * deal) % len(keys)]
        message = batch.serialize()
        for start in range(0, message.size, _BATCH_BYTES):
            part = message.slice(start, min(_BATCH_BYTES, message.size - start))
            offsets = np.append(np.arange(0, part.size, piece), part.size).astype(np.int32)
            count = len(offsets) - 1
            pieces = pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(offsets), part])
            columns = [np.full(count, key, np.int32), np.arange(position, position + count), pieces]
            yield pa.record_batch(columns, names=["key", "position", "piece"])
            position += count


def _join(schema: pa.Schema, batches: Batches) -> Iterator[pa.RecordBatch]:
    stream = io.BufferedReader(_Pieces(batches))
    for message in pa.ipc.MessageReader.open_stream(stream):
        yield pa.ipc.read_record_batch(message, schema)


class _Pieces(io.RawIOBase):
    """The pieces as one stream of bytes. Within a batch they already lie end to end."""

    def __init__(self, batches: Batches) -> None:
        self._batches = iter(batches)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while not self._rest:
            if (batch := next(self._batches, None)) is None:
                return 0
            pieces = batch.column(0)
            _, offsets, data = pieces.buffers()
            ends = np.frombuffer(offsets, np.int64 if pa.types.is_large_binary(pieces.type) else np.int32)
            self._rest = memoryview(data).cast("B")[ends[pieces.offset] : ends[pieces.offset + len(pieces)]]
        count = min(len(target), len(self._rest))
        target[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
