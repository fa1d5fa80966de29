"""torchmetrics objects give the figure of all the rows, wherever they are used."""

import sys

import cloudpickle
import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torchmetrics.functional.classification import binary_accuracy, binary_auroc

import roundel
from support import forked_workers
from support.estimators import make_rows, settings

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests

# Sorted by label, so that most batches have one class and no figure of their own.
ROWS = make_rows(41).assign(y=lambda rows: (rows["y"] + np.sin(rows["id"]) > 0) * 1.0).sort_values("y")
ROWS["held"] = ROWS["id"] % 3 == 0
STILL = {"validation": "held", "shuffle": False, "epochs": 2}


@pytest.fixture(autouse=True)
def quick_workers(monkeypatch):
    forked_workers.use(monkeypatch, forked_workers.LIGHTNING)


def figure(function, model, held):
    rows = ROWS[ROWS["held"] == held]
    scores = model(torch.tensor(rows["x"].tolist())).flatten()
    return pytest.approx(function(scores, torch.tensor(rows["y"].tolist()).long()).item(), rel=1e-5)


@pytest.mark.parametrize("workers", [1, 2])
def test_in_metrics(workers):
    metrics = [[torchmetrics.AUROC("binary")], [torchmetrics.Accuracy("binary")]]
    keywords = settings(loss=nn.BCEWithLogitsLoss(), metrics=metrics, num_proc=workers, **STILL)
    model = keywords["model"]
    keywords["optimizer"] = torch.optim.SGD(model.parameters(), lr=0)

    for entry in roundel.TorchEstimator(**keywords).fit(ROWS).getHistory():
        for side, held in [("train", False), ("validation", True)]:
            assert entry[side]["all_metrics"] == [
                {"group_0_y": figure(binary_auroc, model, held)},
                {"group_1_y": figure(binary_accuracy, model, held)},
            ]


class Judged(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(3, 1)
        self.logged, self.by_hand = torchmetrics.AUROC("binary"), torchmetrics.AUROC("binary")

    def forward(self, x):
        return self.line(x.float())

    def training_step(self, batch):
        return self(batch["x"]).sum() * 0

    def validation_step(self, batch):
        for metric in (self.logged, self.by_hand):
            metric.update(self(batch["x"]).flatten().sigmoid(), batch["y"].flatten().long())
        self.log("logged", self.logged)

    def on_validation_epoch_end(self):
        self.log("by_hand", self.by_hand.compute())
        self.by_hand.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def test_in_a_lightning_module():
    keywords = settings(Judged(), optimizer=None, loss=None, **STILL)
    history = roundel.LightningEstimator(**keywords).fit(ROWS).getHistory()
    assert [history["logged"], history["by_hand"]] == [figure(binary_auroc, keywords["model"], True)] * 2


def test_one_that_is_imported_during_the_fit(monkeypatch):
    monkeypatch.undo()  # the warm workers have imported it already
    scope = {}
    source = (
        "import torchmetrics; metric = torchmetrics.SumMetric(); model.total = metric(1.0) * metric.compute()"
    )
    exec(f"def count(model, entry): {source}", scope)  # a function of this module would bring its imports
    estimator = roundel.TorchEstimator(**settings(nn.Linear(3, 1), num_proc=2, callbacks=[scope["count"]]))
    assert estimator.fit(ROWS).getModel().total == 2
