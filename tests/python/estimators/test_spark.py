"""The Spark ML stages, on real Spark."""

import collections
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import DenseVector, SparseVector, VectorUDT
from pyspark.sql import functions as sql
from torch import nn

import roundel
from roundel.spark.common.backend import SparkBackend
from roundel.spark.common.store import LocalStore
from roundel.spark.torch import TorchEstimator, TorchModel
from support.estimators import RATE, Witness, make_rows, settings

SCHEMA = "id long, x array<double>, y double"


def partitioned(spark, rows, sizes):
    """A DataFrame whose partitions have these sizes."""
    records = iter(zip(*(rows[name].tolist() for name in ("id", "x", "y")), strict=True))
    parts = [[next(records) for _ in range(size)] for size in sizes]
    return spark.createDataFrame(spark.sparkContext.parallelize(parts, len(parts)).flatMap(iter), SCHEMA)


def check_fit(folder, df, rows, ranks, transport="shm", **changes):
    def loss(output, label):
        from roundel._runtime import state

        peers = {state.transport(peer) for peer in range(state.size()) if peer != state.rank()}
        assert peers <= {transport}, peers
        return nn.functional.mse_loss(output, label)

    witness = Witness(folder)
    backend = SparkBackend(ranks, env={"ROUNDEL_TRANSPORT": "tcp"} if transport == "tcp" else {})
    keywords = witness.settings(num_proc=None, backend=backend, loss=loss, epochs=2, **changes)
    fitted = TorchEstimator(**keywords).fit(df)
    witness.assert_equals_one_process(fitted, rows, RATE * ranks)
    return fitted


@pytest.mark.parametrize(("ranks", "transport"), [(1, "shm"), (2, "shm"), (3, "shm"), (3, "tcp")])
def test_skewed_and_empty_partitions(spark, tmp_path, ranks, transport):
    rows = make_rows(23)
    check_fit(tmp_path, partitioned(spark, rows, [0, 20, 3]), rows, ranks, transport)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_separate_executors(spark_cluster, tmp_path, capfd, transport):
    rows, store = make_rows(23), LocalStore(tmp_path / "store")
    df = partitioned(spark_cluster, rows, [21, 0, 2])

    fitted = check_fit(tmp_path / "notes", df, rows, 2, transport, store=store, verbose=1)

    assert len(store.get_checkpoints(fitted.getRunId(), suffix="")) == 1
    assert "Epoch 2/2: train loss" in capfd.readouterr().out
    predicted = fitted.transform(df).toPandas().sort_values("id")
    expected = fitted.getModel().layers(torch.tensor(rows["x"].tolist())).detach().flatten()
    np.testing.assert_allclose(predicted["y__output"], expected, atol=1e-5)


@pytest.mark.parametrize("shape", ["coalesced", "union", "one row"])
def test_frames_that_a_barrier_stage_cannot_take_as_they_are(spark, tmp_path, shape):
    rows = make_rows(1 if shape == "one row" else 12)
    if shape == "coalesced":
        df = partitioned(spark, rows, [3, 3, 3, 3]).coalesce(2)
    elif shape == "union":
        df = partitioned(spark, rows[:5], [5]).union(partitioned(spark, rows[5:], [7]))
    else:
        df = partitioned(spark, rows, [1])
    check_fit(tmp_path, df, rows, 2)


def test_one_validation_row_among_vectors(spark):
    rows = [(DenseVector([i, 1.0, -i]), float(i), i == 2) for i in range(4)]
    df = spark.createDataFrame(rows, ["x", "y", "held_out"])

    fitted = roundel.TorchEstimator(**settings(validation="held_out")).fit(df)

    (row,) = fitted.transform(df.where("held_out")).collect()
    assert fitted.getHistory()[0]["validation"]["loss"] == pytest.approx((row.y__output - 2) ** 2, rel=1e-5)


def test_a_pipeline_with_dense_and_sparse_vectors(spark):
    values = np.array([np.arange(1.0, 11.0), [0] * 9 + [5], [0] * 10])
    names = [f"c{i}" for i in range(10)]
    df = spark.createDataFrame([(i, *row) for i, row in enumerate(values.tolist())], ["y", *names])

    class Echo(nn.Module):
        def __init__(self):
            super().__init__()
            self.unit = nn.Parameter(torch.ones(1))

        def forward(self, x):
            return x * self.unit

    def zero_if_dense_rows_arrive(output, label):
        return (output - torch.tensor(values)[label.long()]).square().mean()

    estimator = TorchEstimator(**settings(Echo(), input_shapes=[[-1, 10]], loss=zero_if_dense_rows_arrive))
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=names, outputCol="x"), estimator])

    fitted = pipeline.fit(df, {estimator.epochs: 2})

    stage = fitted.stages[-1]
    assert isinstance(stage, TorchModel)
    assert [entry["train"]["loss"] for entry in stage.getHistory()] == [0, 0]
    result = fitted.transform(df, {stage.outputCols: ["echo"]})
    assert result.columns == [*df.columns, "x", "echo"]
    assert result.schema["echo"].dataType == VectorUDT()
    collected = result.orderBy("y").collect()
    assert [type(row.x) for row in collected] == [DenseVector, SparseVector, SparseVector]
    assert [row.echo for row in collected] == [DenseVector(row) for row in values]


