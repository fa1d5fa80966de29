"""`transform` after a fit with a `transformation_fn`. Each model is a fixed sum, so its outputs are known."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyspark.ml import Pipeline, PipelineModel
from torch import nn

import roundel
import roundel.spark.torch
from support.estimators import settings

REFUSAL = "transformation_fn made of .*'x'.*transform_input"


def summing(width, **changes):
    model = nn.Linear(width, 1, bias=False)
    nn.init.ones_(model.weight)
    fixed = {"optimizer": torch.optim.SGD(model.parameters(), lr=0), "input_shapes": [[-1, width]]}
    return settings(model, **fixed | changes)


def fit(rows, function, width=1, **changes):
    return roundel.TorchEstimator(**summing(width, transformation_fn=function, **changes)).fit(rows)


def predicted(model, **columns):
    return model.transform(pa.table(columns))["y__output"].to_pylist()


def test_text_is_decoded_with_or_without_labels_and_under_another_name(tmp_path):
    def decode(row):
        return {"x": [float(word) for word in row["x"].split()], "y": float(row["y"]) * row["w"], "w": 1}

    rows = pd.DataFrame({"x": ["1 2", "3 4", "5 6"], "y": ["1", "2", "3"], "w": [1, 2, 3]})
    fit(rows, decode, 2, sample_weight_col="w").save(tmp_path / "model.zip")
    model = roundel.TorchModel.load(tmp_path / "model.zip").setBatchSize(2)
    with pytest.raises(ValueError, match=REFUSAL):
        model.transform(rows)
    assert predicted(model.setTransformInput("prepared"), x=[[1, 2]]) == [3]

    assert model.setTransformInput("raw").transform(rows)["y__output"].tolist() == [3, 7, 11]
    for labels in ({}, {"y": ["1", None, None]}, {"y": [0.5] * 3}, {"y": pa.nulls(3), "w": [None, 1, 2]}):
        assert predicted(model, x=rows["x"], **labels) == [3, 7, 11]
    assert predicted(model, x=pa.array([], pa.string())) == []
    assert predicted(model.setFeatureColumns(["other"]), other=["8 9"]) == [17]
    with pytest.raises(ValueError, match=r"'other'.*null|null.*'other'"):
        predicted(model, other=["8 9", None])
    with pytest.raises(ValueError, match="needs the fit's transformation_fn"):
        predicted(model.setTransformationFn(None), other=["8 9"])
    assert predicted(model.setTransformInput("prepared"), other=[[1, 2]]) == [3]


def test_one_change_in_place_on_one_rank_counts():
    def clip(row):
        row["x"][row["x"] > 7] = 7
        return row

    model = fit(pd.DataFrame({"x": [[i, 0.0] for i in range(9)], "y": 0.0}), clip, 2)
    with pytest.raises(ValueError, match=REFUSAL):
        predicted(model, x=[[9.0, 1]])
    assert predicted(model.setTransformInput("raw"), x=[[9.0, 1]]) == [8]


def test_a_function_that_only_changes_labels_and_types_needs_no_choice():
    model = fit(pd.DataFrame({"x": [0.1, 2], "y": 4.0}), lambda r: {"x": np.float32(r["x"]), "y": r["y"] / 2})
    assert predicted(model, x=[5.0]) == [5]


def test_features_that_are_made_from_labels_need_the_labels():
    rows = pd.DataFrame({"x": [1.0, 2, 3], "y": [4.0, 5, 6]})
    model = fit(rows, lambda row: row | {"x": row["x"] * row["y"]}, transform_input="raw")
    assert predicted(model, x=[2.0, 3], y=[10.0, 20]) == [20, 60]
    for labels in ({}, {"y": [10.0, None]}):
        with pytest.raises(ValueError, match="makes the features from 'y' too"):
            predicted(model, x=[2.0, 3], **labels)


def test_the_function_gets_the_codes_of_training():
    rows = pd.DataFrame({"x": pd.Categorical(["a", "b", "c"]), "y": 0.0})
    model = fit(rows, lambda row: row | {"x": np.eye(3)[row["x"]] * [10, 20, 30]}, 3, transform_input="raw")
    assert predicted(model, x=["c", "b"]) == [30, 20]
    assert predicted(model.setTransformInput("prepared"), x=[[0, 0, 30]]) == [30]


def test_a_model_from_no_fit_may_be_given_a_function():
    columns = {"feature_columns": ["x"], "input_shapes": [[-1]], "label_columns": ["y"]}
    model = roundel.TorchModel(model=nn.Identity(), **columns)
    model.setTransformationFn(lambda row: {"x": row["x"] + row.get("y", 1)})
    with pytest.raises(ValueError, match=REFUSAL):
        predicted(model, x=[1])
    assert predicted(model.setTransformInput("raw"), x=[1]) == [2]
    assert predicted(model, x=[1], y=[5]) == [6]
    with pytest.raises(ValueError, match="transform_input must be 'raw' or 'prepared', not 'cooked'"):
        predicted(model.setTransformInput("cooked"), x=[1])
    with pytest.raises(ValueError, match="transform_input must be 'raw' or 'prepared', not True"):
        fit(pd.DataFrame({"x": [1], "y": [1]}), None, transform_input=True)


def test_a_pipeline_predicts_within_its_fit_and_is_saved(spark, tmp_path):
    def decode(row):
        return {"x": np.frombuffer(row["x"], np.uint8) / 2, "y": row["y"]}

    df = spark.createDataFrame([(bytes([i, 4]), float(i)) for i in range(4)], "x binary, y double")
    first = roundel.spark.torch.TorchEstimator(**summing(2, transformation_fn=decode, transform_input="raw"))
    second = roundel.spark.torch.TorchEstimator(**summing(1, feature_cols=["y__output"], label_cols=["y"]))
    fitted = Pipeline(stages=[first, second]).fit(df)
    fitted.stages[1].setOutputCols(["again"])
    fitted.save(f"{tmp_path}/pipeline")

    loaded = PipelineModel.load(f"{tmp_path}/pipeline")
    assert sorted(row.again for row in loaded.transform(df.drop("y")).collect()) == [2, 2.5, 3, 3.5]
    stage = loaded.stages[0]
    prepared = stage.transform(spark.sql("select array(1, 2) x"), {stage.transform_input: "prepared"})
    assert prepared.first().y__output == 3
    with pytest.raises(ValueError, match=REFUSAL):
        stage.setTransformInput(None).transform(df)
