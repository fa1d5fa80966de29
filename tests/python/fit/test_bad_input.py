"""Bad parameters and bad data get a plain error that names the cause."""

import threading

import pyarrow as pa
import pytest
import torch
from torch import nn

import roundel
from roundel.spark.common.backend import SparkBackend
from support.estimators import make_rows, settings


@pytest.fixture
def no_job(monkeypatch):
    monkeypatch.setattr("roundel._fit.estimator.run_job", lambda *_, **__: pytest.fail("a job started"))


def holding(value):
    return lambda output, label: value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"feature_cols": ["xx"]}, "'xx'.*'x'"),
        ({"label_cols": ["label"]}, "'label'"),
        ({"validation": "held_out"}, "'held_out'"),
        ({"sample_weight_col": "weight"}, "'weight'"),
        ({"feature_cols": ["text"]}, "'text'"),
        ({"feature_cols": "x"}, "feature_cols must be a list"),
        ({"label_cols": None}, "label_cols must be a list"),
        ({"input_shapes": 3}, "input_shapes must be a list"),
        ({"input_shapes": [[-1, 3], [-1, 3]]}, "input_shapes must be a list with one entry"),
        ({"input_shapes": [[3, -1]]}, r"input_shapes\[0\] must be a shape"),
        ({"feature_cols": ["id"]}, r"'id' has 1 value.*input_shapes\[0\] = \[-1, 3\]"),
        ({"label_shapes": [[-1, 2]]}, r"'y' has 1 value.*label_shapes\[0\]"),
        ({"input_dtypes": ["text"]}, r"input_dtypes\[0\] must be a numeric dtype"),
        ({"input_dtypes": "int64"}, "input_dtypes must be a list"),
        ({"model": None}, "model must be a torch.nn.Module"),
        ({"model": nn.Linear(3, 1, device="meta")}, "model must be on the CPU"),
        ({"optimizer": torch.optim.SGD}, "optimizer must be an instance"),
        ({"optimizer": torch.optim.SGD(nn.Linear(2, 2).parameters())}, "not the model's"),
        ({"model": nn.LazyLinear(1)}, "not the model's"),
        ({"loss": None}, "loss must be a function"),
        ({"loss": [nn.MSELoss(), nn.L1Loss()]}, "loss must be a list with one entry"),
        ({"loss": holding(threading.Lock())}, "loss cannot be pickled"),
        ({"loss": nn.MSELoss(), "sample_weight_col": "id"}, "sample_weight_col, loss must take reduction"),
        ({"loss_weights": [1, 2]}, "loss_weights must be a list with one entry"),
        ({"metrics": [["accuracy"]]}, r"metrics\[0\] must be a function"),
        ({"validation": 1.0}, "validation must be"),
        ({"validation": True}, "validation must be"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"val_batch_size": 2.5}, "val_batch_size must be an integer"),
        ({"epochs": -1}, "epochs must be at least 1"),
        ({"train_steps_per_epoch": 0}, "train_steps_per_epoch must be at least 1"),
        ({"backward_passes_per_step": 0}, "backward_passes_per_step must be at least 1"),
        ({"loss_constructors": [nn.MSELoss]}, "loss or loss_constructors, not both"),
        ({"transformation_fn": "decode"}, "transformation_fn must be a function"),
        ({"transformation_fn": holding(threading.Lock())}, "transformation_fn cannot be pickled"),
        ({"gradient_compression": "fp16"}, "gradient_compression must be"),
        ({"callbacks": [object()]}, "callbacks must be a function"),
        ({"lr_scheduler": torch.optim.lr_scheduler.StepLR(settings()["optimizer"], 1)}, "built on optimizer"),
        ({"lr_scheduler_interval": "batch"}, "lr_scheduler_interval must be 'epoch' or 'step'"),
        ({"lr_scheduler_interval": "step", "train_minibatch_fn": print}, "with train_minibatch_fn"),
        ({"monitor": "accuracy", "metrics": [[max]]}, "monitor must be 'loss' or 'group_0_y'"),
        ({"early_stopping_min_delta": -1}, "early_stopping_min_delta must be"),
        ({"random_seed": "7"}, "random_seed must be an integer"),
        ({"backend": SparkBackend(2)}, "num_proc or backend, not both"),
        ({"max_restarts": -1}, "max_restarts must be at least 0"),
        ({"checkpoint_every_n_steps": 0}, "checkpoint_every_n_steps must be at least 1"),
        (
            {"checkpoint_every_n_steps": 2, "train_minibatch_fn": max},
            "be used with train_minibatch_fn",
        ),
        ({"store": 7}, "store must be a path or a store"),
        ({"store": "memory://refused", "run_id": "../other"}, "run_id must be"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_refused_on_the_driver(no_job, changes, message):
    with pytest.raises(ValueError, match=message):
        roundel.TorchEstimator(**settings() | changes).fit(make_rows(4).assign(text="words"))


def test_a_fixed_width_that_does_not_fit_is_refused_on_the_driver(no_job):
    table = pa.table({"x": pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2)), "y": [1.0]})
    with pytest.raises(ValueError, match=r"'x' has 2 value.*input_shapes\[0\]"):
        roundel.TorchEstimator(**settings()).fit(table)


def test_zero_rows():
    with pytest.raises(ValueError, match=r"no rows|zero rows"):
        roundel.TorchEstimator(**settings()).fit(pa.Table.from_pandas(make_rows(2)).slice(0, 0))


@pytest.mark.parametrize(
    ("columns", "changes", "message"),
    [
        (
            {"y": [1.0, 2.0, None]},
            {},
            "'y' has 1 null: fill or drop them first, or give preprocess an Impute$",
        ),
        ({"x": [[1.0, 2.0]] * 3}, {}, r"'x'.*input_shapes|input_shapes.*'x'"),
        ({"x": [[1, 2, 2**24 + 1]] * 3}, {}, r"'x'.*input_dtypes"),
        ({"held_out": [False] * 3}, {"validation": "held_out"}, "validation"),
        ({}, {"model": nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1))}, "batch norm layer '1'.*rank 1"),
    ],
    ids=["null", "width", "inexact integer", "no validation rows", "batch norm"],
)
def test_bad_data_is_a_plain_error(tmp_path, columns, changes, message):
    table = pa.table({"x": [[1.0, 2.0, 3.0]] * 3, "y": [1.0, 2.0, 3.0]} | columns)
    ranks = 2 if "model" in changes else 1
    with pytest.raises(ValueError, match=message):
        roundel.TorchEstimator(**settings(store=tmp_path, num_proc=ranks, **changes)).fit(table)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
