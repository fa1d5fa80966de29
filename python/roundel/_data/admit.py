"""Checks arriving Arrow data, and rewrites the encodings that do not slice or travel well.

A column that cannot be used is not an error until someone chooses it. It is replaced by nulls, and the reason
is kept in its field's metadata.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from roundel._core.data import MAX_NESTING
from roundel._data.leaves import is_extension, is_list, is_simple, with_values
from roundel._data.marks import declared_orders
from roundel._data.sizes import slices_within

PROBLEM = b"roundel:problem"


def unusable(name: str, problem: str, rows: int) -> tuple[pa.Field, pa.Array]:
    return pa.field(name, pa.null(), metadata={PROBLEM: problem}), pa.nulls(rows)


def problem_of(field: pa.Field) -> str | None:
    problem = (field.metadata or {}).get(PROBLEM)
    return problem.decode() if problem else None


def batch_of(columns: list[tuple[pa.Field, pa.Array]]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(
        [array for _, array in columns], schema=pa.schema(f for f, _ in columns)
    )


def table_of(columns: list[tuple[pa.Field, pa.Array | pa.ChunkedArray]]) -> pa.Table:
    return pa.Table.from_arrays([array for _, array in columns], schema=pa.schema(f for f, _ in columns))


def _children(type: pa.DataType) -> list[pa.DataType]:
    if is_extension(type):
        return [type.storage_type]
    if pa.types.is_dictionary(type):
        return [type.value_type]
    return [type.field(i).type for i in range(type.num_fields)]


def is_too_deep(type: pa.DataType, allowed: int = MAX_NESTING) -> bool:
    allowed -= type.num_fields > 0
    return allowed < 0 or any(is_too_deep(child, allowed) for child in _children(type))


def _is_encoded(type: pa.DataType) -> bool:
    if is_extension(type) or pa.types.is_map(type) or pa.types.is_union(type):
        return False
    is_view = str(type).startswith(("string_view", "binary_view", "list_view", "large_list_view"))
    return is_view or pa.types.is_run_end_encoded(type) or any(map(_is_encoded, _children(type)))


def _decoded(array: pa.Array) -> pa.Array:
    type = array.type
    if not _is_encoded(type):
        return array
    if is_list(type):
        return with_values(array, _decoded(array.flatten()))
    if pa.types.is_struct(type):
        fields = [_decoded(child) for child in array.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in type], mask=array.is_null())
    if pa.types.is_dictionary(type):
        return pa.DictionaryArray.from_arrays(array.indices, _decoded(array.dictionary), ordered=type.ordered)
    if pa.types.is_run_end_encoded(type):
        return _decoded(pc.run_end_decode(array))
    return array.cast(pa.large_string() if str(type) == "string_view" else pa.large_binary())


def _validate(array: pa.Array) -> None:
    """As `validate(full=True)`, which would check all of a list's values again for every slice of it."""
    type = array.type
    is_plain_list = pa.types.is_list(type) or pa.types.is_large_list(type)
    array.validate(full=not is_plain_list and not pa.types.is_struct(type))
    if is_plain_list and len(array):
        offsets = array.offsets.to_numpy()
        if offsets[0] < 0 or offsets[-1] > len(array.values) or np.any(offsets[1:] < offsets[:-1]):
            raise pa.ArrowInvalid("the offsets of its lists are out of order or out of bounds")
        _validate(array.values[offsets[0] : offsets[-1]])
    elif pa.types.is_struct(type):
        for i in range(type.num_fields):
            _validate(array.field(i))


def _admit_column(field: pa.Field, batch: pa.RecordBatch, index: int) -> tuple[pa.Field, pa.Array]:
    if is_too_deep(field.type):
        return unusable(field.name, f"is nested more than {MAX_NESTING} levels deep", batch.num_rows)
    try:
        array = batch.column(index)
        if len(array) != batch.num_rows:
            raise pa.ArrowInvalid(f"it has {len(array)} of the batch's {batch.num_rows} rows")
        _validate(array)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        return unusable(field.name, f"is not valid Arrow data: {error}", batch.num_rows)
    array = _decoded(array)
    return pa.field(field.name, array.type, metadata=field.metadata), array


def admit_in_slices(batch: pa.RecordBatch, max_bytes: int) -> Iterator[pa.RecordBatch]:
    """Runs and views can stand for far more than they take, so they are decoded `max_bytes` at a time."""
    types = batch.schema.types
    places = [i for i, t in enumerate(types) if not (is_simple(t) or is_too_deep(t)) and _is_encoded(t)]
    try:
        encoded = [batch.column(i) for i in places]
        for array in encoded:
            _validate(array)
    except (pa.ArrowInvalid, pa.ArrowIndexError):  # `admit` says which.
        encoded = []
    return map(admit, slices_within(batch, encoded, max_bytes) if encoded else [batch])


def admit(batch: pa.RecordBatch) -> pa.RecordBatch:
    uses = Counter(batch.schema.names)
    if len(uses) == batch.num_columns and all(is_simple(f.type) and f.nullable for f in batch.schema):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowIndexError):  # Below finds which column it is.
            batch.validate(full=True)
            return batch.replace_schema_metadata()
    columns = {}
    for index, field in enumerate(declared_orders(batch.schema)):
        if uses[field.name] > 1:
            columns[field.name] = unusable(
                field.name, f"is the name of {uses[field.name]} columns", len(batch)
            )
        else:
            columns[field.name] = _admit_column(field, batch, index)
    return batch_of(list(columns.values()))
