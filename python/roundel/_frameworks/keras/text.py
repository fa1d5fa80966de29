"""Features that reach a model as strings. Only Keras has layers for those, such as TextVectorization."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.convert import convert
from roundel._data.layout import Request
from roundel._data.leaves import Kind
from roundel._data.schema import find
from roundel._fit.prediction.predictor import Inputs, Predictor
from roundel._fit.tensors import TEXT, TensorSpec, check_schema


def numeric(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in specs if spec.dtype != TEXT]


def is_among(specs: Sequence[TensorSpec]) -> bool:
    return any(spec.dtype == TEXT for spec in specs)


def unchanged(batch: dict[str, Any]) -> dict[str, Any]:
    """A loader hands strings only to a transform."""
    return batch


def check(schema: pa.Schema, specs: Sequence[TensorSpec]) -> None:
    """Check the columns of those `specs` that are text."""
    for spec in (spec for spec in specs if spec.dtype == TEXT):
        check_schema(schema, [spec], transformed=True)
        if [(leaf.kind, leaf.dims) for leaf in find(spec.column, schema)] != [(Kind.TEXT, ())]:
            raise ValueError(f"the model takes strings from column {spec.column!r}: cast it to a string type")


class TextPredictor(Predictor):
    def batches(self, data: pa.RecordBatch | pa.Table) -> Iterator[Inputs]:
        columns = {spec.key: spec.column for spec in self.features if spec.dtype == TEXT}
        others = Predictor.batches(dataclasses.replace(self, features=numeric(self.features)), data)
        for start in range(0, data.num_rows, self.batch_size):
            texts = convert(data.slice(start, self.batch_size), Request(columns, strings=True))
            yield {**texts, **(next(others) if len(columns) < len(self.features) else {})}
