"""Prediction through the functions of `preprocess`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.layout import Request
from roundel._fit.ahead import ahead
from roundel._fit.prediction.predictor import Inputs, Predictor
from roundel._fit.preprocess import Batch, Functions
from roundel._fit.tensors import TensorSpec
from roundel._fit.transformation import is_same


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionPredictor(Predictor):
    """The functions get the labels and the weight too, if the frame has them.

    If a function needs them and it has not, rows from the fit stand in, unless the inputs follow those.
    """

    others: Sequence[str]  # what the model is not given: those columns, and any label that a function makes
    samples: Sequence[Mapping[str, Any]]  # two batches of one row of them
    present: Sequence[str]  # those that the frame has

    def batches(self, data: pa.RecordBatch | pa.Table) -> Iterator[Inputs]:
        chunks = (data.slice(start, self.batch_size) for start in range(0, data.num_rows, self.batch_size))
        return ahead(self._inputs_for, chunks)

    def _inputs_for(self, data: pa.RecordBatch | pa.Table) -> Inputs:
        # Labels that are not known yet may be null, or anything else that a function cannot take.
        for labels in [self.present, []] if self.present else [[]]:
            try:
                return self._through(self._raw(data, labels))
            except Exception:
                if not labels and not (self.samples and self.samples[0]):
                    raise
        first, second = (
            self._through(_repeated(row, data.num_rows) | self._raw(data, [])) for row in self.samples
        )
        if not all(is_same(first[key], second.get(key)) for key in first):
            raise ValueError(
                f"preprocess makes the model's inputs from {' or '.join(map(repr, self.samples[0]))} too, "
                "so every row needs that, in the type that it had in the fit"
            )
        return first

    def _raw(self, data: pa.RecordBatch | pa.Table, labels: Sequence[str]) -> Batch:
        types = {k: v for k, v in self.preprocess.types.items() if k not in self.preprocess.classes}
        preprocess = dataclasses.replace(self.preprocess, types=types)  # here classes come as their values
        functions = Functions(preprocess, self.features, [TensorSpec(name, name) for name in labels])
        return self._converted(data, Request(**functions.loader_keywords(self.ragged)))

    def _through(self, raw: Batch) -> Inputs:
        functions = Functions(self.preprocess, self.features, unused=self.others)
        return functions.finished(functions.preprocessed(raw), raw)


def _repeated(row: Mapping[str, Any], count: int) -> Batch:
    return {
        key: one * count if isinstance(one, list) else np.repeat(one, count, 0) for key, one in row.items()
    }
