"""`transform` on a Spark DataFrame: a lazy, streaming step that runs on the executors."""

import collections
import functools
import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import ArrayType, DoubleType, NullType, StructField, StructType, UserDefinedType

from roundel._engines.spark.artifacts import for_executors
from roundel._engines.spark.layout import arrow_schema, choose
from roundel._job.prediction import Predict, load_once
from roundel._job.reused_process import project_path
from roundel._pickling import Pickled

Load = Callable[[], Predict]


def append_predictions(df: DataFrame, predictor: Predict) -> DataFrame:
    """Return `df` with the predictor's columns after its own."""
    pickled = Pickled(predictor)
    key, sent = hashlib.sha256(pickled.data).digest(), for_executors(pickled, df.sparkSession)
    load = functools.partial(_load, key, sent, project_path())
    added = StructType([StructField(field.name, from_arrow_type(field.type)) for field in predictor.fields])
    # Arrow UDFs came with Spark 4.1. They take columns by name, in which Spark ignores case.
    folded = collections.Counter(name.lower() for name in df.columns)
    by_name = hasattr(sql, "arrow_udf") and all(folded[name.lower()] == 1 for name in predictor.columns)
    return (_through_udf if by_name else _through_map)(df, load, predictor.columns, added)


def _load(key: bytes, pickled: Pickled, path: list[str]) -> Predict:
    gpu = (context := TaskContext.get()) and context.resources().get("gpu")
    return load_once(key, pickled.open, path, gpu.addresses[0] if gpu and gpu.addresses else None)


def _finished(column: Column, field: StructField) -> Column:
    """Predictions of several floats travel as arrays, and end as vectors."""
    is_vector = isinstance(field.dataType, ArrayType) and field.dataType.elementType == DoubleType()
    return (array_to_vector(column) if is_vector else column).alias(field.name)


def _through_udf(df: DataFrame, load: Load, features: list[str], added: StructType) -> DataFrame:
    """Only the features cross to Python, bundled as they are for fit. The other columns stay in the JVM."""
    _, layout = choose(df, features)

    def predict(anchor: pa.Array, *bundles: pa.Array) -> pa.Array:
        sent = pa.RecordBatch.from_arrays(list(bundles), [str(i) for i in range(len(bundles))])
        (batch,) = layout.restore([sent])
        return pa.StructArray.from_arrays(load()(batch), added.names)

    def bundle(names: list[str]) -> Column:
        if len(names) > 1:
            return sql.expr(f"array({', '.join(map(quoted, names))})")
        column = sql.col(quoted(names[0]))
        return sql.unwrap_udt(column) if isinstance(df.schema[names[0]].dataType, UserDefinedType) else column

    # Spark would move the function below joins and limits, onto rows that the frame does not have. It cannot
    # pass a generator whose column it takes, while filters on other columns still reach the scan.
    anchor = f"roundel_{uuid.uuid4().hex}"
    anchored = df.select("*", sql.explode(sql.array(sql.lit(True))).alias(anchor))
    udf: Any = sql.arrow_udf(predict, added)  # type: ignore[attr-defined]
    predictions = udf(anchor, *(bundle([features[i] for i in places]) for places in layout.bundles))
    return anchored.select("*", *(_finished(predictions[field.name], field) for field in added)).drop(anchor)


def _through_map(df: DataFrame, load: Load, features: list[str], added: StructType) -> DataFrame:
    """Whole rows cross to Python and back, under plain names: mapInArrow cannot take one with a dot."""
    for field, sent in zip(df.schema, arrow_schema(df), strict=True):
        if pa.types.is_null(sent.type) and not isinstance(field.dataType, NullType):
            raise ValueError(
                f"column {field.name!r} is of type {field.dataType.simpleString()}, which Arrow cannot hold, "
                "and before Spark 4.1 transform passes every column through Arrow; cast it or drop it"
            )
    fields = [*df.schema, *added]
    plain = StructType(
        [StructField(f"c{i}", f.dataType, f.nullable, f.metadata) for i, f in enumerate(fields)]
    )
    places = [df.columns.index(name) for name in features]

    def predict(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            predictions = load()(pa.RecordBatch.from_arrays([batch[i] for i in places], features))
            yield pa.RecordBatch.from_arrays([*batch.columns, *predictions], plain.names)

    own, new = plain.names[: len(df.columns)], plain.names[len(df.columns) :]
    mapped = df.toDF(*own).mapInArrow(predict, plain)
    finished = (_finished(sql.col(name), field) for name, field in zip(new, added, strict=True))
    return mapped.select(*own, *finished).toDF(*(field.name for field in fields))


def quoted(name: str) -> str:
    """What names exactly this column, dots and all."""
    return "`" + name.replace("`", "``") + "`"
