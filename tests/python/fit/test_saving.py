"""Saving and loading estimators and models."""

import io
import json
import pickletools
import pkgutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel
from torch import nn

import roundel
import roundel.spark.torch
import roundel.torch
from support.estimators import assert_same_weights, make_rows, settings

# A Linear(2, 1) with weights 1 and 2 and bias 3, from "x" to an int32 "y", and its SGD optimizer.
FIXTURE = Path(__file__).parents[2] / "fixtures" / "torch-model-1.zip"


def files_in(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def local_class():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    return Doubled


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [local_class(), lambda *sizes: torch.jit.script(nn.Linear(*sizes))])
def test_an_estimator_keeps_its_parameters_and_their_ties(tmp_path, make):
    keywords = settings(make(3, 1), store=tmp_path, gradient_compression=roundel.torch.Compression.fp16)
    keywords["lr_scheduler"] = torch.optim.lr_scheduler.StepLR(keywords["optimizer"], 3)
    roundel.TorchEstimator(**keywords).save(tmp_path / "saved")

    loaded = roundel.TorchEstimator.load(tmp_path / "saved")

    assert_same_weights(loaded.model, keywords["model"], rtol=0, atol=0)
    assert loaded.optimizer.param_groups[0]["params"][0] is loaded.model.weight
    assert loaded.lr_scheduler.optimizer is loaded.optimizer
    assert loaded.gradient_compression is roundel.torch.Compression.fp16
    assert (loaded.store, loaded.batch_size, loaded.input_shapes) == (None, 4, [[-1, 3]])
    files = files_in(tmp_path / "saved")
    assert json.loads(files["parameters.json"])["parameters"]["feature_cols"] == ["x"]
    weights = torch.load(io.BytesIO(files["weights.pt"]), weights_only=True)["model"]
    torch.testing.assert_close(dict(weights), dict(loaded.model.state_dict()))
    names = [
        argument for _, argument, _ in pickletools.genops(files["code.pkl"]) if isinstance(argument, str)
    ]
    assert {name for name in names if name.startswith("roundel")} <= {"roundel.torch._rebuilding"}


@pytest.mark.oldest
def test_format_1_is_loaded():
    model = roundel.TorchModel.load(FIXTURE)
    predicted = model.transform(pd.DataFrame({"x": [[1, 10]]}))["y__output"]
    assert (predicted.tolist(), predicted.dtype) == ([24], "float64")
    assert model.getOptimizer().param_groups[0]["params"][0] is model.getModel().weight


@pytest.mark.parametrize("kind", ["Torch", "Lightning"])
def test_an_estimator_of_format_1_is_loaded(kind):
    estimator = getattr(roundel, f"{kind}Estimator").load(
        FIXTURE.with_name(f"{kind.lower()}-estimator-1.zip")
    )
    assert (estimator.epochs, estimator.loss, estimator.model.weight.tolist()) == (
        3,
        nn.functional.mse_loss,
        [[1, 2]],
    )
    assert estimator.optimizer.param_groups[0]["params"][0] is estimator.model.weight


def test_a_lightning_model_of_format_1_is_loaded():
    model = roundel.LightningModel.load(FIXTURE.with_name("lightning-model-1.zip"))
    assert model.transform(pd.DataFrame({"x": [[1, 10]]}))["y__output"].tolist() == [24]
    assert model.getHistory() == {"train_loss": 0.5}


@pytest.mark.oldest
@pytest.mark.parametrize("version", [1, 2])
def test_a_stage_of_each_format_is_loaded(spark, version):
    stage = roundel.spark.torch.TorchModel.load(str(FIXTURE.with_name(f"spark-torch-model-{version}")))
    assert stage.transform(spark.sql("select array(1, 10) x")).first().y__output == 24


def test_saving_replaces_a_file_only_when_asked_and_able(tmp_path):
    path, model = tmp_path / "saved", roundel.TorchModel.load(FIXTURE)
    path.write_text("old")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save(path)
    with pytest.raises(ValueError, match="loss cannot be pickled"):
        model.setLoss(threading.Lock()).save(path, overwrite=True)
    assert path.read_text() == "old"
    model.setLoss(None).setRunId("new").save(path, overwrite=True)
    assert roundel.TorchModel.load(path).getRunId() == "new"


