"""Small Lightning modules, and fits whose ranks are forked, since importing Lightning takes seconds."""

import copy
import json
import sys

import cloudpickle
import lightning as L
import torch
from torch import nn

import roundel
import roundel.torch as hvd
from support import ranks
from support.frameworks import MOMENTUM, RATE

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests

_PRELOAD = (
    *("roundel.lightning", "roundel.pytorch_lightning", "roundel._frameworks.lightning.estimator"),
    *("pandas", "torch.utils.tensorboard"),
)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
QUIET |= {"enable_model_summary": False, "num_sanity_val_steps": 0}


def run_ranks(fn, size=2, *args):
    return ranks.run_ranks(fn, size, *args, preload=_PRELOAD)


class Steps:
    """A regression on `make_rows`, for either package's `LightningModule`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(x).flatten()

    def loss(self, batch):
        assert len(batch["x"]) > 0, "user code got an empty batch"
        return nn.functional.mse_loss(self(batch["x"].float()), batch["y"].float())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE, momentum=MOMENTUM)


class Line(Steps, L.LightningModule):
    pass


class MeasuredLine(Line):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_error", nn.functional.l1_loss(self(batch["x"].float()), batch["y"].float()))


def settings(model=None, **changes):
    """An estimator's keywords for `make_rows`."""
    return {
        "model": Line() if model is None else model,
        "feature_cols": ["x"],
        "input_shapes": [[-1, 3]],
        "label_cols": ["y"],
        "batch_size": 4,
        "num_proc": 2,
        "verbose": 0,
    } | changes


def fit(rows, model=None, **changes):
    return roundel.LightningEstimator(**settings(model, **changes)).fit(rows)


def as_batch(rows):
    return {name: torch.tensor(rows[name].tolist()) for name in "xy"}


def train_alone(model, batches, rate, clip=None):
    """Return a copy of `model` after a plain loop over `batches`."""
    alone = copy.deepcopy(model)
    optimizer = torch.optim.SGD(alone.parameters(), lr=rate, momentum=MOMENTUM)
    for batch in batches:
        optimizer.zero_grad()
        alone.loss(batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(alone.parameters(), clip)
        optimizer.step()
    return alone


class Diary:
    """What the ranks write down, since a worker's objects never come back."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, entry):
        with (self.folder / f"diary{hvd.rank()}").open("a") as file:
            print(json.dumps(entry), file=file)

    def by_rank(self):
        files = sorted(self.folder.glob("diary*"))
        return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
