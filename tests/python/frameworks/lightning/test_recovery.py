"""Going on in the middle of an epoch."""

import json
import sys

import cloudpickle
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

import roundel.torch as hvd
from roundel import WorkerError
from support.estimators import assert_same_weights, make_rows
from support.frameworks import RATE
from support.lit import Line, fit

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests
pytestmark = pytest.mark.usefixtures("forked")


class Busy(Line):
    """It gathers every kind of state within an epoch."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.error = torchmetrics.MeanAbsoluteError()
        self.fails_at = fails_at

    def forward(self, x):
        return super().forward(nn.functional.dropout(self.norm(x), 0.2, self.training))

    def on_train_epoch_start(self):
        torch.rand(1)

    def training_step(self, batch, batch_idx):
        assert (self.current_epoch, batch_idx, hvd.rank()) != self.fails_at, "planned"
        self.error(self(batch["x"].float()), batch["y"].float())
        self.log("error", self.error, on_step=False, on_epoch=True)
        if batch_idx < 2:
            self.log("early", batch["y"].max().float(), on_step=False, on_epoch=True, reduce_fx="max")
        return super().training_step(batch, batch_idx)

    def training_epoch_end(self, outputs):
        self.log("steps", float(len(outputs)))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=RATE)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def test_a_fit_that_was_broken_off_in_an_epoch_goes_on_there(tmp_path):
    rows, run = make_rows(61), {"store": tmp_path, "run_id": "run", "checkpoint_every_n_steps": 3}
    common = {"validation": 0.1, "random_seed": 3, "callbacks": [EarlyStopping("val_loss", patience=9)]}
    common |= {"trainer_args": {"accumulate_grad_batches": 2}}
    calm = fit(rows, Busy(), epochs=3, **common)

    with pytest.raises(WorkerError, match="planned"):
        fit(rows, Busy(fails_at=(1, 5, 1)), epochs=3, **run, **common)
    resumed = fit(rows, Busy(fails_at=(1, 3, 1)), epochs=3, **run, **common)  # that step is not taken again

    assert_same_weights(resumed.getModel(), calm.getModel(), rtol=0, atol=0)
    assert resumed.epoch_history == calm.epoch_history


def test_without_a_limit_on_epochs_only_the_last_checkpoint_is_finished(tmp_path, capsys):
    def finished():
        record = torch.load(tmp_path / "runs" / "run" / "checkpoint.ckpt")["roundel"]
        return json.loads(record)["fit"]["finished"]

    rows = make_rows(16)  # two steps
    run = {"store": tmp_path, "run_id": "run", "trainer_args": {"max_epochs": -1, "max_steps": 6}}
    with pytest.raises(WorkerError, match="planned"):
        fit(rows, Busy(fails_at=(2, 0, 0)), **run)
    assert not finished()  # or a restart would end the fit here
    fit(rows, Busy(), verbose=1, **run)
    assert finished()
    assert "Epoch 3: train" in capsys.readouterr().out
