"""Prediction over Arrow batches, whatever the framework and the kind of frame."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from roundel._data.convert import to_arrays
from roundel._data.encoding import Encoding
from roundel._data.schema import find
from roundel._fit.tensors import TensorSpec, conversion, explained

VECTOR = "vector"
_VALUES_AT_ONCE = 1 << 22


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


class Network(Protocol):
    """A framework's model as a function of NumPy arrays. It can be pickled."""

    def __call__(self, inputs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]: ...


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Turns feature columns into prediction columns."""

    network: Network
    features: Sequence[TensorSpec]
    encoding: Encoding  # the codes and the units of training
    columns: list[str]  # those of the frame that hold the features
    outputs: Sequence[OutputColumn]
    batch_size: int

    @property
    def fields(self) -> pa.Schema:
        return pa.schema((output.name, output.arrow_type) for output in self.outputs)

    def __call__(self, data: pa.RecordBatch | pa.Table) -> list[pa.Array]:
        results = [np.empty((data.num_rows, output.size)) for output in self.outputs]
        start = 0
        for inputs in self._batches(data):
            rows = len(inputs[0])
            for output, result, predicted in zip(self.outputs, results, self.network(inputs), strict=True):
                if predicted.size != rows * output.size:
                    raise ValueError(
                        f"the model returned shape {list(predicted.shape)} for {rows} rows, but column "
                        f"{output.name!r} takes {output.size} value(s) for each row"
                    )
                result[start : start + rows] = predicted.reshape(rows, output.size)
            start += rows
        return [output.to_arrow(result) for output, result in zip(self.outputs, results, strict=True)]

    def _batches(self, data: pa.RecordBatch | pa.Table) -> Iterator[list[NDArray[Any]]]:
        """A conversion has a fixed cost, so it takes many batches, unless dense rows would be too large."""
        width = sum(math.prod((feature.shape or ())[1:]) for feature in self.features)
        stride = self.batch_size * max(_VALUES_AT_ONCE // (width * self.batch_size), 1)
        keywords = conversion(self.features)
        for first in range(0, data.num_rows, stride):
            with explained(self.features):
                converted = to_arrays(data.slice(first, stride), encoding=self.encoding, **keywords)
            arrays = list(converted.values())
            for start in range(0, len(arrays[0]), self.batch_size):
                yield [array[start : start + self.batch_size] for array in arrays]
