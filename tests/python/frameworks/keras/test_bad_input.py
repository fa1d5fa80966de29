"""What the driver refuses before any worker starts."""

import threading

import pytest

import roundel.keras as hvd
from roundel import KerasEstimator
from support.keras_models import TwoLayers, dense, keras, make_rows, settings, sgd


class Unsaveable(keras.Model):
    def __init__(self, part):
        super().__init__()
        self.part = part


class Rival(TwoLayers):
    def compile(self, **arguments):
        super().compile(**arguments)
        self.second = sgd()


def by_name():
    inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((1,), name="b")}
    return keras.Model(inputs, dense(1)(keras.layers.Concatenate()(list(inputs.values()))))


def locked():
    lock = threading.Lock()
    return lambda *arguments: lock


CASES = {
    "model must be a keras.Model": lambda: {"model": "net"},
    "model cannot be (saved|rebuilt)": lambda: {"model": Unsaveable(threading.Lock())},
    "model has a second optimizer, second": lambda: {"model": Rival()},
    "model has no trainable weights": lambda: {
        "model": keras.Sequential([keras.Input((3,)), keras.layers.ReLU()])
    },
    r"1 input\(s\), but feature_cols is \['x', 'id'\]": lambda: {"feature_cols": ["x", "id"]},
    r"1 output\(s\), but label_cols is \['y', 'id'\]": lambda: {"label_cols": ["y", "id"]},
    r"feature_cols must be its keys \['a', 'b'\]": lambda: {"model": by_name(), "feature_cols": ["x", "id"]},
    r"column 'id' has 1 value\(s\) in each row": lambda: {"feature_cols": ["id"]},
    r"input_shapes\[0\] is \[-1, 4\], but the model's input": lambda: {"input_shapes": [[-1, 4]]},
    r"input_dtypes\[0\] must be": lambda: {"input_dtypes": ["words"]},
    "'nothing'": lambda: {"feature_cols": ["nothing"]},
    "optimizer must be a Keras optimizer": lambda: {"optimizer": None},
    "optimizer has 'adma'": lambda: {"optimizer": "adma"},
    "must not be a DistributedOptimizer": lambda: {"optimizer": hvd.DistributedOptimizer(sgd())},
    "loss is required": lambda: {"loss": None},
    "loss has 'msee'": lambda: {"loss": "msee"},
    "loss must be a list with one entry for each": lambda: {"loss": ["mse", "mae"]},
    "loss cannot be pickled": lambda: {"loss": locked()},
    "loss_weights must be a list with one entry": lambda: {"loss_weights": [1, 2]},
    "loss_weights must be numbers": lambda: {"loss_weights": ["1"]},
    "metrics must be a list": lambda: {"metrics": "mae"},
    "metrics has 'nonsense'": lambda: {"metrics": ["accuracy", "nonsense"]},
    "custom_objects must be a dict": lambda: {"custom_objects": [TwoLayers]},
    "callbacks must be a list of keras": lambda: {"callbacks": [print]},
    "callbacks cannot have BackupAndRestore": lambda: {"callbacks": [keras.callbacks.BackupAndRestore("b")]},
    "as checkpoint_callback, not in callbacks": lambda: {"callbacks": [hvd.callbacks.BestModelCheckpoint()]},
    "checkpoint_callback must be": lambda: {"checkpoint_callback": keras.callbacks.EarlyStopping()},
    "checkpoint_callback monitors 'val_loss', but": lambda: {
        "checkpoint_callback": hvd.callbacks.BestModelCheckpoint()
    },
    "transformation_fn cannot be pickled": lambda: {"transformation_fn": locked()},
    "gradient_compression must be": lambda: {"gradient_compression": "fp16"},
    "backend_env must be a dict": lambda: {"backend_env": {"THREADS": 1}},
    "backend_env has 'A=B'": lambda: {"backend_env": {"A=B": "c"}},
    "backend_env cannot change KERAS_BACKEND": lambda: {"backend_env": {"KERAS_BACKEND": "numpy"}},
    "categorical_cols is not supported": lambda: {"categorical_cols": ["id"]},
}


@pytest.mark.parametrize("message", CASES)
def test_bad_parameters_are_refused_by_name(message, monkeypatch):
    monkeypatch.setattr("roundel._fit.estimator.run_job", lambda *_, **__: pytest.fail("a job started"))
    with pytest.raises(ValueError, match=message):
        KerasEstimator(**settings(**CASES[message]())).fit(make_rows(8))


def test_batch_norm_with_too_few_rows_is_refused_before_training():
    model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(name="norm"), dense(1)])
    with pytest.raises(ValueError, match=r"'norm' needs 2 row.s. in every batch, but rank 1 of 2 has 1 "):
        KerasEstimator(**settings(model)).fit(make_rows(3))


if keras.backend.backend() == "torch":

    @pytest.mark.newest  # Keras 3.8 cannot save a torch module at all
    def test_a_torch_module_with_buffers_is_refused():
        import torch

        wrapped = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3), name="norm")
        model = keras.Sequential([keras.Input((3,)), wrapped, dense(1)])
        with pytest.raises(ValueError, match="'norm' has buffers, such as 'running_mean'"):
            KerasEstimator(**settings(model)).fit(make_rows(8))
