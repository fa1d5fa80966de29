"""pandas frames, and Python values such as NumPy arrays, as Arrow."""

import datetime
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._core.data import MAX_NESTING, nests_deeper
from roundel._data.admit import is_too_deep, table_of, unusable
from roundel._data.leaves import is_list, leaves_of, with_values
from roundel._data.marks import DECLARED, marked

_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, AttributeError, OverflowError, RecursionError)
_BOTTOMLESS = 1000  # levels that Python itself cannot pickle or print
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def _nest(arrays: list[Any], missing: list[bool], from_pandas: bool) -> pa.Array:
    """Arrays of one number of dimensions as lists of lists. pyarrow converts only flat ones."""
    ranks = {array.ndim for array in arrays}
    if len(ranks) > 1:
        raise ValueError(f"its arrays have {min(ranks)} and {max(ranks)} dimensions")
    shapes = np.array([array.shape for array in arrays], np.int64)
    # np.array([]) is float64, which would round the other rows' integers.
    flat = [array.ravel() for array in arrays if array.size] or [arrays[0].ravel()]
    join = (
        np.ma.concatenate if any(isinstance(array, np.ma.MaskedArray) for array in flat) else np.concatenate
    )
    nested = pa.array(join(flat), from_pandas=from_pandas)
    for axis in reversed(range(1, shapes.shape[1])):
        if np.all(shapes[:, axis] == shapes[0, axis]) and shapes[0, axis] > 0:
            nested = pa.FixedSizeListArray.from_arrays(nested, int(shapes[0, axis]))
        else:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            nested = pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), nested)
    offsets = np.zeros(len(missing) + 1, np.int64)
    offsets[1:][~np.array(missing)] = shapes[:, 0]
    return pa.LargeListArray.from_arrays(
        offsets.cumsum(), nested, mask=pa.array(missing) if any(missing) else None
    )


def _vector_fields(vector: Any) -> tuple[Any, ...]:
    if type(vector).__name__ == "SparseVector":
        return 0, vector.size, vector.indices, vector.values
    return 1, None, None, vector.toArray()


def _of_times(cells: Sequence[Any], from_pandas: bool) -> pa.Array:
    """Arrow goes by the first cell: after a date it drops times of day, and it takes numbers for times."""
    types = set(map(type, cells))
    if len(types) > 1:  # None and NaN, mostly
        cells = [None if _is_missing(cell) else cell for cell in cells]
        types = set(map(type, cells)) - {type(None)}
    if others := sorted(kind.__name__ for kind in types if not issubclass(kind, _TIMES)):
        raise ValueError(f"it has times beside values of type {others[0]}")
    if datetime.date in types and len(types) > 1:
        midnight = datetime.time()
        cells = [datetime.datetime.combine(c, midnight) if type(c) is datetime.date else c for c in cells]
    if any(issubclass(kind, datetime.datetime) for kind in types):
        zones = {cell.tzinfo is None for cell in cells if isinstance(cell, datetime.datetime)}
        if len(zones) > 1:
            raise ValueError("some of its times have a zone and some have none")
    return pa.array(cells, from_pandas=from_pandas)


def _of_objects(cells: Sequence[Any], from_pandas: bool) -> pa.Array:
    if getattr(cells, "dtype", np.object_) == np.object_ and nests_deeper(cells, MAX_NESTING + 1):
        # Arrow could run out of stack.
        kind = RecursionError if nests_deeper(cells, _BOTTOMLESS) else ValueError
        raise kind(f"it is nested more than {MAX_NESTING} levels deep")
    array = pa.array(cells, from_pandas=from_pandas)
    type = array.type
    if not type.num_fields or is_too_deep(type):
        return array
    if not any(pa.types.is_temporal(leaf.type) for leaf in leaves_of(pa.field("", type))):
        return array
    rows = [cell if valid else None for cell, valid in zip(cells, array.is_valid().to_pylist(), strict=True)]
    if is_list(type):
        items = [item for row in rows if row is not None for item in row]
        mended = from_cells(items, from_pandas)
        return array if mended.type == type.value_type else with_values(array, mended)
    names = [field.name for field in type]
    fields = [from_cells([row.get(name) if row else None for row in rows], from_pandas) for name in names]
    return pa.StructArray.from_arrays(fields, names, mask=array.is_null())


