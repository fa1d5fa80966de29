"""Impute and Standardize."""

import datetime
import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from roundel._core import data as core
from roundel._data.convert import one_batch
from roundel._data.encoding import NANOSECONDS, NUMBERS, TEXT, check_kind, kind_of, unit_of
from roundel._data.layout import Field, Output
from roundel._data.leaves import Kind, Leaf, innermost, is_list, leaves_of, with_values
from roundel._data.peers import Peers, Steps
from roundel._data.profile import Profile
from roundel._data.steps.step import Learner, Record, Step, plain

Floats = npt.NDArray[np.float64]
Shape = tuple[int, ...] | None  # Of a row. None if its lists differ in length.
Totals = list[tuple[int, int, int]]  # For each position: the count, the sum, and the sum of squares.

_TIMES = (datetime.date, datetime.time, datetime.timedelta)


def _floats(values: pa.Array, leaf: Leaf) -> Floats:
    """With NaN for null. Times count seconds, whatever their unit."""
    if pa.types.is_temporal(values.type):
        values = values.view(f"int{values.type.bit_width}")
    return _in_seconds(np.array(values.to_numpy(zero_copy_only=False), np.float64), leaf)


def _in_seconds(values: Floats, leaf: Leaf) -> Floats:
    if unit := unit_of(leaf):
        scale = NANOSECONDS[unit]
        return values / (10**9 // scale) if scale < 10**9 else values * (scale // 10**9)
    return values


def _rows(name: str, column: pa.Array, leaf: Leaf, shape: tuple[int, ...]) -> Floats:
    """Lists or vectors that all have one shape. A null one is NaN throughout."""
    if column.null_count == len(column):
        return np.full((len(column), *shape), math.nan)
    output = Output(name, "float64", shape, (Field(leaf.values or leaf, shape, fill=math.nan),))
    try:
        rows = one_batch([output], [pa.RecordBatch.from_arrays([column], [leaf.path[0]])])[name]
    except ValueError as error:
        raise ValueError(f"column {name!r} had the shape {list(shape)} in training, but {error}") from None
    return _in_seconds(rows, leaf)


def _shape_of(column: pa.Array, leaf: Leaf) -> Shape:
    extents = Profile.of_array(plain(column, leaf)).lengths if leaf.dims else []
    sizes = [extent[0] if extent and extent[0] == extent[1] else 0 for extent in extents]
    return tuple(sizes) if all(sizes) else None


def _pooled(totals: Totals) -> Totals:
    return [(sum(t[0] for t in totals), sum(t[1] for t in totals), sum(t[2] for t in totals))]


class _Moments(Learner):
    """Those of each position, or of all values together once rows have differed in shape."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shapes: set[Shape] = set()
        self._sums = core.Moments(1)
        self._earlier: Totals = []

    def add(self, column: pa.Array, leaf: Leaf, kind: str) -> None:
        shape = _shape_of(column, leaf)
        if shape not in self._shapes:
            self._earlier = _pooled([*self._earlier, *self._sums.totals()]) if self._shapes else []
            self._shapes |= {shape, None} if self._shapes else {shape}
            self._sums = core.Moments(1 if None in self._shapes else math.prod(shape or ()))
        if leaf.kind is Kind.VECTOR and None in self._shapes:
            raise ValueError(f"column {self._name!r} has vectors of different sizes")
        step = max(1, (1 << 18) // math.prod(shape or ()))  # Sparse vectors grow.
        for part in (column.slice(start, step) for start in range(0, len(column), step)):
            rows = (
                _rows(self._name, part, leaf, shape) if shape else _floats(innermost(plain(part, leaf)), leaf)
            )
            try:
                self._sums.add(rows)
            except ValueError:
                raise ValueError(
                    f"column {self._name!r} has an infinite value: replace or drop such values first"
                ) from None

    def finish(self, peers: Peers) -> Steps[Record]:
        everyone = yield self._shapes, [*self._earlier, *self._sums.totals()]
        shapes = set().union(*(own for own, _ in everyone))
        shape = next(iter(shapes)) if len(shapes) == 1 else None
        if shape:
            by_position = zip(*(totals for own, totals in everyone if own), strict=True)
            totals = [_pooled(list(each))[0] for each in by_position]
        else:
            totals = _pooled([each for _, totals in everyone for each in totals])
        if not all(count for count, _, _ in totals):
            raise ValueError(f"column {self._name!r} has no mean, since its training rows have only nulls")
        return {
            "shape": list(shape or ()),
            "mean": [total / (count << core.UNIT_BITS) for count, total, _ in totals],
            "std": [
                math.isqrt(n * squares - total**2) / (n << core.UNIT_BITS) for n, total, squares in totals
            ],
        }


def _on_values(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """A null list becomes an empty one."""
    if not is_list(array.type):
        return change(array)
    return with_values(array, _on_values(array.flatten(), change), keeps_nulls=False)


def _changed(name: str, record: Record, column: pa.Array, leaf: Leaf, change: Any) -> pa.Array:
    """`change` works on floats in place. What is NaN afterwards is null."""

    def changed(values: Floats) -> pa.Array:
        if np.isinf(values).any():
            raise ValueError(f"column {name!r} has an infinite value: replace or drop such values first")
        change(values)
        return pa.array(values.ravel(), from_pandas=True)

    if not (shape := tuple(record.get("shape", ()))):
        if leaf.kind is Kind.VECTOR:
            raise ValueError(f"column {name!r} has vectors, which it did not in training")
        return _on_values(plain(column, leaf), lambda values: changed(_floats(values, leaf)))
    result = changed(_rows(name, column, leaf, shape))
    for size in reversed(shape if leaf.tensor is None else (*shape[:-1], *leaf.tensor)):
        result = pa.FixedSizeListArray.from_arrays(result, size)
    return result


class Standardize(Step):
    """Subtracts each column's mean over the training rows, and divides by its standard deviation.

    Lists and vectors of one size are taken position by position, and ragged lists as a whole. Times count
    seconds. Nulls are left out of the statistics, and stay null. A constant column becomes zeros.
    """

    __module__ = "roundel"

    def _check(self, leaf: Leaf, kind: str) -> str | None:
        return "numbers or times" if kind == TEXT else None

    def _learner(self, name: str, limit: int) -> Learner:
        return _Moments(name)

    def _applied(self, name: str, record: Record, column: pa.Array, leaf: Leaf) -> pa.Array:
        means, deviations = np.array(record["mean"]), np.array(record["std"])
        scales = np.where(deviations > 0, deviations, 1.0)
        return _changed(name, record, column, leaf, lambda values: core.standardize(values, means, scales))


class _Shapes(_Moments):
    """For a given value, which also serves a column without any."""

    def add(self, column: pa.Array, leaf: Leaf, kind: str) -> None:
        if kind != TEXT:
            self._shapes.add(_shape_of(column, leaf))

    def finish(self, peers: Peers) -> Steps[Record]:
        shapes = set().union(*(yield self._shapes))
        return {"shape": list((shapes.pop() or ()) if len(shapes) == 1 else ())}


class Impute(Step):
    """Fills nulls and NaN with each column's mean over the training rows, or with `value`.

    Text needs a `value`, and integers stay integers with a whole one. Times become seconds since 1970,
    categories their values, and a null among ragged lists is empty.
    """

    __module__ = "roundel"

    def __init__(self, *columns: str, value: Any = None) -> None:
        super().__init__(*columns)
        is_number = isinstance(value, Real) and math.isfinite(value)
        if not is_number and not isinstance(value, (type(None), str, bytes, *_TIMES)):
            raise ValueError(f"Impute's value must be a finite number, text or a time, not {value!r}")
        self.value = value.item() if isinstance(value, np.generic) else value

    def _options(self) -> dict[str, Any]:
        return {"value": self.value}

    def _check(self, leaf: Leaf, kind: str) -> str | None:
        if pa.types.is_null(leaf.type) or (kind == TEXT) == isinstance(self.value, str | bytes):
            return None
        return "numbers or times unless its value is text" if kind == TEXT else "text if its value is text"

    def _learner(self, name: str, limit: int) -> Learner:
        return _Moments(name) if self.value is None else _Shapes(name)

    def _applied(self, name: str, record: Record, column: pa.Array, leaf: Leaf) -> pa.Array:
        value = self.value
        if value is None:
            fills = np.array(record["mean"])
            return _changed(name, record, column, leaf, lambda values: core.fill_missing(values, fills))
        given = pa.array([value])
        is_whole = isinstance(value, Integral) and record["is_integer"] and record["kind"] in (NUMBERS, None)
        if isinstance(value, str | bytes) or (is_whole and not (record["shape"] and column.null_count)):
            return _on_values(plain(column, leaf), lambda values: _filled(name, values, given))
        (own,) = leaves_of(field := pa.field(name, given.type))
        if isinstance(value, _TIMES) and record["kind"]:
            check_kind(name, record["kind"], kind_of(own, field))
        fills = _floats(given, own)
        result = _changed(name, record, column, leaf, lambda values: core.fill_missing(values, fills))
        return _on_values(result, lambda values: _filled(name, values, given)) if is_whole else result


def _filled(name: str, values: pa.Array, given: pa.Array) -> pa.Array:
    type = pa.int64() if pa.types.is_integer(given.type) else given.type
    if values.null_count == len(values):
        return pa.repeat(given.cast(type)[0], len(values))
    try:
        type = values.type if type != pa.int64() or values.type == pa.uint64() else type
        return values.cast(type).fill_null(given.cast(type)[0])
    except pa.ArrowException as error:
        raise ValueError(
            f"column {name!r} cannot be filled with {given[0]} as it was in training: {error}"
        ) from None
