"""The columns that `transform` adds, and their types."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from roundel._data.leaves import is_simple
from roundel._data.schema import find

VECTOR = "vector"


def describe_outputs(schema: pa.Schema, labels: Sequence[str], sizes: Sequence[int]) -> list[dict[str, Any]]:
    """Return each output's `size` in values per row and its `type`: a NumPy dtype's name, or `VECTOR`."""

    def type_of(label: str, size: int) -> str:
        try:
            leaf, *others = find(label, schema)
        except ValueError:  # a frame to predict on need not have the label
            return "float64" if size == 1 else VECTOR
        if size != 1 or others or leaf.dims:
            return VECTOR
        return leaf.dtype if is_simple(leaf.type) else "float64"

    return [{"type": type_of(label, size), "size": size} for label, size in zip(labels, sizes, strict=True)]


@dataclasses.dataclass(frozen=True)
class OutputColumn:
    """One column of predictions."""

    name: str
    type: str
    size: int

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.list_(pa.float64()) if self.type == VECTOR else pa.from_numpy_dtype(np.dtype(self.type))

    def to_arrow(self, values: NDArray[np.float64]) -> pa.Array:
        """Convert `[rows, size]` predictions. One that an integer or a boolean cannot stand for is null."""
        flat = values.reshape(-1)
        if self.type == VECTOR:
            offsets = pa.array(np.arange(len(values) + 1) * self.size, pa.int32())
            return pa.ListArray.from_arrays(offsets, pa.array(flat))
        dtype = np.dtype(self.type)
        if dtype.kind == "f":
            return pa.array(flat.astype(dtype, copy=False))
        if dtype.kind == "b":
            return pa.array(flat > 0.5, mask=np.isnan(flat))
        rounded, limits = np.rint(flat), np.iinfo(dtype)
        fits = (rounded >= limits.min) & (rounded < float(limits.max + 1))
        return pa.array(np.where(fits, rounded, 0).astype(dtype), mask=~fits)
