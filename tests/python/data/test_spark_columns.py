"""Columns and files as real Spark makes them."""

import numpy as np
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import DenseVector, SparseVector
from pyspark.sql.types import ArrayType, DoubleType, StructField, StructType

import roundel
from support.shards import flat, whole


def rows_on_workers(df, columns):
    def work(shard):
        return flat(batch["x"].tolist() for batch in shard.loader(2, {"x": columns}, format="numpy"))

    return sorted(flat(roundel.run_on_dataframe(work, df, num_proc=2)))


def test_dense_and_sparse_vectors_are_the_same_numbers(spark, tmp_path):
    # https://github.com/uber/petastorm/issues/501
    rows = [[0.0] * 10, [0.0] * 9 + [4.0], np.arange(1.0, 11).tolist()]
    names = list("abcdefghij")
    df = (
        VectorAssembler(inputCols=names, outputCol="v")
        .transform(spark.createDataFrame(rows, names))
        .select("v")
    )
    assert {type(row.v) for row in df.collect()} == {DenseVector, SparseVector}
    assert rows_on_workers(df, "v") == rows
    assert whole(df.toPandas())["v"].tolist() == rows
    df.write.parquet(str(tmp_path / "out"))
    assert sorted(whole(tmp_path / "out")["v"].tolist()) == rows


def test_an_array_that_is_declared_free_of_nulls(spark):
    # https://github.com/mosaicml/streaming/issues/870
    schema = StructType([StructField("a", ArrayType(DoubleType(), containsNull=False), nullable=False)])
    rows = [[float(i)] * 3 for i in range(4)]
    assert (
        rows_on_workers(spark.createDataFrame([(row,) for row in rows], schema).repartition(2), "a") == rows
    )


def test_the_default_limit_follows_the_executor(spark_cluster):
    def work(shard):
        return shard.loader(1, format="numpy").state_dict()["memory_limit"]

    limits = roundel.run_on_dataframe(work, spark_cluster.range(4), num_proc=2)
    assert 0 < max(limits) <= 512 << 20