def from_cells(cells: Sequence[Any], from_pandas: bool) -> pa.Array:
    """With `from_pandas`, NaN is null."""
    first = next((cell for cell in cells if not _is_missing(cell)), None)
    if type(first).__name__ in ("DenseVector", "SparseVector"):  # What Spark's toPandas() leaves.
        return pa.array([None if _is_missing(cell) else _vector_fields(cell) for cell in cells], _VECTOR)
    if isinstance(first, _TIMES) and getattr(cells, "dtype", np.object_) == np.object_:
        return _of_times(cells, from_pandas)
    if getattr(first, "ndim", 0) == 0 or getattr(first, "dtype", None) == np.object_:
        return _of_objects(cells, from_pandas)
    missing = [_is_missing(cell) for cell in cells]
    arrays = [
        cell if isinstance(cell, np.ma.MaskedArray) else np.asarray(cell)
        for cell in cells
        if not _is_missing(cell)
    ]
    return _nest(arrays, missing, from_pandas)


def _described(name: str, array: pa.Array, source: Any) -> tuple[pa.Field, pa.Array]:
    """A pandas category declares its order. With no categories, its type is only a guess."""
    categories = getattr(getattr(source, "dtype", None), "categories", None)
    if categories is None:
        return pa.field(name, array.type), array
    if len(categories) == 0:
        return pa.field(name, pa.null()), pa.nulls(len(array))
    return marked(pa.field(name, array.type), DECLARED), array


def _failed(name: str, how: str, error: Exception, rows: int) -> tuple[pa.Field, pa.Array]:
    """A column that cannot be converted is an error only once it is chosen, unless it has no bottom."""
    if isinstance(error, RecursionError):
        raise ValueError(f"column {name!r} cannot be converted {how}: {error}") from None
    return unusable(name, f"cannot be converted {how}: {error}", rows)


def from_dict(columns: Mapping[str, Any]) -> pa.Table:
    converted = []
    for name, cells in columns.items():
        if isinstance(cells, str | bytes | Mapping) or not isinstance(cells, Iterable):
            raise TypeError(
                f"column {name!r} is a single {type(cells).__name__}, not an array or a list; "
                "for rows that are dicts, use pyarrow.Table.from_pylist"
            )
        values: Any = cells if hasattr(cells, "__len__") else list(cells)  # They are read more than once.
        try:
            array = from_cells(values, False)
        except _CONVERSION_ERRORS as error:
            converted.append(_failed(name, "to Arrow", error, len(values)))
        else:
            converted.append(_described(name, array, values))
    return table_of(converted)


def with_named_index(frame: Any) -> Any:
    """An index that has a name is a column like any other. One that has none only numbers the rows."""
    names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(level=names) if names else frame


def _from_series(name: str, series: Any) -> tuple[pa.Field, pa.Array | pa.ChunkedArray]:
    try:
        if type(series.dtype).__name__ == "SparseDtype":
            series = series.sparse.to_dense()
        if type(getattr(series.dtype, "categories", None)).__name__ in ("IntervalIndex", "PeriodIndex"):
            series = series.cat.rename_categories(str)  # Arrow cannot look up those of cut().
        array = (
            from_cells(series.to_numpy(), True)
            if series.dtype == object
            else pa.array(series, from_pandas=True)
        )
    except _CONVERSION_ERRORS as error:
        return _failed(name, "from pandas", error, len(series))
    return _described(name, array, series)


def pandas_names(frame: Any) -> list[str]:
    return [str(name) for name in with_named_index(frame.iloc[:0]).columns]


def from_pandas(frame: Any, names: Sequence[str] | None = None) -> pa.Table:
    """Converts only `names`, and shares the frame's memory where the types allow."""
    frame = with_named_index(frame)
    columns = [
        _from_series(str(name), frame.iloc[:, i])
        for i, name in enumerate(frame.columns)
        if names is None or str(name) in names
    ]
    return table_of(columns)
