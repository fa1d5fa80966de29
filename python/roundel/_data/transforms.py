"""The user's functions on rows and on batches, and the dtypes and shapes that are taken after them."""

import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._core.data import DTYPES, RAGGED
from roundel._data.casts import check_cast
from roundel._data.cells import from_cells
from roundel._data.convert import convert, one_batch
from roundel._data.destinations import import_torch
from roundel._data.layout import Output, Request, fit_shape
from roundel._data.profile import Profile
from roundel._data.schema import no_such

BatchTransform = Callable[[dict[str, Any]], Any]
RowTransform = Callable[[dict[str, Any]], Mapping[str, Any]]


def _unpad(values: Any, shape: tuple[int, ...], lengths: list[Any]) -> Any:
    """One row without its padding: an array, or lists of arrays where inner lengths vary too."""
    if not lengths:
        return values
    if shape[0] == RAGGED:
        values, lengths = values[: lengths[0]], lengths[1:]
    if not lengths:
        return values
    return [_unpad(item, shape[1:], [inner[i] for inner in lengths]) for i, item in enumerate(values)]


def _stack(values: list[Any]) -> Any:
    """An array; `values` itself if they are not numbers; or None if their shapes differ."""
    if isinstance(values[0], str | bytes):
        return values
    try:
        array = np.array([np.asarray(value) for value in values])
    except ValueError:
        return None
    return array if array.dtype.name in DTYPES else values


class Transforms:
    def __init__(
        self,
        on_row: RowTransform | None,
        on_batch: BatchTransform | None,
        request: Request,
        format: str,
        outputs: Sequence[Output] = (),
        any_row: Callable[[], pa.RecordBatch] | None = None,
    ) -> None:
        for name, function in (("row_transform", on_row), ("transform", on_batch)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")
        self._on_row = on_row
        self._on_batch = on_batch
        self._request = request
        self._torch = import_torch() if format == "torch" else None
        self._outputs = list(outputs)
        self._any_row = any_row
        ragged = {
            output.name: 0 for output in outputs if output.length_names and output.name not in request.shapes
        }
        self._pad = ragged | dict(request.pad)
        self._empty: dict[str, Any] | None = None

    def apply(self, batches: Iterator[dict[str, Any]]) -> Iterator[Any]:
        for batch in batches:
            if self._on_row is not None:
                batch = self._map_rows(self._on_row, batch)
            if self._on_batch is not None:
                batch = self._on_batch({name: self._to_format(value) for name, value in batch.items()})
            yield self.finish(batch)

    def _rows_of(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        columns = {}
        for output in self._outputs:
            values = batch[output.name]
            if lengths := [batch[name] for name in output.length_names]:
                values = [
                    _unpad(row, output.shape, rest) for row, *rest in zip(values, *lengths, strict=True)
                ]
            columns[output.name] = values
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _map_rows(self, function: RowTransform, batch: dict[str, Any]) -> dict[str, Any]:
        rows = [function(row) for row in self._rows_of(batch)]
        if not rows:  # Only a real row can tell what the function makes.
            assert self._any_row is not None
            self._empty = self._empty or self._map_rows(function, one_batch(self._outputs, [self._any_row()]))
            return {name: values[:0].copy() for name, values in self._empty.items()}
        for row in rows:
            if not isinstance(row, Mapping):
                raise TypeError(f"a row's transform must return a dict, not {type(row).__name__}")
            if row.keys() != rows[0].keys():
                raise ValueError(f"a row's transform returned the keys {list(rows[0])} and then {list(row)}")
        result: dict[str, Any] = {}
        for name in rows[0]:
            result |= self._collate(name, [row[name] for row in rows])
        return result

    def _collate(self, name: str, values: list[Any]) -> dict[str, Any]:
        stacked = _stack(values)
        if isinstance(stacked, list) or (
            stacked is not None and (name not in self._pad or stacked.ndim == 1)
        ):
            return {name: stacked}
        if name not in self._pad:
            lengths = sorted({len(value) if hasattr(value, "__len__") else 1 for value in values})
            sizes = f", of lengths {lengths[0]} and {lengths[-1]}" if len(lengths) > 1 else ""
            raise ValueError(
                f"a row's transform returned {name!r} in different shapes{sizes}; name it in pad to pad it"
            )
        return convert(pa.table({name: from_cells(values, False)}), Request(pad={name: self._pad[name]}))

    def _to_format(self, value: Any) -> Any:
        if self._torch is None or not isinstance(value, np.ndarray) or value.dtype.name not in DTYPES:
            return value
        return self._torch.from_numpy(np.require(value, requirements=["C", "W"]))

    def finish(self, batch: Any) -> Any:
        """Take the dtypes, the shapes and the format."""
        request = self._request
        if not request.dtypes and not request.shapes and type(batch) is not dict:
            return batch
        if not isinstance(batch, Mapping):
            raise TypeError(f"with dtypes, a transform must return a dict, not {type(batch).__name__}")
        batch = {name: self._to_format(value) for name, value in batch.items()}
        for name in {**request.dtypes, **request.shapes}:
            if name not in batch:
                raise ValueError(f"after the transform, {no_such('output', name, list(map(str, batch)))}")
            value = batch[name] if hasattr(batch[name], "dtype") else self._to_format(np.asarray(batch[name]))
            what = f"after the transform, {name!r}"
            if str(value.dtype).removeprefix("torch.") not in DTYPES:
                raise ValueError(f"{what} does not hold numbers")
            if name in request.dtypes:
                value = self._cast(what, value, request.dtypes[name])
            if name in request.shapes:
                value = value.reshape(
                    len(value), *fit_shape(what, request.shapes[name], math.prod(value.shape[1:]))
                )
            batch[name] = value
        return batch

    def _cast(self, what: str, value: Any, dtype: str) -> Any:
        if str(value.dtype).removeprefix("torch.") == dtype:
            return value
        is_numpy = isinstance(value, np.ndarray | np.generic)
        plain = (
            value if is_numpy else (value.double() if value.is_floating_point() else value).numpy(force=True)
        )
        check_cast(what, Profile.of_array(pa.array(plain.ravel())), dtype, self._request.cast_hint)
        if is_numpy and dtype == "bfloat16":  # on its way to JAX or TensorFlow, which bring this package
            return value.astype(importlib.import_module("ml_dtypes").bfloat16)
        return value.astype(dtype) if is_numpy else value.to(getattr(import_torch(), dtype))
