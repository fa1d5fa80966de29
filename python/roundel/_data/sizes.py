"""What rows take in memory once they are decoded, and slices of a batch that stay within a size."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.leaves import is_extension, is_list


def row_bytes(array: pa.Array) -> Any:
    """The bytes of each row, or one number for all. A dictionary and a run count as their values would."""
    type = array.type
    if is_extension(type):
        return row_bytes(array.storage)
    if pa.types.is_dictionary(type):
        return _taken(row_bytes(array.dictionary), array.indices.fill_null(0).to_numpy())
    if pa.types.is_run_end_encoded(type):
        rows = np.arange(array.offset, array.offset + len(array))
        return _taken(row_bytes(array.values), np.searchsorted(array.run_ends.to_numpy(), rows, "right"))
    if pa.types.is_struct(type):
        return sum(map(row_bytes, array.flatten()))
    if is_list(type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        if "view" in type.__class__.__name__.lower():  # Many rows may share their items.
            return 8 + lengths * int(np.mean(row_bytes(array.values)) if len(array.values) else 0)
        if np.ndim(items := row_bytes(array.flatten())) == 0:
            return 8 + lengths * items
        return 8 + np.diff(np.concatenate([[0], items.cumsum()])[np.concatenate([[0], lengths.cumsum()])])
    if str(type) in ("string_view", "binary_view") and len(array):  # Each view starts with its length.
        return 8 + np.frombuffer(array.buffers()[1], np.uint32)[4 * array.offset :: 4][: len(array)].astype(
            np.int64
        )
    if str(type) in ("string", "binary", "large_string", "large_binary"):
        return 8 + pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    return -(-array.nbytes // max(len(array), 1))


def _taken(sizes: Any, places: Any) -> Any:
    return sizes[places] if np.ndim(sizes) and len(sizes) else np.sum(sizes)


def slices_within(batch: pa.RecordBatch, columns: list[pa.Array], max_bytes: int) -> Iterator[pa.RecordBatch]:
    """Slices in which these columns, decoded, take about `max_bytes` at most."""
    step = max(max_bytes // 32, 1)  # The sizes take memory too.
    for start in range(0, len(batch), step):
        rows = min(step, len(batch) - start)
        ends = np.broadcast_to(sum(row_bytes(each.slice(start, rows)) for each in columns), rows).cumsum()
        cuts = np.flatnonzero(np.diff(ends // max_bytes)) + 1
        for first, stop in itertools.pairwise([0, *cuts.tolist(), rows]):
            yield batch.slice(start + first, stop - first)
