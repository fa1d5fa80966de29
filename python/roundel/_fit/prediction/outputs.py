"""The columns that `transform` adds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from roundel._data.schema import find

VECTOR = "vector"


def describe_outputs(schema: pa.Schema, labels: Sequence[str], sizes: Sequence[int]) -> list[dict[str, Any]]:
    """Return each output's `size` in values per row and its `type`: "float32", "float64" or `VECTOR`."""

    def type_of(label: str, size: int) -> str:
        try:
            leaf, *others = find(label, schema)
        except ValueError:  # a frame to predict on need not have the label
            return "float64" if size == 1 else VECTOR
        if size != 1 or others or leaf.dims:
            return VECTOR
        return "float32" if leaf.type == pa.float32() else "float64"

    return [{"type": type_of(label, size), "size": size} for label, size in zip(labels, sizes, strict=True)]


@dataclasses.dataclass(frozen=True)
class OutputColumn:
    """One column of predictions."""

    name: str
    type: str  # a model that an earlier release saved has its label's type here, whatever that was
    size: int | None  # None for a vector whose size may follow its batch's, as a sequence's does

    @property
    def arrow_type(self) -> pa.DataType:
        if self.type == VECTOR:
            return pa.list_(pa.float64())
        return pa.float32() if self.type == "float32" else pa.float64()

    def to_arrow(self, values: NDArray[Any], rows: int) -> pa.Array:
        """Convert a batch's predictions. What a masked array hides is padding, and is left out."""
        if values.size != rows * self.size if self.size else values.shape[:1] != (rows,):
            raise ValueError(
                f"the model returned shape {list(values.shape)} for {rows} rows, but column "
                f"{self.name!r} takes {self.size or 'some'} value(s) for each row"
            )
        if self.type != VECTOR:
            return pa.array(values.astype("float32" if self.type == "float32" else "float64").reshape(-1))
        return _lists(values.astype(np.float64).reshape(rows, -1))


def _lists(values: NDArray[Any]) -> pa.Array:
    if isinstance(values, np.ma.MaskedArray):
        lengths, flat = values.count(axis=1), values.compressed()
    else:
        lengths, flat = np.full(len(values), values.shape[1]), values.reshape(-1)
    return pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), pa.array(flat))


def to_numpy(value: Any) -> NDArray[Any]:
    """Take a tensor of any framework, on any device."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def postprocessed(result: Any, rows: int) -> dict[str, pa.Array]:
    """Return the columns in what `postprocess` gave. Several values in a row are a flat list."""
    if not isinstance(result, Mapping) or not result or not all(isinstance(name, str) for name in result):
        raise ValueError(f"postprocess must return a dict of columns by name, not {type(result).__name__}")
    columns = {}
    for name, value in result.items():
        values = value if isinstance(value, list | pa.Array) else to_numpy(value)
        if (shape := values.shape if isinstance(values, np.ndarray) else (len(values),))[:1] != (rows,):
            raise ValueError(f"postprocess returned {name!r} in the shape {list(shape)} for {rows} rows")
        if not isinstance(values, np.ndarray):
            columns[name] = pa.array(values) if isinstance(values, list) else values
        elif math.prod(values.shape[1:]) == 1:
            columns[name] = pa.array(_storable(values).reshape(-1))
        else:
            wide = values.astype(np.float64) if values.dtype.kind == "f" else _storable(values)
            columns[name] = _lists(wide.reshape(rows, -1))
    return columns


def _storable(values: NDArray[Any]) -> NDArray[Any]:
    """Spark has neither halves nor unsigned integers."""
    if values.dtype.kind == "u":
        return values.astype(np.int64)
    return values.astype(np.float32) if values.dtype == np.float16 else values
