"""What the driver refuses before any worker starts."""

import threading

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from support.estimators import make_rows
from support.lit import Line, fit


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    monkeypatch.setattr("roundel._fit.estimator.run_job", lambda *_, **__: pytest.fail("a job started"))


def locked(holder):
    holder.lock = threading.Lock()
    return holder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": torch.optim.SGD(Line().parameters())}, "optimizer is only for a plain"),
        ({"loss": nn.MSELoss()}, "loss is only for a plain"),
        ({"loss_weights": [1]}, "loss_weights is only for a plain"),
        ({"loss_constructors": [nn.MSELoss]}, "loss_constructors is only for a plain"),
        ({"metrics": [[nn.MSELoss()]]}, "metrics is only for a plain"),
        ({"train_minibatch_fn": print}, "train_minibatch_fn is not supported"),
        ({"data_module": L.LightningDataModule}, "data_module is not supported"),
        ({"model": "net"}, "model must be a torch.nn.Module"),
        ({"model": L.LightningModule()}, "without a training_step"),
        ({"model": nn.Linear(3, 1)}, "optimizer must be an instance"),
        ({"model": locked(Line())}, "model cannot be pickled"),
        ({"callbacks": [locked(L.Callback())]}, "callbacks cannot be pickled"),
        ({"callbacks": [pl.Callback()]}, "model is from lightning.pytorch but callbacks is from pytorch_l"),
        ({"callbacks": [len]}, "callbacks takes instances of lightning.pytorch.Callback"),
        ({"logger": "tensorboard"}, "logger takes instances"),
        ({"trainer_args": ["max_epochs"]}, "trainer_args must be a dict"),
        ({"trainer_args": {"gpus": 1}}, r"trainer_args has \['gpus'\]"),
        ({"trainer_args": {"strategy": "ddp"}}, "cannot set strategy to 'ddp'"),
        ({"trainer_args": {"devices": 2}}, "cannot set devices to 2"),
        ({"trainer_args": {"max_epochs": 0}}, "max_epochs.* must be at least 1"),
        ({"log_every_n_steps": -1}, "log_every_n_steps must be at least 0"),
        ({"num_gpus": 2}, "num_gpus is for each worker"),
        ({"gradient_compression": "fp16"}, "gradient_compression must be"),
        ({"feature_cols": ["z"]}, "'z'"),
        ({"feature_cols": ["id"]}, "does not fit input_shapes"),
    ],
)
def test_it_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        fit(make_rows(8), **changes)
