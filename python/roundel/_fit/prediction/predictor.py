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
from roundel._fit.prediction.outputs import OutputColumn
from roundel._fit.tensors import TensorSpec, conversion, explained

_VALUES_AT_ONCE = 1 << 22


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
