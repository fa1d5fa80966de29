"""Ragged histories, and a large sparse embedding that is built on the workers."""

import numpy as np
import pandas as pd
import torch
from torch import nn

import roundel

ITEMS = 200_000
rng = np.random.default_rng(0)
histories = [rng.integers(1, 200, rng.integers(1, 6)) * 997 for _ in range(6000)]
df = pd.DataFrame({"history": histories, "bought": [(items % 2).mean() > 0.5 for items in histories]})


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items, self.head = nn.Embedding(ITEMS, 16, padding_idx=0, sparse=True), nn.Linear(16, 1)

    def forward(self, history: torch.Tensor, history_lengths: torch.Tensor) -> torch.Tensor:
        return self.head(self.items(history).sum(1) / history_lengths[:, None])


def optimizers(net: Net) -> list[torch.optim.Optimizer]:
    return [
        torch.optim.SparseAdam(net.items.parameters(), 0.02),
        torch.optim.Adam(net.head.parameters(), 0.01),
    ]


model = roundel.TorchEstimator(
    model=Net, optimizer=optimizers, loss=nn.BCEWithLogitsLoss(), epochs=3, num_proc=2,
    feature_cols={"history": "history"}, input_dtypes={"history": "int64"}, label_cols=["bought"],
).fit(df[:5000])  # fmt: skip
predicted = model.transform(df[5000:])
print(f"Accuracy: {((predicted['bought__output'] > 0) == predicted['bought']).mean():.3f}")
