"""Prediction from raw rows, which go through the fit's `transformation_fn` as they did in training."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.convert import one_batch, prepare
from roundel._data.layout import Request
from roundel._data.leaves import Kind
from roundel._data.schema import check_leaf, find
from roundel._data.transforms import Transforms
from roundel._fit.prediction.predictor import Inputs, Predictor
from roundel._fit.tensors import TEXT, conversion, explained
from roundel._fit.transformation import Row, is_same

_ROWS_TO_PROBE = 4  # of each batch


def usable_in(schema: pa.Schema, samples: Mapping[str, Sequence[Any]]) -> list[str]:
    """Return the label and weight columns that a frame has in the form in which the function got them."""

    def is_usable(name: str) -> bool:
        try:
            for leaf in find(name, schema):
                check_leaf(leaf, schema, strings=True)
        except ValueError:
            return False
        leaf = find(name, schema)[0]
        is_alike = all(leaf.is_string == isinstance(value, str | bytes) for value in samples[name])
        return is_alike and leaf.kind is not Kind.CATEGORY

    return list(filter(is_usable, samples))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RawPredictor(Predictor):
    """A label or a weight that the rows lack is stood in for by one from the fit."""

    function: Callable[[Row], Any]
    names: Sequence[str]  # the features, as the function knows them
    samples: Mapping[str, Sequence[Any]]  # two values of each label and weight column
    present: Sequence[str]  # those of them that the frame has

    def batches(self, data: pa.RecordBatch | pa.Table) -> Iterator[Inputs]:
        keywords = conversion([spec for spec in self.features if spec.dtype != TEXT])
        after = Request(dtypes=keywords["dtypes"], shapes=keywords["shapes"], cast_hint=keywords["cast_hint"])
        for start in range(0, data.num_rows, self.batch_size):
            with explained(self.features):
                batch = self._transformed(data.slice(start, self.batch_size), after)
            yield {spec.key: batch[spec.key] for spec in self.features}

    def _transformed(self, data: pa.RecordBatch | pa.Table, after: Request) -> dict[str, Any]:
        columns = {name: spec.column for name, spec in zip(self.names, self.features, strict=True)}
        try:
            labelled = Request(columns | {name: name for name in self.present}, strings=True)
            outputs, batches = prepare(data, labelled, self.encoding)
            rows = one_batch(outputs, batches)
        except ValueError:  # labels that are not known yet are null; a fault of the features comes again
            outputs, batches = prepare(data, Request(columns, strings=True), self.encoding)
            rows = one_batch(outputs, batches)
        lacking = [name for name in self.samples if name not in rows]
        probes = iter(range(_ROWS_TO_PROBE if lacking else 0))

        def on_row(row: Row) -> Row:
            if next(probes, None) is not None:
                self._check_independent(row, lacking)
            return self._features_of(row, lacking)

        transforms = Transforms(on_row, None, after, "numpy", outputs, lambda: batches[0])
        return dict(next(transforms.apply(iter([rows]))))

    def _features_of(self, row: Row, lacking: Sequence[str], sample: int = 0) -> Row:
        result = self.function(row | {name: copy.deepcopy(self.samples[name][sample]) for name in lacking})
        for name in self.names:
            if not isinstance(result, Mapping) or name not in result:
                raise ValueError(f"transformation_fn must return a dict that has {name!r}")
        return {spec.key: result[name] for name, spec in zip(self.names, self.features, strict=True)}

    def _check_independent(self, row: Row, lacking: Sequence[str]) -> None:
        def features(sample: int) -> list[Any]:
            return list(self._features_of(copy.deepcopy(row), lacking, sample).values())

        first = features(0)
        # A function that draws random numbers differs from call to call, whatever it is given.
        if not all(map(is_same, first, features(1))) and all(
            all(map(is_same, first, features(0))) for _ in range(16)
        ):
            raise ValueError(
                f"transformation_fn makes the features from {' or '.join(map(repr, lacking))} too, so with "
                "transform_input='raw' every row needs that, in the type that it had in the fit"
            )
