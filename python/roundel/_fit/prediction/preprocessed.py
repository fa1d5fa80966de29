"""Prediction through the functions of `preprocess`."""

import contextlib
import dataclasses
import functools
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
    """The functions get the features alone, unless they ask for a label or a weight.

    Then they get the frame's. If it lacks them, values from the fit stand in, unless the inputs follow those.
    """

    others: Sequence[str]  # the label and weight columns
    samples: Mapping[str, Any]  # two values of each of those
    present: Sequence[str]  # those of them that the frame has

    def batches(self, data: pa.RecordBatch | pa.Table) -> Iterator[Inputs]:
        chunks = (data.slice(start, self.batch_size) for start in range(0, data.num_rows, self.batch_size))
        return ahead(self._inputs_for, chunks)

    def _inputs_for(self, data: pa.RecordBatch | pa.Table) -> Inputs:
        raw = functools.partial(self._raw, data)
        try:
            return self._through(raw())
        except KeyError as error:
            if not error.args or error.args[0] not in self.others:
                raise
        if len(self.present) == len(self.others):
            labelled = None
            with contextlib.suppress(ValueError):  # labels that are not known yet are null
                labelled = raw(self.present)
            if labelled is not None:
                return self._through(labelled)
        if self.samples:
            first, second = (self._through(raw() | self._stand_ins(i, data.num_rows)) for i in (0, 1))
            if all(is_same(first[key], second.get(key)) for key in first):
                return first
        raise ValueError(
            f"preprocess makes the model's inputs from {' or '.join(map(repr, self.others))} too, "
            "so every row needs that, in the type that it had in the fit"
        )

    def _raw(self, data: pa.RecordBatch | pa.Table, more: Sequence[str] = ()) -> Batch:
        keywords = Functions(
            self.preprocess, self.features, [TensorSpec(n, n) for n in more]
        ).loader_keywords()
        pad = {name: 0 for name in keywords["columns"] if name in self.ragged}
        return self._converted(data, Request(**keywords, pad=pad))

    def _stand_ins(self, index: int, rows: int) -> Batch:
        return {
            name: [two[index]] * rows if isinstance(two, list) else np.repeat(two[index : index + 1], rows, 0)
            for name, two in self.samples.items()
        }

    def _through(self, raw: Batch) -> Inputs:
        functions = Functions(self.preprocess, self.features, unused=self.others)
        return functions.finished(functions.preprocessed(raw), raw)
