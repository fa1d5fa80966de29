"""The Spark ML stages, on real Spark."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import DenseVector, SparseVector, VectorUDT
from pyspark.ml.tuning import CrossValidator
from pyspark.sql import functions as sql
from torch import nn

import roundel
import roundel.torch
from roundel.spark.common.backend import SparkBackend
from roundel.spark.common.store import LocalStore
from roundel.spark.torch import TorchEstimator, TorchModel
from support.estimators import RATE, Witness, assert_same_weights, make_rows, settings
from support.spark_transform import TransformContract

SCHEMA = "id long, x array<double>, y double"


def partitioned(spark, rows, sizes):
    """A DataFrame whose partitions have these sizes."""
    records = iter(zip(*(rows[name].tolist() for name in ("id", "x", "y")), strict=True))
    parts = [[next(records) for _ in range(size)] for size in sizes]
    return spark.createDataFrame(spark.sparkContext.parallelize(parts, len(parts)).flatMap(iter), SCHEMA)


def check_fit(folder, df, rows, ranks, transport="shm", **changes):
    def loss(output, label):
        from roundel._comm import state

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


@pytest.mark.exhaustive
def test_a_fit_that_loses_an_executor_waits_for_its_successor(spark_cluster, tmp_path):
    def own_executor():
        """A warm worker is not its descendant, but the client that stands for the worker's daemon is."""
        name = "PYTHON_WORKER_FACTORY_SECRET"
        for process in psutil.Process(driver).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.environ().get(name) == os.environ[name] and process.parent().name() == "java":
                    return process.parent()
        raise LookupError("no executor has started this worker")

    def loss(output, label):
        if roundel.torch.rank() == 1 and list(tmp_path.rglob("checkpoint*")) and not killed.exists():
            killed.touch()
            own_executor().kill()
            time.sleep(600)
        return nn.functional.mse_loss(output, label)

    driver = os.getpid()
    killed, df = tmp_path / "killed", partitioned(spark_cluster, make_rows(23), [21, 0, 2])
    undisturbed = TorchEstimator(**settings(epochs=3, random_seed=1)).fit(df)

    changes = {"num_proc": None, "loss": loss, "store": tmp_path, "max_restarts": 1}
    recovered = TorchEstimator(**settings(epochs=3, random_seed=1, **changes)).fit(df)

    assert killed.exists()
    assert recovered.getHistory() == undisturbed.getHistory()
    assert_same_weights(recovered.getModel(), undisturbed.getModel(), rtol=0, atol=0)


def test_a_failure_of_the_frames_own_query_is_not_retried(spark, capfd):
    df = spark.range(0, 8, 1, 2).selectExpr("array(1d, 2d, 3d) x", "if(id = 5, raise_error('own'), 1d) y")
    with pytest.raises(roundel.WorkerError, match=r"(?s)^rank 1 failed, and Spark reports.*own"):
        TorchEstimator(**settings(max_restarts=1)).fit(df)
    assert "Restart" not in capfd.readouterr().err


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


@pytest.mark.oldest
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


@pytest.mark.oldest
class TestTransform(TransformContract):
    @pytest.fixture
    def session(self, spark):
        return spark


def test_a_run_keeps_its_validation_rows_on_other_workers_and_partitions(spark, tmp_path):
    rows, held_out = make_rows(20), []
    for workers, sizes in [(2, [9, 5, 6]), (1, [20]), (2, [1, 19])]:
        witness = Witness(tmp_path / f"notes{len(held_out)}")
        run = {"validation": 0.3, "store": tmp_path, "run_id": "run", "num_proc": workers}
        TorchEstimator(**witness.settings(**run)).fit(partitioned(spark, rows, sizes))
        held_out.append(witness.ids("validation"))
        assert sorted(held_out[-1] + witness.ids("train")) == list(range(20))
    assert held_out[0] and held_out == [held_out[0]] * 3


def test_a_tuner_cannot_chain_its_fits_through_one_run(spark, tmp_path):
    df = partitioned(spark, make_rows(8), [8])
    estimator = TorchEstimator(**settings(store=tmp_path, run_id="run"))
    grid = [{estimator.epochs: 1}, {estimator.epochs: 2}]
    tuner = CrossValidator(estimator=estimator, estimatorParamMaps=grid, evaluator=RegressionEvaluator())
    with pytest.raises(ValueError, match="run_id='run', each of these fits would resume"):
        tuner.fit(df)
    assert not list(tmp_path.iterdir())
    (fitted,) = estimator.fit(df, [{estimator.run_id: "its own"}])
    assert fitted.getRunId() == "its own"
