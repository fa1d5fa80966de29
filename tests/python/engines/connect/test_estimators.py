"""The estimators and Spark ML under Spark Connect."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel
from torch import nn

import roundel
from roundel.spark import _stage_files
from roundel.spark.common.store import LocalStore
from roundel.spark.torch import TorchEstimator, TorchModel
from support import lit
from support.estimators import RATE, Witness, assert_same_weights, make_rows, settings
from support.spark_transform import TransformContract


class TestTransform(TransformContract):
    @pytest.fixture
    def session(self, spark_connect):
        return spark_connect


def test_a_model_too_large_for_a_plan_goes_as_an_artifact(spark_connect, monkeypatch):
    monkeypatch.setattr("roundel._engines.spark.artifacts._LARGEST_IN_A_PLAN", 100)
    rows = make_rows(4)
    fitted = roundel.TorchEstimator(**settings()).fit(df := spark_connect.createDataFrame(rows))
    expected = fitted.getModel()(torch.tensor(rows["x"].tolist())).flatten().tolist()
    assert [row.y__output for row in fitted.transform(df).sort("id").collect()] == pytest.approx(
        expected, 1e-5
    )


def test_a_fit_equals_one_process_and_an_unshared_store_gets_the_last_checkpoint(
    spark_connect, spark_sessions, tmp_path, capsys
):
    rows, witness = make_rows(23), Witness(tmp_path)
    store = LocalStore(spark_sessions.server.unshared / "store")
    keywords = witness.settings(epochs=2, store=store, run_id="run", verbose=1)

    with pytest.warns(RuntimeWarning, match="do not share the store of .*unshared/store.*Only the last"):
        fitted = roundel.TorchEstimator(**keywords).fit(spark_connect.createDataFrame(rows))

    witness.assert_equals_one_process(fitted, rows, RATE * 2)
    assert len(store.get_checkpoints("run", suffix="")) == 1
    shown = capsys.readouterr().out
    assert "Epoch 1/2: train loss" in shown
    assert "Epoch 2/2: train loss" in shown


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_shared_store_keeps_the_checkpoints_of_a_fit_that_fails(spark_connect, tmp_path):
    def loss(output, label):
        if list(tmp_path.rglob("checkpoint*")):
            raise ArithmeticError("in the second epoch")
        return nn.functional.mse_loss(output, label)

    df = spark_connect.createDataFrame(make_rows(8))
    with pytest.raises(roundel.WorkerError, match=r"^rank \d failed: ArithmeticError: in the second epoch"):
        TorchEstimator(**settings(epochs=2, loss=loss, store=tmp_path, run_id="run")).fit(df)

    assert len(LocalStore(tmp_path).get_checkpoints("run", suffix="")) == 1


def test_a_pipeline_is_fitted_saved_and_loaded(spark_connect, tmp_path, monkeypatch):
    monkeypatch.setattr(_stage_files, "_PIECE_BYTES", 256)  # so that a stage takes several requests
    df = spark_connect.createDataFrame([(*x, y) for _, x, y in make_rows(8).values], list("abcy"))
    stages = [VectorAssembler(inputCols=list("abc"), outputCol="x"), TorchEstimator(**settings())]

    fitted = Pipeline(stages=stages).fit(df)
    fitted.save(f"{tmp_path}/pipeline")
    loaded = PipelineModel.load(f"{tmp_path}/pipeline")

    assert loaded.stages[-1].getHistory() == fitted.stages[-1].getHistory()
    row = loaded.transform(df).first()
    expected = fitted.stages[-1].getModel()(torch.tensor([row.a, row.b, row.c])).item()
    assert row.y__output == pytest.approx(expected, abs=1e-5)


def test_a_stage_is_overwritten_only_when_asked(spark_connect, tmp_path):
    path = f"{tmp_path}/stage"
    TorchModel(run_id="old").save(path)
    with pytest.raises(Exception, match="already exists"):
        TorchModel(run_id="refused").save(path)
    TorchModel(run_id="new").write().overwrite().save(path)
    assert TorchModel.load(path).getRunId() == "new"


@pytest.mark.exhaustive
def test_a_model_larger_than_a_request_is_saved(spark_connect, tmp_path):
    model = nn.Linear(6000, 6000)
    TorchModel(model=model).save(f"{tmp_path}/large")
    assert_same_weights(TorchModel.load(f"{tmp_path}/large").getModel(), model, rtol=0, atol=0)


@pytest.mark.exhaustive
def test_cross_validation_picks_the_better_setting_and_is_saved(spark_connect, tmp_path):
    df = spark_connect.createDataFrame(make_rows(40))
    estimator = TorchEstimator(**settings())
    evaluator = RegressionEvaluator(labelCol="y", predictionCol="y__output")
    grid = [{estimator.epochs: 1}, {estimator.epochs: 20}]
    validator = CrossValidator(estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2)

    validator.fit(df).save(f"{tmp_path}/best")

    loaded = CrossValidatorModel.load(f"{tmp_path}/best")
    assert len(loaded.bestModel.getHistory()) == 20
    assert evaluator.evaluate(loaded.transform(df)) < 0.05


@pytest.mark.exhaustive
def test_fit_on_parquet(spark_connect, tmp_path):
    rows, store, witness = make_rows(9), LocalStore(tmp_path / "store"), Witness(tmp_path / "notes")
    spark_connect.createDataFrame(rows).write.parquet(store.get_train_data_path())

    fitted = TorchEstimator(**witness.settings(store=store)).fit_on_parquet()

    witness.assert_equals_one_process(fitted, rows, RATE * 2)


@pytest.mark.exhaustive
def test_lightnings_own_files_reach_an_unshared_store(spark_connect, spark_sessions):
    store = spark_sessions.server.unshared / "lightning"
    keywords = lit.settings(store=store, run_id="run", epochs=2, callbacks=[ModelCheckpoint(filename="kept")])

    with pytest.warns(RuntimeWarning, match="do not share the store"):
        roundel.LightningEstimator(**keywords).fit(spark_connect.createDataFrame(make_rows(8)))

    assert {path.name for path in store.rglob("*.ckpt")} == {"checkpoint.ckpt", "kept.ckpt"}
