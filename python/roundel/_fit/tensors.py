"""How columns become the tensors of a batch. `fit` and `transform` both go through here, so they agree."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.schema import check_leaf, choose, find
from roundel._fit.parameters import checks

LENGTHS = "_lengths"  # after a ragged tensor's key
LABELS = "labels"  # the keyword of a model that computes its own loss
TEXT, BYTES = "string", "bytes"  # the dtypes of what stays a list

Description = Mapping[str, tuple[Sequence[int], str]]  # by key, a shape and a dtype

CAST_HINT = (
    "keep a feature whole with input_dtypes, such as input_dtypes=['int64'], "
    "or cast the column to a floating-point type to accept the rounding"
)


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One tensor of a batch."""

    key: str  # its name in the batch and in errors: its keyword, or else the parameter that asked for it
    column: str
    dtype: str = "float32"  # "" for the column's own
    shape: tuple[int, ...] | None = None
    is_typed: bool = False  # whether the user gave the dtype
    keyword: str | None = None
    side_by_side: tuple[str, ...] = ()  # if it is made of a list of columns, which `column` then begins

    @property
    def columns(self) -> tuple[str, ...]:
        return self.side_by_side or (self.column,)

    @property
    def name(self) -> str:
        return self.keyword or self.column


def feature_specs(
    parameter: str, given: Any, input_shapes: Any, input_dtypes: Any, coded: Collection[str] = ()
) -> list[TensorSpec]:
    """Return the model's arguments, in order. The `coded` columns are int64 by default."""
    if isinstance(given, Mapping) and given and all(isinstance(name, str) for name in given):
        specs = []
        for name, value in given.items():
            is_list = isinstance(value, list | tuple)
            columns = checks.names(f"{parameter}[{name!r}]", value if is_list else [value])
            specs.append(
                TensorSpec(name, columns[0], keyword=name, side_by_side=(*columns,) if is_list else ())
            )
    else:
        specs = [
            TensorSpec(f"input_shapes[{i}]", name) for i, name in enumerate(checks.names(parameter, given))
        ]
    return _described(specs, "input", input_shapes, input_dtypes, coded)


def as_given(features: Sequence[TensorSpec]) -> Any:
    """Undo `feature_specs`, for the columns."""
    by_keyword = {spec.keyword: list(spec.side_by_side) or spec.column for spec in features if spec.keyword}
    return by_keyword or [spec.column for spec in features]


def label_specs(
    columns: Sequence[str], label_shapes: Any, label_dtypes: Any = None, coded: Collection[str] = ()
) -> list[TensorSpec]:
    """Return the labels, in order."""
    specs = [TensorSpec(f"label_cols[{i}]", column) for i, column in enumerate(columns)]
    return [
        dataclasses.replace(spec, key=f"label_shapes[{i}]") if spec.shape else spec
        for i, spec in enumerate(_described(specs, "label", label_shapes, label_dtypes, coded))
    ]


def _described(
    specs: list[TensorSpec], role: str, shapes: Any, dtypes: Any, coded: Collection[str]
) -> list[TensorSpec]:
    names = [spec.name for spec in specs]
    shapes = checks.some_of(f"{role}_shapes", shapes, names)
    dtypes = checks.some_of(f"{role}_dtypes", dtypes, names)
    for i, (spec, shape, dtype) in enumerate(zip(specs, shapes, dtypes, strict=True)):
        default = "int64" if set(spec.columns) <= set(coded) else "float32"
        specs[i] = dataclasses.replace(
            spec,
            dtype=default if dtype is None else checks.dtype(f"{role}_dtypes[{i}]", dtype),
            shape=None if shape is None else checks.shape(f"{role}_shapes[{i}]", shape),
            is_typed=dtype is not None,
        )
    return specs


def by_column(specs: Sequence[TensorSpec], but: Collection[str] = ()) -> list[TensorSpec]:
    """Return a spec for each column that these read."""
    return [
        dataclasses.replace(spec, column=column, shape=None, side_by_side=()) if spec.side_by_side else spec
        for spec in specs
        for column in spec.columns
        if column not in but
    ]


def columns_of(specs: Sequence[TensorSpec], schema: pa.Schema) -> list[str]:
    """Return the frame's columns that `specs` read, each once. A spec may name a field of one."""
    return choose([column for spec in specs for column in spec.columns], schema)


def is_lengths(key: str, batch: Container[str]) -> bool:
    """Return whether it holds the lengths of another entry, at any depth."""
    found = re.fullmatch(rf"(.+){LENGTHS}(_[0-9]+)?", key, re.DOTALL)
    return found is not None and found[1] in batch


def describe(batch: Mapping[str, Any], rows: int) -> Description:
    """Return the shapes and the dtypes of a batch, with -1 for its rows."""

    def of(value: Any) -> tuple[list[int], str]:
        if not hasattr(value, "dtype"):
            return [-1], BYTES if isinstance(next(iter(value), None), bytes) else TEXT
        shape = list(value.shape)
        return [-1, *shape[1:]] if shape[:1] == [rows] else shape, str(value.dtype).removeprefix("torch.")

    return {
        key: of(value) for key, value in batch.items() if hasattr(value, "dtype") or isinstance(value, list)
    }


def blank_batch(description: Description, rows: int = 2) -> dict[str, Any]:
    """Undo `describe`, with zeros. Lists are as long as they can be, and masks hide nothing."""

    def of(key: str, shape: Sequence[int], dtype: str) -> Any:
        whole = description.get(key.removesuffix(LENGTHS), ((),))[0] if key.endswith(LENGTHS) else ()
        value = whole[1] if len(whole) > 1 else int(key == "attention_mask")
        sizes = [rows if size < 0 else size for size in shape]
        if dtype in (TEXT, BYTES):
            return np.full(sizes, "" if dtype == TEXT else b"", object)
        return np.full(sizes, value, "float32" if dtype == "bfloat16" else dtype)

    return {key: of(key, *each) for key, each in description.items()}


def conversion(
    specs: Sequence[TensorSpec], transformation: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """Return the keywords that make a loader, or a `Request`, produce `specs`."""
    keywords = {
        "columns": {spec.key: list(spec.side_by_side) or spec.column for spec in specs},
        "dtypes": {spec.key: spec.dtype for spec in specs if spec.dtype},
        "shapes": {spec.key: spec.shape for spec in specs if spec.shape is not None},
        "cast_hint": CAST_HINT,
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
    for leaf in (leaf for spec in specs for name in spec.columns for leaf in find(name, schema)):
        with explained(specs):
            check_leaf(leaf, schema, strings=transformed or leaf.name in coded)
    for spec in () if transformed else specs:
        width = None if spec.side_by_side else width_of(spec.column, schema)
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
        message = str(error).replace("or give fill_null", "or give preprocess an Impute")
        message = message.replace(
            "or give a transform that", "or give preprocess a Vocabulary or a function that"
        )
        for spec in specs:
            if spec.shape and repr(spec.column) in message and message.endswith(str(list(spec.shape))):
                message += f" of {spec.key}"
        error.args = (message,)
        raise
