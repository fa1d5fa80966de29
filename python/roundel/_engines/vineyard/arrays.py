"""A chunk's columns as Arrow arrays over Vineyard's own buffers.

This follows the stored layout rather than calling Vineyard's resolvers. Those convert every column whether it
is wanted or not, copy strings and matrices, and take C++'s `float` for 64 bits.
"""

import json
import math
import pickle
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.admit import batch_of, unusable
from roundel._data.cells import from_pandas
from roundel._data.part import IN_PLACE
from roundel._engines.vineyard.instance import Blobs

DATAFRAME = "vineyard::DataFrame"
RECORD_BATCH = "vineyard::RecordBatch"

# Field metadata: the column is pickled, so its type is known only once it has been read.
PICKLED = b"roundel:pickled"

_TENSOR = "vineyard::Tensor<"
_PICKLES = ("vineyard::PickleBuffer", "vineyard::Tensor<object>")
_CPP_TYPES = {"float": "float32", "int": "int32", "uint": "uint32", "uchar": "uint8", "char": "int8"}


def members(meta: Any, prefix: str) -> Iterator[Any]:
    return (meta[f"{prefix}-{index}"] for index in range(int(meta[f"{prefix}-size"])))


def _shape(tensor: Any) -> list[int]:
    return list(json.loads(tensor["shape_"]))


def _is_text(tensor: Any) -> bool:
    return "string" in tensor.typename


def _dtype(tensor: Any) -> np.dtype[Any]:
    name = tensor.typename.removeprefix(_TENSOR).removesuffix(">").removesuffix("_t")
    return np.dtype(tensor.get("value_type_meta_") or _CPP_TYPES.get(name, name))


def _frame_columns(chunk: Any) -> Iterator[tuple[str, Any]]:
    count = int(chunk["__values_-size"])
    names = [json.loads(chunk[f"__values_-key-{index}"]) for index in range(count)]
    # As with pandas, an index that has a name is a column.
    if "index_" in chunk and "value_" in (index := chunk["index_"]):
        name = json.loads(index["name"])
        if name is not None and name not in names:
            yield str(name), index["value_"]
    for position, name in enumerate(names):
        yield str(name), chunk[f"__values_-value-{position}"]


def rows_of(chunk: Any) -> int:
    if chunk.typename == RECORD_BATCH:
        return int(chunk["row_num_"])
    for _, column in _frame_columns(chunk):
        if "shape_" in column and (shape := _shape(column)):
            return shape[0]
    if (
        int(chunk["__values_-size"])
        and "index_" in chunk
        and "shape_" in (index := chunk["index_"]["value_"])
    ):
        return _shape(index)[0]
    return 0


def _frame_field(name: str, column: Any) -> pa.Field:
    if column.typename in _PICKLES:
        return pa.field(name, pa.null(), metadata={PICKLED: b""})
    if not column.typename.startswith(_TENSOR):
        return unusable(name, f"is stored as {column.typename}, which is not a column of values", 0)[0]
    if _is_text(column):
        # Vineyard takes a column of None for strings, whatever the other chunks hold.
        text = column["buffer_"]
        return pa.field(name, pa.null() if text["null_count_"] == text["length_"] else pa.large_string())
    try:
        type = pa.from_numpy_dtype(_dtype(column))
    except (TypeError, pa.ArrowException):
        return unusable(name, f"is stored as {column.typename}, which Arrow has no type for", 0)[0]
    for size in reversed(_shape(column)[1:]):
        type = pa.list_(type, size)
    return pa.field(name, type)


def schema_of(chunk: Any) -> pa.Schema:
    """From the metadata alone, which every instance has."""
    if chunk.typename == RECORD_BATCH:
        stored = json.loads(chunk["schema_"]["schema_binary_"])["bytes"]
        return pa.ipc.read_schema(pa.py_buffer(bytes(stored)))
    return pa.schema(_frame_field(name, column) for name, column in _frame_columns(chunk))


def _unpickle(meta: Any, blobs: Blobs) -> Any:
    return pickle.loads(blobs(meta["buffer_"]))


def _array(meta: Any, type: pa.DataType, blobs: Blobs) -> pa.Array:
    """`type` is the schema's, whose inner offsets can be narrower than those that were stored."""
    kind = meta.typename
    if kind in _PICKLES:
        return _unpickle(meta, blobs)
    length = int(meta["length_"])
    if kind == "vineyard::NullArray":
        return pa.nulls(length)
    nulls, offset = int(meta.get("null_count_", 0)), int(meta.get("offset_", 0))
    buffers = [blobs(meta["null_bitmap_"]) if nulls else None]
    buffers += [blobs(meta[key]) for key in ("buffer_offsets_", "buffer_data_", "buffer_") if key in meta]
    children = [_array(meta["values_"], type.value_type, blobs)] if "values_" in meta else None
    if "Large" in kind and children:
        type = pa.large_list(children[0].type)
    elif "Large" in kind:
        type = pa.large_string() if "String" in kind else pa.large_binary()
    return pa.Array.from_buffers(type, length, buffers, nulls, offset, children)


def _tensor(tensor: Any, blobs: Blobs) -> pa.Array:
    if _is_text(tensor):
        return _array(tensor["buffer_"], pa.large_string(), blobs)
    shape = _shape(tensor)
    # The buffer is in C's order, whatever order the array had.
    values = np.frombuffer(blobs(tensor["buffer_"]), _dtype(tensor), math.prod(shape))
    # Arrow's search for NaN is several times slower than a minimum, which any NaN spreads to.
    array = pa.array(values, from_pandas=values.dtype.kind == "f" and bool(np.isnan(values.min(initial=0))))
    for size in reversed(shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _pickled_column(name: str, values: Any, rows: int) -> tuple[pa.Field, pa.Array]:
    import pandas as pd

    if getattr(values, "shape", None) != (rows,):
        return unusable(name, f"is stored as one {type(values).__name__}, not as a column of values", rows)
    table = from_pandas(pd.DataFrame({name: values}))
    return table.field(0), table.column(0).combine_chunks()


def _frame_column(name: str, column: Any, rows: int, blobs: Blobs) -> tuple[pa.Field, pa.Array]:
    if column.typename in _PICKLES:
        return _pickled_column(name, _unpickle(column, blobs), rows)
    field = _frame_field(name, column)
    return field, pa.nulls(rows) if pa.types.is_null(field.type) else _tensor(column, blobs)


def read(chunk: Any, names: Collection[str], blobs: Blobs, mapped: bool) -> pa.RecordBatch:
    """The columns in `names` of a chunk that has rows. `mapped` says that `blobs` copies nothing."""
    rows = rows_of(chunk)
    stored: list[Any] = []
    columns = []
    if chunk.typename == RECORD_BATCH:
        for field, column in zip(schema_of(chunk), members(chunk, "__columns_"), strict=True):
            if field.name in names:
                array = _array(column, field.type, blobs)
                stored.append(column)
                columns.append((field.with_type(array.type), array))
    else:
        for name, column in _frame_columns(chunk):
            if name in names:
                stored.append(column)
                columns.append(_frame_column(name, column, rows, blobs))
    for field, array in columns:
        if len(array) != rows:
            raise ValueError(
                f"column {field.name!r} has {len(array)} of the {rows} rows of chunk {chunk.id!r}"
            )
    in_place = mapped and not any(column.typename in _PICKLES for column in stored)
    return batch_of(columns).replace_schema_metadata({IN_PLACE: b""} if in_place else None)
