"""The Spark ML stages."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

import roundel
from roundel.spark.common.store import LocalStore
from roundel.spark.keras import KerasEstimator, KerasModel
from support.keras_models import TwoLayers, dense, features, keras, make_rows, settings, sgd, weights_of
from support.keras_workers import BACKEND, environment

IN_A_NEW_PROCESS = """
import json, sys
from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
spark = spark.config("spark.driver.host", "127.0.0.1").getOrCreate()
folder = sys.argv[1]
stage = Pipeline.load(f"{folder}/pipeline").getStages()[-1]
rows = PipelineModel.load(f"{folder}/fitted").transform(spark.read.parquet(f"{folder}/rows")).sort("id")
print(json.dumps([stage.getEpochs(), type(stage.getModel()).__name__, [r.y__output for r in rows.collect()]]))
"""


def frame_of(spark, rows):
    flat = rows.assign(**dict(zip("abc", np.stack(rows["x"]).T, strict=True))).drop(columns="x")
    return spark.createDataFrame(flat)


def assembled(**changes):
    stage = KerasEstimator(**settings(**changes))
    return stage, Pipeline(stages=[VectorAssembler(inputCols=list("abc"), outputCol="x"), stage])


def predictions(model, frame):
    return [row.y__output for row in model.transform(frame).sort("id").collect()]


@pytest.mark.timeout(900)
@pytest.mark.exhaustive
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_pipeline_with_a_subclassed_model_is_fitted_saved_and_loaded(spark, tmp_path, elsewhere):
    rows = make_rows(30)
    frame = frame_of(spark, rows)
    stage, pipeline = assembled(model=TwoLayers())
    assert stage.setEpochs(2).getOrDefault(stage.epochs) == 2
    fitted = pipeline.fit(frame)
    model = fitted.stages[-1]
    assert isinstance(model, KerasModel)
    assert len(model.getHistory()["loss"]) == 2
    expected = model.getModel().predict_on_batch(features(rows))[:, 0]
    np.testing.assert_allclose(predictions(fitted, frame), expected, rtol=1e-5, atol=1e-6)

    pipeline.save(str(tmp_path / "pipeline"))
    fitted.save(str(tmp_path / "fitted"))
    if not elsewhere:
        loaded = PipelineModel.load(str(tmp_path / "fitted")).stages[-1]
        np.testing.assert_array_equal(weights_of(loaded), weights_of(model))
        return
    frame.write.parquet(str(tmp_path / "rows"))
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path]
    said = subprocess.run(
        command, stdout=subprocess.PIPE, env=environment(tmp_path), cwd=tmp_path, check=True
    )
    epochs, kind, again = json.loads(said.stdout.splitlines()[-1])
    assert (epochs, kind) == (2, "TwoLayers")
    np.testing.assert_allclose(again, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.exhaustive
def test_cross_validation_chooses_between_optimizers(spark):
    stage, pipeline = assembled(epochs=3)
    grid = ParamGridBuilder().addGrid(stage.optimizer, [sgd(1e-6), sgd()]).build()
    evaluator = RegressionEvaluator(predictionCol="y__output", labelCol="y")
    validator = CrossValidator(estimator=pipeline, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2)
    idle, learning = validator.fit(frame_of(spark, make_rows(80))).avgMetrics
    assert learning < idle / 4


@pytest.mark.exhaustive
def test_every_route_gives_the_same_model_and_output_schema(spark, tmp_path):
    """User case 15, with a model that says nothing of its input's shape."""
    rows, store = make_rows(8), LocalStore(str(tmp_path / "store"))
    frame = VectorAssembler(inputCols=list("abc"), outputCol="x").transform(frame_of(spark, rows))
    spark.createDataFrame(rows).write.parquet(store.get_train_data_path())
    given = settings(keras.Sequential([dense(1)]), store=store)
    local = roundel.KerasEstimator(**given).fit(rows)
    routes = [KerasEstimator(**given).fit(frame), KerasEstimator(**given).fit_on_parquet()]
    routes[1].save(str(tmp_path / "saved"))
    for model in (*routes, KerasModel.load(str(tmp_path / "saved"))):
        assert model.getInputShapes() == [[-1, 3]]
        assert model.transform(frame).schema == local.transform(frame).schema
        np.testing.assert_allclose(weights_of(model), weights_of(local), rtol=1e-5, atol=1e-6)

    if BACKEND == "tensorflow":  # user case 16
        texts = spark.createDataFrame(enumerate(["up", "down"] * 4), "id long, text string")
        texts = texts.selectExpr("*", "id % 2 as y")
        words = keras.layers.TextVectorization(output_mode="multi_hot", vocabulary=["up", "down"])
        model = keras.Sequential([keras.Input((1,), dtype="string"), words, dense(1)])
        fitted = KerasEstimator(**settings(model, feature_cols=["text"], epochs=30)).fit(texts)
        assert predictions(fitted, texts) == pytest.approx([0, 1] * 4, abs=0.1)
