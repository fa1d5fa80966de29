"""`transform` on a Spark DataFrame: a lazy, streaming step that runs on the executors."""

import collections
import dataclasses
import hashlib
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType, UserDefinedType

from roundel._estimator.outputs import VECTOR
from roundel._estimator.predictor import Predictor

# Spark reuses its Python workers but unpickles the function for each task, so the models are kept here.
_loaded: collections.OrderedDict[bytes, Predictor] = collections.OrderedDict()
_MAX_LOADED = 3


@dataclasses.dataclass(frozen=True)
class _Shipped:
    """A predictor that is unpickled once in each worker process."""

    pickled: bytes
    digest: bytes

    def load(self) -> Predictor:
        if self.digest not in _loaded:
            if len(_loaded) == _MAX_LOADED:
                _loaded.popitem(last=False)
            _loaded[self.digest] = pickle.loads(self.pickled)
        _loaded.move_to_end(self.digest)
        return _loaded[self.digest]


def append_spark_predictions(df: DataFrame, predictor: Predictor) -> DataFrame:
    """Return `df` with the predictor's columns after its own."""
    pickled = cloudpickle.dumps(predictor)
    shipped = _Shipped(pickled, hashlib.sha256(pickled).digest())
    added = StructType(
        [StructField(output.name, from_arrow_type(output.arrow_type)) for output in predictor.outputs]
    )
    # Arrow UDFs came with Spark 4.1.
    append = _through_udf if hasattr(sql, "arrow_udf") else _through_map
    df = append(df, shipped, predictor.columns, added)
    vectors = [output.name for output in predictor.outputs if output.type == VECTOR]
    return df.withColumns({name: array_to_vector(_column(name)) for name in vectors})


def _through_udf(df: DataFrame, shipped: _Shipped, features: list[str], added: StructType) -> DataFrame:
    """Only the features cross to Python; the other columns stay in the JVM."""

    def predict(*columns: pa.Array) -> pa.Array:
        predictions = shipped.load()(pa.RecordBatch.from_arrays(list(columns), features))
        return pa.StructArray.from_arrays(predictions, added.names)

    def plain(name: str) -> Column:
        wrapped = isinstance(df.schema[name].dataType, UserDefinedType)
        return sql.unwrap_udt(_column(name)) if wrapped else _column(name)

    udf: Any = sql.arrow_udf(predict, added)  # type: ignore[attr-defined]
    predictions = udf(*map(plain, features))
    return df.select("*", *(predictions[name].alias(name) for name in added.names))


def _through_map(df: DataFrame, shipped: _Shipped, features: list[str], added: StructType) -> DataFrame:
    """Whole rows cross to Python and back, under plain names: mapInArrow cannot take one with a dot."""
    fields = [*df.schema, *added]
    plain = StructType(
        [StructField(f"c{i}", f.dataType, f.nullable, f.metadata) for i, f in enumerate(fields)]
    )
    places = [df.columns.index(name) for name in features]

    def predict(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            predictions = shipped.load()(pa.RecordBatch.from_arrays([batch[i] for i in places], features))
            yield pa.RecordBatch.from_arrays([*batch.columns, *predictions], plain.names)

    renamed = df.toDF(*plain.names[: len(df.columns)])
    return renamed.mapInArrow(predict, plain).toDF(*(field.name for field in fields))


def _column(name: str) -> Column:
    """The column of exactly this name, dots and all."""
    return sql.col("`" + name.replace("`", "``") + "`")
