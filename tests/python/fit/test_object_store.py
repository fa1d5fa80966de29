"""A store on a real S3 server, on loopback."""

import io
import json

import pytest
import torch
from moto.server import ThreadedMotoServer

import roundel
from roundel.spark.common.store import Store
from support.estimators import make_rows, settings


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
        "key": "test",
        "secret": "test",
    }
    store = Store.create("s3://bucket/work", storage_options=options)
    store.fs.mkdir("bucket")
    yield store
    server.stop()


def test_fits_read_their_rows_from_s3_and_resume_from_it(store):
    path = f"{store.get_train_data_path()}/rows.parquet"
    store.fs.pipe_file(path, make_rows(8).to_parquet())
    assert store.get_parquet_dataset(store.get_train_data_path()).read().num_rows == 8
    estimator = roundel.TorchEstimator(**settings(store=store, run_id="run", num_proc=1))

    for epochs in (1, 2):
        fitted = estimator.fit_on_parquet()

        (file,) = store.get_checkpoints("run", suffix="")
        checkpoint = torch.load(io.BytesIO(store.read(file)), weights_only=True)
        assert json.loads(checkpoint["roundel"])["epochs"] == epochs
        torch.testing.assert_close(checkpoint["model"], fitted.getModel().state_dict(), rtol=0, atol=0)
    assert len(store.fs.ls(store.get_logs_path("run"))) == 2
