"""One fit runs on a single process. Another starts on three, from reordered rows, and loses one of them."""

import hashlib
import os
import signal
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

import roundel

x = np.random.default_rng(0).normal(size=(2000, 4))
df = pd.DataFrame({"x": x.tolist(), "y": np.sin(x).sum(axis=1)})


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))


def kill_worker_0(model: nn.Module, entry: dict[str, Any]) -> None:
    if entry["epoch"] == 1 and os.environ["RANK"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


def digest(rows: pd.DataFrame, **workers: Any) -> str:
    fitted = roundel.TorchEstimator(
        model=network, optimizer=lambda net: torch.optim.Adam(net.parameters()), loss=nn.MSELoss(),
        feature_cols=["x"], label_cols=["y"], batch_size=16, epochs=4, random_seed=1,
        virtual_workers=8, **workers,
    ).fit(rows)  # fmt: skip
    weights = fitted.getModel().state_dict().values()
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()[:16]


print("Digest:", digest(df, num_proc=1))
print("Digest:", digest(df[::-1], num_proc=(2, 3), callbacks=[kill_worker_0]))