@pytest.mark.parametrize(
    ("index", "files", "message"),
    [
        ({"format": 3}, {}, "format 3"),
        ({"class": "TorchEstimator"}, {}, "holds a TorchEstimator, not a TorchModel"),
        ({"parameters": {"novel": 1}}, {}, "lacks its parameters.*novel"),
        ({}, {"parameters.json": b"{"}, "damaged"),
        ({}, {"code.pkl": b"cabsent_module\nNet\n."}, "needs code that is not here.*absent_module"),
    ],
)
def test_what_cannot_be_loaded_is_refused(tmp_path, index, files, message):
    good = files_in(FIXTURE)
    good["parameters.json"] = json.dumps(json.loads(good["parameters.json"]) | index)
    with zipfile.ZipFile(tmp_path / "saved", "w") as archive:
        for name, contents in (good | files).items():
            archive.writestr(name, contents)
    with pytest.raises(ValueError, match=f"cannot load .*saved: .*{message}"):
        roundel.TorchModel.load(tmp_path / "saved")


LOAD_A_PIPELINE = """
import json, sys
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).getOrCreate()
model = PipelineModel.load(sys.argv[1])
result = model.transform(spark.sql("select 1.0d a, 2.0d b, 3.0d c"))
print(json.dumps([result.dtypes, result.first().prediction, model.stages[-1].getHistory()]))
"""


@pytest.mark.exhaustive  # it starts a second Spark
def test_a_pipeline_is_saved_before_and_after_its_fit_and_loads_in_a_new_process(spark, tmp_path):
    df = spark.createDataFrame([(*x, y) for _, x, y in make_rows(8).values], list("abcy"))
    estimator = roundel.spark.torch.TorchEstimator(**settings(local_class()(3, 1), store=tmp_path))
    Pipeline(stages=[VectorAssembler(inputCols=list("abc"), outputCol="x"), estimator]).save(f"{tmp_path}/p")

    pipeline = Pipeline.load(f"{tmp_path}/p")
    loaded = pipeline.getStages()[-1]
    assert (loaded.uid, loaded.getBatchSize(), loaded.getStore()) == (estimator.uid, 4, None)
    assert not loaded.isSet(loaded.epochs)
    fitted = pipeline.fit(df)
    fitted.stages[-1].setOutputCols(["prediction"])
    fitted.write().overwrite().save(f"{tmp_path}/p")

    output = subprocess.check_output([sys.executable, "-c", LOAD_A_PIPELINE, tmp_path / "p"], cwd=tmp_path)
    dtypes, prediction, history = json.loads(output.splitlines()[-1])
    assert dtypes[-1] == ["prediction", "double"]
    assert prediction == pytest.approx(
        fitted.stages[-1].getModel()(torch.tensor([1.0, 2, 3])).item(), abs=1e-5
    )
    assert history == fitted.stages[-1].getHistory()


@pytest.mark.exhaustive
def test_cross_validation_picks_the_better_setting_and_is_saved(spark, tmp_path):
    df = spark.createDataFrame(make_rows(40))
    estimator = roundel.spark.torch.TorchEstimator(**settings())
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=[{estimator.epochs: 1}, {estimator.epochs: 20}],
        evaluator=RegressionEvaluator(labelCol="y", predictionCol="y__output"),
        numFolds=2,
        seed=0,
    )

    validator.fit(df).save(f"{tmp_path}/best")

    loaded = CrossValidatorModel.load(f"{tmp_path}/best")
    assert len(loaded.bestModel.getHistory()) == 20
    assert validator.getEvaluator().evaluate(loaded.transform(df)) < 0.05
    with pytest.raises(ValueError, match="holds a TorchModel, not a TorchEstimator"):
        roundel.spark.torch.TorchEstimator.load(f"{tmp_path}/best/bestModel")


def test_format_1_finds_roundels_functions_wherever_they_now_are():
    """The fixture's `callbacks` are these functions, which a pickle names by the module that defined them."""
    names = (
        "rank",
        "init",
        "allreduce",
        "allgather_object",
        "mpi_built",
        "start_timeline",
        "add_process_set",
    )
    others = [
        *(
            "roundel.torch.compression:Compressor",
            "roundel:run",
            "roundel:run_on_dataframe",
            "roundel.spark:run",
        ),
        *("roundel.ray:run_on_dataframe", "roundel.vineyard:write"),
    ]
    loaded = roundel.TorchEstimator.load(FIXTURE.with_name("torch-estimator-of-functions-1.zip"))
    assert loaded.callbacks == [
        pkgutil.resolve_name(name) for name in [*(f"roundel.torch:{n}" for n in names), *others]
    ]
