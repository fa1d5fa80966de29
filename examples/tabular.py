"""Text, nulls, times and unscaled numbers go through one estimator, and MLflow serves a raw row."""

import tempfile

import mlflow
import numpy as np
import pandas as pd
import torch
import torchmetrics

import roundel.mlflow

rng, rows = np.random.default_rng(0), 4000
df = pd.DataFrame({"miles": rng.gamma(2, 3000, rows), "zone": rng.choice(["port", "hill", None], rows)})
df["riders"] = rng.choice([1, 2, 3, None], rows).astype(float)
df["start"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(0, 8760, rows), "h")
df["tipped"] = (df["miles"] + 4000 * (df["zone"] == "port") + rng.normal(0, 2000, rows) > 7000).astype(int)


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.numbers, self.zones = torch.nn.Linear(3, 2), torch.nn.Embedding(10, 2)

    def forward(self, dense: torch.Tensor, zone: torch.Tensor) -> torch.Tensor:
        return self.numbers(dense) + self.zones(zone)


dense = ["miles", "riders", "start"]
model = roundel.TorchEstimator(
    model=Net, optimizer=lambda net: torch.optim.Adam(net.parameters(), lr=0.02), epochs=3, num_proc=2,
    feature_cols={"dense": dense, "zone": "zone"}, label_cols=["tipped"], loss=torch.nn.CrossEntropyLoss(),
    preprocess=[roundel.Impute("riders"), roundel.Standardize(*dense), roundel.Vocabulary("zone", size=10)],
    metrics={"auc": torchmetrics.AUROC("multiclass", num_classes=2)},
    postprocess=lambda logits: {"chance": logits.softmax(1)[:, 1]},
).fit(df[:3000])  # fmt: skip
print(f"AUC: {model.evaluate(df[3000:], num_proc=2)['auc']:.3f}")
with tempfile.TemporaryDirectory() as folder:
    roundel.mlflow.save_model(model, folder)
    print(mlflow.pyfunc.load_model(folder).predict(df[:1]))
