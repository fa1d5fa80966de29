"""How columns become the tensors of a batch. `fit` and `transform` both go through here, so they agree."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.schema import check_leaf, choose, find
from roundel._fit.parameters import checks

_CAST_HINT = (
    "keep a feature whole with input_dtypes, such as input_dtypes=['int64'], "
    "or cast the column to a floating-point type to accept the rounding"
)


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One tensor of a batch."""

    key: str  # its name in the batch and in errors: the parameter that asked for it
    column: str
    dtype: str = "float32"
    shape: tuple[int, ...] | None = None


def feature_specs(columns: Sequence[str], input_shapes: Any, input_dtypes: Any) -> list[TensorSpec]:
    """Return the model's arguments, in order."""
    shapes = checks.one_each("input_shapes", input_shapes, columns)
    if input_dtypes is None:
        input_dtypes = ["float32"] * len(columns)
    dtypes = checks.one_each("input_dtypes", input_dtypes, columns)
    return [
        TensorSpec(
            f"input_shapes[{i}]",
            column,
            checks.dtype(f"input_dtypes[{i}]", dtypes[i]),
            checks.shape(f"input_shapes[{i}]", shapes[i]),
        )
        for i, column in enumerate(columns)
    ]


def label_specs(columns: Sequence[str], label_shapes: Any) -> list[TensorSpec]:
    """Return the labels, in order."""
    shapes = [None] * len(columns) if label_shapes is None else label_shapes
    return [
        TensorSpec(f"label_cols[{i}]", column)
        if shape is None
        else TensorSpec(f"label_shapes[{i}]", column, shape=checks.shape(f"label_shapes[{i}]", shape))
        for i, (column, shape) in enumerate(
            zip(columns, checks.one_each("label_shapes", shapes, columns), strict=True)
        )
    ]


def columns_of(specs: Sequence[TensorSpec], schema: pa.Schema) -> list[str]:
    """Return the frame's columns that `specs` read, each once. A spec may name a field of one."""
    return choose([spec.column for spec in specs], schema)


def conversion(
    specs: Sequence[TensorSpec], transformation: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """Return the keywords that make a loader, or `to_arrays`, produce `specs`."""
    keywords = {
        "columns": {spec.key: spec.column for spec in specs},
        "dtypes": {spec.key: spec.dtype for spec in specs},
        "shapes": {spec.key: spec.shape for spec in specs if spec.shape is not None},
        "cast_hint": _CAST_HINT,
    }
    if transformation is None:
        return keywords

    def transform_row(row: dict[str, Any]) -> dict[str, Any]:
        result = transformation(row)
        for spec in specs:
            if not isinstance(result, Mapping) or spec.column not in result:
                raise ValueError(f"transformation_fn must return a dict that has {spec.column!r}")
        return {spec.key: result[spec.column] for spec in specs}

    return keywords | {"columns": [spec.column for spec in specs], "row_transform": transform_row}


def check_schema(
    schema: pa.Schema, specs: Sequence[TensorSpec], transformed: bool = False, coded: Collection[str] = ()
) -> None:
    """Refuse what the schema alone shows to be wrong: a missing column, its type or its width.

    The `coded` leaves were categories in training, and so may come as plain strings.
    """
    for leaf in (leaf for spec in specs for leaf in find(spec.column, schema)):
        check_leaf(leaf, schema, strings=transformed or leaf.name in coded)
    for spec in () if transformed else specs:
        width = width_of(spec.column, schema)
        if spec.shape and width is not None and width != math.prod(spec.shape[1:]):
            raise ValueError(
                f"column {spec.column!r} has {width} value(s) in each row, which does not fit "
                f"{spec.key} = {list(spec.shape)}"
            )


def width_of(column: str, schema: pa.Schema) -> int | None:
    """Return the number of values in a row of `column`, where its type tells it."""
    leaves = find(column, schema)
    if any(None in leaf.dims or pa.types.is_null(leaf.type) for leaf in leaves):
        return None
    return sum(math.prod(size or 0 for size in leaf.dims) for leaf in leaves)


@contextlib.contextmanager
def explained(specs: Sequence[TensorSpec]) -> Iterator[None]:
    """Put the loader's complaints in terms of the estimator's parameters."""
    try:
        yield
    except ValueError as error:
        message = str(error).removesuffix(", or give fill_null")
        for spec in specs:
            if spec.shape and repr(spec.column) in message and message.endswith(str(list(spec.shape))):
                message += f" of {spec.key}"
        error.args = (message,)
        raise
