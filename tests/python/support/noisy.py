"""For each framework, a model with dropout and batch norm, whose workers can be struck at a chosen moment."""

import os
import sys
import time

import cloudpickle
import numpy as np
import pandas as pd

import roundel

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests

SHARED = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 3, "validation": 0.2, "epochs": 3}
SHARED |= {"virtual_workers": 8, "random_seed": 3, "verbose": 0}


def make_rows(count=150):
    x = np.random.default_rng(0).normal(size=(count, 3))
    return pd.DataFrame({"id": np.arange(count), "x": x.tolist(), "y": x @ [1, -2, 0.5], "held": False})


class Strike:
    """As `augment`: each of these workers sends itself a signal at its n-th batch, once in all.

    With `awaits`, training then crawls until that worker has taken a batch. Before, it does so for worker 1,
    since a fit may start without it. Batches taken at a crawl do not count.
    """

    def __init__(self, folder, plan, awaits=None):
        self.folder, self.plan, self.awaits, self.batches = folder, plan, awaits, 0

    def __call__(self, batch):
        rank = int(os.environ["RANK"])
        (self.folder / f"ran {rank} {os.getpid()}").touch()
        if self.awaits and (self.awaits if any(self.folder.glob("struck *")) else 1) not in self.ran():
            time.sleep(0.5)
            return batch
        self.batches += 1
        count, number = self.plan.get(rank, (None, None))
        if count == self.batches and not (struck := self.folder / f"struck {rank}").exists():
            struck.touch()
            os.kill(os.getpid(), number)
        return batch

    def ran(self):
        """Return each process's worker."""
        return sorted(int(path.name.split()[1]) for path in self.folder.glob("ran *"))


def _layers():
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1))


def torch_estimator(**changes):
    import torch

    net = _layers()
    given = {"model": net, "optimizer": torch.optim.Adam(net.parameters(), 0.003), "loss": torch.nn.MSELoss()}
    return roundel.TorchEstimator(
        **given | {"metrics": {"mae": torch.nn.functional.l1_loss}} | SHARED | changes
    )


def lightning_estimator(**changes):
    import lightning
    import torch
    import torchmetrics

    class Noisy(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.error, self.errors = _layers(), torchmetrics.MeanAbsoluteError(), []

        def forward(self, x):
            return self.layers(x.float())[:, 0]

        def training_step(self, batch):
            output = self(batch["x"])
            self.error(output, batch["y"].float())
            self.log("error", self.error, on_epoch=True)
            return (output - batch["y"]).square().mean()

        def validation_step(self, batch):
            self.errors.append(errors := (self(batch["x"]) - batch["y"]).abs())
            self.log("val_error", errors.mean())

        def on_validation_epoch_end(self):
            self.log_dict(
                {"median": torch.cat(self.errors).median(), "rows": 1.0 * len(torch.cat(self.errors))}
            )
            self.errors.clear()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.003)

    return roundel.LightningEstimator(model=Noisy(), **SHARED | changes)


def keras_estimator(**changes):
    from support.keras_models import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((3,)), *hidden, keras.layers.Dense(1)])
    given = {"model": model, "optimizer": keras.optimizers.Adam(0.003), "loss": "mse", "metrics": ["mae"]}
    return roundel.KerasEstimator(**given | SHARED | changes)


ESTIMATORS = {"Torch": torch_estimator, "Lightning": lightning_estimator, "Keras": keras_estimator}


def bits(fitted):
    """Return all its weights and buffers, and its history."""
    model = fitted.getModel()
    arrays = (
        model.get_weights() if hasattr(model, "get_weights") else map(np.asarray, model.state_dict().values())
    )
    return [each.tobytes() for each in arrays], getattr(fitted, "getEpochHistory", fitted.getHistory)()
