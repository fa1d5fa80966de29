"""Prediction over Arrow batches, whatever the framework and the kind of frame."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa
from numpy.typing import NDArray

from roundel._data.convert import convert
from roundel._data.encoding import Encoding
from roundel._data.layout import Request
from roundel._data.schema import names_in
from roundel._data.steps.step import apply_steps
from roundel._fit.prediction.outputs import OutputColumn, postprocessed
from roundel._fit.preprocess import Preprocess
from roundel._fit.tensors import TensorSpec, conversion, explained

_VALUES_AT_ONCE = 1 << 22

Inputs = Mapping[str, Any]  # as a training batch has them, but in NumPy arrays unless a function made them


class Network(Protocol):
    """A framework's model as a function. It can be pickled."""

    def __call__(self, inputs: Inputs) -> Any:
        """Return what the model does."""

    def outputs(self, result: Any, inputs: Inputs) -> Sequence[NDArray[Any]]:
        """Return the array for each label in that."""

    def on_gpu(self, address: str) -> "Network":
        """Return one on the GPU that an engine has given, or this one if the framework sees none."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predictor:
    """Turns feature columns into prediction columns."""

    network: Network
    features: Sequence[TensorSpec]
    encoding: Encoding  # the codes and the units of training
    columns: list[str]  # those of the frame that hold the features
    batch_size: int
    preprocess: Preprocess
    ragged: Sequence[str]  # the columns that were so in training
    use_gpu: bool | None
    postprocess: Callable[[Any], Any] | None
    outputs: Sequence[OutputColumn] = ()  # unless there is `postprocess`
    fields: pa.Schema = None

    def on_gpu(self, address: str) -> "Predictor":
        return (
            self if self.use_gpu is False else dataclasses.replace(self, network=self.network.on_gpu(address))
        )

    def __call__(self, data: pa.RecordBatch | pa.Table) -> list[pa.Array]:
        starts = range(0, data.num_rows, self.batch_size)
        parts = [
            self._columns_for(inputs, min(self.batch_size, data.num_rows - start))
            for start, inputs in zip(starts, self.batches(data), strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        by_column = zip(self.fields.types, *parts, strict=True)
        return [pa.concat_arrays(own) if own else pa.array([], type) for type, *own in by_column]

    def _columns_for(self, inputs: Inputs, rows: int) -> list[pa.Array]:
        result = self.network(inputs)
        if self.postprocess is None:
            arrays = self.network.outputs(result, inputs)
            return [output.to_arrow(array, rows) for output, array in zip(self.outputs, arrays, strict=True)]
        made = postprocessed(self.postprocess(result), rows)
        try:
            return [
                made[f.name] if made[f.name].type == f.type else made[f.name].cast(f.type)
                for f in self.fields
            ]
        except (KeyError, pa.ArrowException):
            now = pa.schema((name, array.type) for name, array in made.items())
            raise ValueError(
                f"postprocess must always return the same columns, but gave\n{self.fields}\nand then\n{now}"
            ) from None

    def batches(self, data: pa.RecordBatch | pa.Table) -> Iterator[Inputs]:
        """A conversion has a fixed cost, so it takes many batches, unless dense rows would be too large."""
        stride = self.batch_size  # which a list is padded within
        if all(feature.shape for feature in self.features):
            width = sum(math.prod((feature.shape or ())[1:]) for feature in self.features)
            stride *= max(_VALUES_AT_ONCE // (width * self.batch_size), 1)
        pad = {spec.key: 0 for spec in self.features if spec.column in self.ragged and not spec.shape}
        request = Request(**conversion(self.features), pad=pad)
        for first in range(0, data.num_rows, stride):
            arrays = self._converted(chunk := data.slice(first, stride), request)
            for start in range(0, chunk.num_rows, self.batch_size):
                yield {key: array[start : start + self.batch_size] for key, array in arrays.items()}

    def _converted(self, data: pa.RecordBatch | pa.Table, request: Request) -> dict[str, Any]:
        steps = functools.partial(apply_steps, self.preprocess.leading, only=names_in(request.columns))
        with explained(self.features):
            return convert(data, request, self.encoding, steps if self.preprocess.leading else None)
