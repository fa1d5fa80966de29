"""Parameters and their accessors, on the plain estimator and on the Spark ML stage. No Spark is started."""

import pytest

import roundel
import roundel.spark.torch

both = pytest.mark.parametrize("kind", [roundel, roundel.spark.torch], ids=["plain", "spark-ml"])


@both
def test_accessors_have_horovods_names_and_defaults(kind):
    estimator = kind.TorchEstimator(epochs=3, batch_size=None)
    assert (estimator.getEpochs(), estimator.getBatchSize(), estimator.getShuffle()) == (3, 32, True)
    assert (estimator.getMetrics(), estimator.getNumProc()) == ([], None)
    assert estimator.setBatchSize(8).setUseGpu(False).setBackwardPassesPerStep(1).getBatchSize() == 8
    assert estimator.setBatchSize(None).getBatchSize() == 32
    for irregular in (
        "ShufflingBufferSize",
        "TrainReaderNumWorker",
        "ValReaderNumWorker",
        "InMemoryCacheAll",
    ):
        assert getattr(getattr(estimator, f"set{irregular}")(5), f"get{irregular}")() == 5

    model = kind.TorchModel(label_columns=["a"], run_id="run")
    assert (model.getOutputCols(), model.getRunId()) == (["a__output"], "run")
    assert model.setLabelColoumns(["b"]).getOutputCols() == ["b__output"]
    assert model.setOutputCols(["c"]) is model
    assert model.getOutputCols() == ["c"]


@both
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("data_module", ValueError),
        ("continuous_cols", ValueError),
        ("categorical_cols", ValueError),
        ("no_such_parameter", TypeError),
    ],
)
def test_an_unsupported_parameter_is_refused_by_name(kind, name, error):
    with pytest.raises(error, match=name):
        kind.TorchEstimator(**{name: 2})


@both
def test_a_setter_refuses_too(kind):
    with pytest.raises(ValueError, match="continuous_cols"):
        kind.TorchEstimator().setContinuousCols(["x"])


def test_stages_have_real_params():
    estimator = roundel.spark.torch.TorchEstimator(epochs=3)
    assert estimator.isSet(estimator.epochs)
    assert not estimator.isSet(estimator.batch_size)
    assert "default: 1, current: 3" in estimator.explainParam("epochs")
    changed = estimator.copy({estimator.batch_size: 7})
    assert (changed.getEpochs(), changed.getBatchSize(), estimator.getBatchSize()) == (3, 7, 32)
    with pytest.raises(ValueError, match="data_module"):
        estimator.fit(None, {estimator.data_module: object})
