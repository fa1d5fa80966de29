"""A batch to try a model on, where its outputs must be known before any row is read."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.leaves import is_extension, is_list
from roundel._fit.prediction.predictor import Inputs, Predictor
from roundel._fit.tensors import TensorSpec, blank_batch
from roundel._job.engine import Source

ROWS = 2


def blank_inputs(
    features: Sequence[TensorSpec], metadata: Mapping[str, Any], has_functions: bool
) -> Inputs | None:
    """Return blank rows like those of the fit, or of the given shapes. None if neither says."""
    if has_functions:
        return blank_batch(metadata["inputs"], ROWS) if "inputs" in metadata else None
    seen = metadata.get("shapes", [])
    seen = seen if len(seen) == len(features) else [None] * len(features)
    description = {
        spec.key: (spec.shape or own, spec.dtype) for spec, own in zip(features, seen, strict=True)
    }
    return blank_batch(description, ROWS) if all(shape for shape, _ in description.values()) else None


def inputs_from(predictor: Predictor, source: Source) -> tuple[Inputs, int]:
    """Return the frame's first rows if they are at hand, or else blank ones of its types, and their count."""
    rows = source.engine.first_rows(source, predictor.columns)
    if rows is None or not len(rows):
        assert source.schema is not None
        schema = pa.schema(map(source.schema.field, predictor.columns))
        rows = pa.Table.from_arrays([_blank(field.name, field.type, ROWS) for field in schema], schema=schema)
    rows = rows.slice(0, min(ROWS, predictor.batch_size))
    return next(predictor.batches(rows)), len(rows)


def _blank(name: str, type: pa.DataType, rows: int) -> pa.Array:
    if is_extension(type):
        return pa.ExtensionArray.from_storage(type, _blank(name, type.storage_type, rows))
    if is_list(type) and hasattr(type, "list_size"):
        return pa.FixedSizeListArray.from_arrays(
            _blank(name, type.value_type, rows * type.list_size), type=type
        )
    try:
        return pa.array(["" if "string" in str(type) or "binary" in str(type) else 0] * rows, type)
    except (pa.ArrowException, TypeError):
        try:
            return pa.array([0] * rows).cast(type)
        except pa.ArrowException:
            raise ValueError(
                f"the type of column {name!r} does not tell its shape: give input_shapes"
            ) from None
