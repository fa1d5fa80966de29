"""What Lightning's hooks and options give when a process of an elastic fit is replaced."""

import signal

import lightning
import pytest
import torch
import torchmetrics

import roundel
from support import noisy

pytestmark = pytest.mark.exhaustive


class Collecting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.line, self.rows = torch.nn.Linear(3, 1), []
        self.errors = torchmetrics.MetricCollection(
            [torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()]
        )

    def forward(self, x):
        return self.line(x.float())[:, 0]

    def training_step(self, batch):
        self.rows.append(len(labels := batch["y"].float()))
        loss = (self(batch["x"]) - labels).square().mean()
        return {"loss": loss} | ({"large": labels[labels > 2]} if (labels > 2).any() else {})

    def on_train_epoch_end(self):
        self.log("rows", float(sum(self.rows)))
        self.rows.clear()

    def validation_step(self, batch):
        self.errors.update(self(batch["x"]), batch["y"].float())
        self.log_dict(self.errors)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_a_newcomer_has_the_epochs_lists_and_its_place_in_the_validation_rows(tmp_path, forked):
    def fit(**changes):
        trainer = {"num_sanity_val_steps": 1, "val_check_interval": 2}
        given = {
            "model": Collecting(),
            "trainer_args": trainer,
            "validation_steps_per_epoch": 1,
            "val_batch_size": 1,
        }
        return roundel.LightningEstimator(**noisy.SHARED | given | changes).fit(noisy.make_rows())

    calm = fit(num_proc=1)
    struck = fit(num_proc=(2, 2), augment=noisy.Strike(tmp_path, {0: (30, signal.SIGKILL)}))
    assert noisy.bits(struck) == noisy.bits(calm)
    assert [each["train"]["all_metrics"][0]["rows"] for each in struck.getEpochHistory()] == [120] * 3
