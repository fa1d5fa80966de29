"""Adding predictions to a frame, so that the result is the same kind of frame."""

import sys
from typing import Any

import pyarrow as pa

from roundel._data.sources import is_a, is_vineyard_frame, rereadable, to_table
from roundel._engine.kinds import is_ray_dataset, is_spark_frame
from roundel._estimator.predictor import Predictor


def open_frame(df: Any) -> Any:
    """Return `df` in a form that can be asked for its schema and then for its rows."""
    is_remote = is_spark_frame(df) or is_ray_dataset(df)  # an Arrow stream would bring it to the driver
    return df if is_remote else rereadable(df)


def is_void(df: Any, schema: pa.Schema) -> bool:
    """Whether `df` has no rows and so no columns either, which happens to a Ray Dataset."""
    return is_ray_dataset(df) and not schema.names


def append_predictions(df: Any, opened: Any, predictor: Predictor) -> Any:
    """Return `df` with the predictor's columns after its own. Only a cluster's frames are done elsewhere.

    `opened` is `open_frame(df)`, since some frames open only once.
    """
    if is_spark_frame(df):
        from roundel._estimator.spark_transform import append_spark_predictions

        return append_spark_predictions(df, predictor)
    if is_vineyard_frame(df):
        from roundel._estimator.vineyard_transform import append_vineyard_predictions

        return append_vineyard_predictions(df, predictor)
    if is_ray_dataset(df):
        from roundel._estimator.ray_transform import append_ray_predictions

        return append_ray_predictions(df, predictor)
    if is_a(df, "pandas", "DataFrame"):
        return _append_to_pandas(df, predictor)
    if isinstance(df, pa.Table | pa.RecordBatch):
        return _append_to_arrow(df, predictor)
    if isinstance(df, pa.RecordBatchReader):
        batches = (_append_to_arrow(batch, predictor) for batch in df)
        return pa.RecordBatchReader.from_batches(_extended(df.schema, predictor), batches)
    if is_a(df, "polars", "DataFrame"):
        return _append_to_polars(df, predictor)
    if is_a(df, "polars", "LazyFrame"):
        return _append_to_polars(df.collect(), predictor).lazy()
    return _append_to_arrow(to_table(opened, None), predictor)


def _extended(schema: pa.Schema, predictor: Predictor) -> pa.Schema:
    added = [pa.field(output.name, output.arrow_type) for output in predictor.outputs]
    return pa.schema([*schema, *added], schema.metadata)


def _append_to_arrow(data: pa.Table | pa.RecordBatch, predictor: Predictor) -> Any:
    return type(data).from_arrays([*data.columns, *predictor(data)], schema=_extended(data.schema, predictor))


def _append_to_polars(df: Any, predictor: Predictor) -> Any:
    predictions = zip(predictor.outputs, predictor(to_table(df, predictor.columns)), strict=True)
    return df.with_columns(
        sys.modules["polars"].Series(output.name, column) for output, column in predictions
    )


def _append_to_pandas(df: Any, predictor: Predictor) -> Any:
    # Only the features go through Arrow: the index and the other columns may hold anything.
    predictions = predictor(to_table(df, predictor.columns))
    result = df.copy(deep=False)
    for output, column in zip(predictor.outputs, predictions, strict=True):
        result[output.name] = column.to_numpy(zero_copy_only=False, writable=True)
    return result
