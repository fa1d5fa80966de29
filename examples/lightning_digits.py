"""Train a LightningModule on scikit-learn's digits in two processes, and keep the best epoch."""

import lightning as L
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn

import roundel


class Digits(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels):
        return self.layers(pixels.float() / 16)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch["pixels"]), batch["digit"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.005)


pixels, digits = load_digits(return_X_y=True)
df = pd.DataFrame({"pixels": list(pixels), "digit": digits}).sample(frac=1, random_state=0)
train, test = df[360:], df[:360]

model = roundel.LightningEstimator(
    model=Digits(),
    feature_cols=["pixels"],
    input_shapes=[[-1, 64]],
    label_cols=["digit"],
    validation=0.1,
    epochs=10,
    callbacks=[EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_loss")],
    num_proc=2,
).fit(train)

scores = np.stack(model.transform(test)["digit__output"])
print(f"Test accuracy: {(scores.argmax(1) == test.digit).mean():.3f}")
