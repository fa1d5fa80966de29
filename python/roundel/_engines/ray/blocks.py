"""Reading a Dataset's blocks where they lie, in Ray's object store."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from roundel._data.admit import unusable
from roundel._data.leaves import is_extension
from roundel._data.marks import with_declared_order
from roundel._data.part import Part
from roundel._data.peers import Peers, Steps
from roundel._data.schema import Columns, select, unify
from roundel._data.sources import to_table

_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"
_OBJECT = "ray.data.arrow_pickled_object"
_FETCH_AHEAD = 4


class Slice(NamedTuple):
    block: int  # its place in the Dataset
    ref: Any
    start: int
    stop: int


class BlockPart(Part):
    """One rank's slices. Ray maps a block on this node into memory, and first copies any other here."""

    def __init__(self, slices: Sequence[Slice], columns: Columns) -> None:
        self.expected_rows = sum(item.stop - item.start for item in slices)
        self._slices = slices
        self._columns = columns
        self._first: pa.Table | None = None
        self._schemas: list[tuple[str, pa.Schema]] = []

    def agree(self, peers: Peers) -> Steps[None]:
        """Compare the ranks' first blocks, so that a difference is blamed on blocks and not on ranks."""
        if self._slices:
            self._first = self._read(0)
        self._schemas = [schema for own in (yield self._schemas) for schema in own]
        unify(self._schemas)

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        for index in range(len(self._slices)):
            table, self._first = self._read(index) if self._first is None else self._first, None
            yield from table.to_batches()

    def _read(self, index: int) -> pa.Table:
        block, ref, start, stop = self._slices[index]
        if ahead := {item.ref for item in self._slices[index : index + _FETCH_AHEAD]}:
            ray.wait([*ahead], num_returns=len(ahead), timeout=0)
        data = ray.get(ref)
        try:
            table = read_block(data, self._columns).slice(start, stop - start)
        except ValueError as error:
            raise ValueError(f"block {block}: {error}") from error
        if not any(table.schema.equals(known, check_metadata=True) for _, known in self._schemas):
            self._schemas.append((f"block {block}", table.schema))
            unify(self._schemas)
        return table


def read_block(block: Any, columns: Columns = None) -> pa.Table:
    """Return these columns of an Arrow or pandas block, with Arrow's own types in place of Ray's."""
    if isinstance(block, bytes):  # from_arrow keeps Arrow's stream format as it was given
        block = pa.ipc.open_stream(block).read_all()
    table = select(block, columns) if isinstance(block, pa.Table) else to_table(block, columns)
    for index, field in enumerate(table.schema):
        if is_extension(field.type) and field.type.extension_name.startswith("ray."):
            table = table.set_column(index, *_plain_column(field, table.column(index)))
    return with_declared_order(table).replace_schema_metadata()


def _plain_column(field: pa.Field, column: pa.ChunkedArray) -> tuple[pa.Field, Any]:
    name = field.type.extension_name
    if name == _OBJECT:
        return unusable(field.name, "holds Python objects", len(column))
    if name not in (*_TENSORS, _RAGGED_TENSOR):
        return field, column
    arrays = [chunk.storage for chunk in column.chunks] or [pa.array([], field.type.storage_type)]
    if name == _RAGGED_TENSOR:
        arrays = [_nested_lists(array, field.type.ndim) for array in arrays]
    elif len(field.type.shape) > 1:
        arrays = [_tensors(array, field.type.shape) for array in arrays]
    # Vectors stay lists: Ray types each block by itself, so a ragged column has blocks of fixed shapes too.
    return field.with_type(arrays[0].type), pa.chunked_array(arrays)


def _tensors(lists: pa.Array, shape: Sequence[int]) -> pa.Array:
    type = pa.fixed_shape_tensor(lists.type.value_type, shape)
    if lists.null_count:
        storage = pa.array(lists.to_pylist(), type.storage_type)
    else:
        values = lists.flatten()
        if values.offset:  # pyarrow's to_numpy_ndarray() would ignore it, and give other rows
            values = pa.concat_arrays([values])
        storage = pa.FixedSizeListArray.from_arrays(values, type.storage_type.list_size)
    return pa.ExtensionArray.from_storage(type, storage)


def _nested_lists(tensors: pa.StructArray, dimensions: int) -> pa.Array:
    """Ray keeps each tensor's values flat, beside its shape."""
    flat, shape_lists = tensors.flatten()
    if dimensions <= 1:
        return flat
    shapes = np.zeros((len(tensors), dimensions), np.int64)
    present = pc.is_valid(shape_lists).to_numpy(zero_copy_only=False)
    shapes[present] = shape_lists.flatten().to_numpy().reshape(-1, dimensions)
    values = flat.flatten()
    for axis in reversed(range(dimensions)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        mask = pa.array(~present) if axis == 0 and not present.all() else None
        values = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values, mask=mask)
    return values