def test_fit_on_parquet_gives_the_same_outputs_as_fit(spark, tmp_path):
    rows, store = make_rows(9), LocalStore(tmp_path / "a [store]")
    for part, path in [(rows[:6], store.get_train_data_path(1)), (rows[6:], store.get_val_data_path(1))]:
        Path(store.get_localized_path(path)).mkdir(parents=True)
        part.to_parquet(f"{store.get_localized_path(path)}/rows.parquet")
    witness, df = Witness(tmp_path / "notes"), partitioned(spark, rows, [9])
    estimator = TorchEstimator(**witness.settings(store=store, validation=0.5))

    fitted = estimator.fit_on_parquet({estimator.epochs: 2}, dataset_idx=1)

    witness.assert_equals_one_process(fitted, rows[:6], RATE * 2)
    assert witness.ids("validation") == [6, 6, 7, 7, 8, 8]
    assert fitted.transform(df).dtypes == [*df.dtypes, ("y__output", "double")]


def test_the_session_outlives_bad_input_and_failures(spark, tmp_path):
    rows = make_rows(8)
    df = partitioned(spark, rows, [4, 4])

    def fails(output, label):
        raise ArithmeticError("on purpose")

    for frame, changes, error, message in [
        (df.limit(0), {}, ValueError, "no rows|zero rows"),
        (df.drop("x"), {}, ValueError, "'x'"),
        (df.withColumn("y", sql.expr("if(id = 5, null, y)")), {}, ValueError, "'y'.*null|null.*'y'"),
        (df, {"input_shapes": [[-1, 4]]}, ValueError, "input_shapes"),
        (df, {"num_proc": 4}, ValueError, "4.*3"),
        (df, {"loss": fails}, roundel.WorkerError, r"(?s)^rank \d.*ArithmeticError: on purpose"),
    ]:
        with pytest.raises(error, match=message):
            TorchEstimator(**settings(**changes)).fit(frame)
    check_fit(tmp_path, df, rows, 2)


@pytest.mark.parametrize("arrow_udf", [True, False], ids=["arrow_udf", "as before Spark 4.1"])
def test_transform_keeps_every_column_and_loads_once_per_worker(spark, tmp_path, monkeypatch, arrow_udf):
    loads = tmp_path / "loads"

    class Pair(nn.Module):
        def __setstate__(self, state):
            super().__setstate__(state)
            with loads.open("a") as log:
                print(os.getpid(), file=log)

        def forward(self, key, vector):
            return (key - 2**40) * 0.9, vector * 2

    if not arrow_udf:
        monkeypatch.delattr(sql, "arrow_udf", raising=False)
    rows = [(2**40 + i, SparseVector(2, {1: i}), i, None, {"k": i}) for i in range(12)]
    schema = spark.createDataFrame([], "`a.key` long").schema.add("v", VectorUDT()).add("n", "integer")
    df = spark.createDataFrame(
        rows, schema.add("note", "string").add(spark.sql("select map('k', 1) m").schema[0])
    )
    model = TorchModel(
        model=Pair(),
        feature_columns=["a.key", "v"],
        input_shapes=[[-1], [-1, 2]],
        input_dtypes=["int64", "float32"],
        label_columns=["n", "v"],
    ).setOutputCols(["n.out", "doubled"])

    result = model.transform(df.repartition(12))

    assert result.dtypes == [*df.dtypes, ("n.out", "int"), ("doubled", "vector")]
    expected = [(*row, round(i * 0.9), DenseVector([0, 2 * i])) for i, row in enumerate(rows)]
    assert sorted(map(tuple, result.collect())) == expected
    loads_by_worker = collections.Counter(loads.read_text().split())
    assert set(loads_by_worker.values()) == {1}
    assert len(loads_by_worker) < 12
    assert model.transform(df.limit(0)).collect() == []
    assert model.transform(df.where("n < 0")).collect() == []


def test_many_scalar_features_reach_the_model_in_order(spark):
    class SideBySide(nn.Module):
        def forward(self, *columns):
            return torch.stack(columns, 1)

    names = ["e", "a.b", "whole", "c`", "d e"]
    rows = [(1.0 + i, 2.0, 3, 4.0, -5.0 * i) for i in range(3)]
    df = spark.createDataFrame(rows).toDF(*names).coalesce(1)
    model = TorchModel(
        model=SideBySide(), feature_columns=names[::-1], input_shapes=[[-1]] * 5, label_columns=["y"]
    )

    assert [row.y__output for row in model.transform(df).collect()] == [
        DenseVector(row[::-1]) for row in rows
    ]


def test_transform_of_a_stream(spark, tmp_path):
    spark.range(5).write.parquet(f"{tmp_path}/rows")
    stream = spark.readStream.schema("id long").parquet(f"{tmp_path}/rows")
    model = TorchModel(model=nn.Identity(), feature_columns=["id"], input_shapes=[[-1]], label_columns=["y"])

    writer = model.transform(stream).writeStream.option("checkpointLocation", f"{tmp_path}/offsets")
    writer.format("parquet").trigger(availableNow=True).start(f"{tmp_path}/out").awaitTermination()

    assert sorted(spark.read.parquet(f"{tmp_path}/out").collect()) == [(i, i) for i in range(5)]
