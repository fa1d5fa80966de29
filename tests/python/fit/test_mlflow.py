"""Saving and serving through MLflow, and logging a fit to its run."""

import os
import subprocess

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch

import roundel.mlflow
from support import forked_workers
from support.estimators import assert_same_weights, make_rows, settings

ROWS = pd.DataFrame({"zone": ["a", "b", "b", None], "y": 0.0})


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return mlflow.MlflowClient()


def test_a_logged_model_serves_raw_rows_where_there_is_no_spark(client, tmp_path):
    net = torch.nn.Embedding(3, 1)
    given = settings(
        net, feature_cols=["zone"], input_shapes=None, preprocess=roundel.Vocabulary("zone", size=3)
    )
    fitted = roundel.TorchEstimator(**given, learning_rate=0).fit(ROWS)
    with mlflow.start_run():
        uri = roundel.mlflow.log_model(fitted, "zones", input_example=ROWS[:1]).model_uri
    assert_same_weights(roundel.mlflow.load_model(uri).getModel(), net)
    served = mlflow.pyfunc.load_model(uri)
    np.testing.assert_array_equal(served.predict(ROWS)["y__output"], net.weight.detach()[[2, 1, 1, 0], 0])
    assert served.predict({"zone": None})["y__output"].tolist() == [net.weight[0].item()]

    roundel.mlflow.save_model(fitted, tmp_path / "saved")
    with pytest.raises(FileExistsError):
        roundel.mlflow.save_model(fitted, tmp_path / "saved")
    for module in ("pyspark", "ray"):
        forked_workers.hide(module, tmp_path)
    program = "import mlflow; print(mlflow.pyfunc.load_model('saved').predict([{'zone': 'a'}]).iloc[0, 0])"
    said = subprocess.check_output(
        [forked_workers.python(), "-c", program], env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert float(said) == net.weight[2].item()


def test_a_request_spells_times_and_bytes_as_text(client):
    def inputs(batch):
        return {"input": np.float32([batch["at"], [len(each) for each in batch["png"]]]).T}

    rows = pd.DataFrame({"at": pd.to_datetime(["2026-01-01", "2026-01-03"]), "png": [b"a", b"abc"], "y": 0.0})
    steps = {
        "feature_cols": ["at", "png"],
        "input_shapes": None,
        "preprocess": [roundel.Standardize("at"), inputs],
    }
    net = torch.nn.Linear(2, 1)
    roundel.mlflow.save_model(
        roundel.TorchEstimator(**settings(net, **steps, learning_rate=0)).fit(rows), "saved"
    )
    served = mlflow.pyfunc.load_model("saved").predict([{"at": "2026-01-03T00:00:00", "png": "YWJj"}])
    assert served["y__output"].tolist() == pytest.approx(net(torch.tensor([1.0, 3])).tolist())


def test_fits_in_an_active_run_log_their_parameters_and_history_but_no_credential(client):
    estimator = roundel.TorchEstimator(
        **settings(epochs=2, validation=0.5, storage_options={"secret": "hidden"})
    )
    with mlflow.start_run() as run:
        history = estimator.fit(make_rows(8)).getHistory()
        estimator.setEpochs(1).fit(make_rows(8))
    logged = client.get_run(run.info.run_id).data.params
    assert (logged["epochs"], logged["optimizer"], logged["feature_cols"]) == ("2", "SGD", "[x]")
    assert "hidden" not in str(logged)
    losses = [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, "val_loss")]
    assert losses == [(entry["epoch"], entry["validation"]["loss"]) for entry in history]
    (child,) = client.search_runs([run.info.experiment_id], f"tags.mlflow.parentRunId = '{run.info.run_id}'")
    assert child.data.params["epochs"] == "1"
