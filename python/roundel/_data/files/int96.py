"""INT96 times before 1970 as Arrow wrote them before its version 23, with a negative time of day.

In microseconds Arrow reads those 2**64 nanoseconds late. In nanoseconds it reads them right, if they fit.
"""

import functools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.leaves import leaves_of, rewritten

_LATE_MICROSECONDS, _LATE_REST = divmod(2**64, 1000)


def may_be_late(created_by: str | None) -> bool:
    found = re.match(r"parquet-cpp(?:-arrow)? version (\d+)", created_by or "")
    return found is not None and int(found[1]) < 23


def _corrected(nanoseconds: pa.Array, times: pa.Array) -> pa.Array:
    micro, nano = (each.view(pa.int64()).fill_null(0).to_numpy() for each in (times, nanoseconds))
    rest = nano - micro * 1000
    if np.isin(rest, (0, _LATE_REST)).all():  # they were written from whole microseconds, of any year
        late = (rest == _LATE_REST) * _LATE_MICROSECONDS
    else:
        late = micro - nano // 1000
    return pc.subtract(times.view(pa.int64()), pa.array(late)).view(times.type)


def _values(column: pa.Array, path: tuple[str, ...]) -> pa.Array:
    found: list[pa.Array] = []

    def keep(values: pa.Array) -> pa.Array:
        found.append(values)
        return values

    rewritten(column, {path: keep})
    return found[0]


def on_time(batch: pa.RecordBatch, in_nanoseconds: pa.Table) -> pa.RecordBatch:
    """Correct a batch from a second reading of its INT96 columns."""
    columns = batch.columns
    for field, other in zip(in_nanoseconds.schema, in_nanoseconds.columns, strict=True):
        index = batch.schema.get_field_index(field.name)
        changes = {
            own.path[1:]: functools.partial(_corrected, _values(other.combine_chunks(), own.path[1:]))
            for own, leaf in zip(leaves_of(batch.schema.field(index)), leaves_of(field), strict=True)
            if own.type != leaf.type
        }
        columns[index] = rewritten(columns[index], changes).cast(columns[index].type)
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)
