"""The columns that `transform` adds, and their types."""

import dataclasses
from collections.abc import Sequence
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
    size: int

    @property
    def arrow_type(self) -> pa.DataType:
        if self.type == VECTOR:
            return pa.list_(pa.float64())
        return pa.float32() if self.type == "float32" else pa.float64()

    def to_arrow(self, values: NDArray[np.float64]) -> pa.Array:
        """Convert `[rows, size]` predictions."""
        flat = values.reshape(-1)
        if self.type == VECTOR:
            offsets = pa.array(np.arange(len(values) + 1) * self.size, pa.int32())
            return pa.ListArray.from_arrays(offsets, pa.array(flat))
        return pa.array(flat.astype(np.float32) if self.type == "float32" else flat)
