"""Measure what raw columns and large models cost: fitted steps, functions, serving, and peak memory."""

import concurrent.futures
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

import roundel
from harness import RANKS
from harness.memory import status_bytes
from harness.program import confine, flags
from harness.tables import Target, figure, print_table
from harness.turns import medians, take_turns, timed

DENSE = ["miles", "riders", "start"]
STEPS = [roundel.Impute("riders"), roundel.Standardize(*DENSE), roundel.Vocabulary("zone", size=300)]
PAUSE = 0.02


class Trips(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.zones = nn.Embedding(300, 8)
        self.layers = nn.Sequential(nn.Linear(11, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, dense: torch.Tensor, zone: torch.Tensor) -> Any:
        return self.layers(torch.cat([dense, self.zones(zone)], 1))


def trips(rows: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return raw columns, and the same as a user would have prepared them."""
    rng = np.random.default_rng(0)
    raw = pd.DataFrame({"miles": rng.gamma(2, 3000, rows), "riders": rng.choice([1, 2, np.nan], rows)})
    raw["start"] = pd.Timestamp("2026") + pd.to_timedelta(rng.integers(0, 8760, rows), "h")
    raw["zone"], raw["y"] = [f"zone {n}" for n in rng.integers(0, 290, rows)], rng.normal(size=rows)
    numbers = raw[DENSE].assign(start=raw["start"].astype("int64")).fillna(1.5)
    return raw, ((numbers - numbers.mean()) / numbers.std()).assign(
        zone=raw["zone"].factorize()[0], y=raw["y"]
    )


def estimator(**changes: Any) -> Any:
    given = {
        "model": Trips,
        "optimizer": lambda net: torch.optim.Adam(net.parameters()),
        "loss": nn.functional.mse_loss,
        "feature_cols": {"dense": DENSE, "zone": "zone"},
        "input_dtypes": {"zone": "int64"},
        "label_cols": ["y"],
        "batch_size": 64,
        "num_proc": RANKS,
        "verbose": 0,
    }
    return roundel.TorchEstimator(**given | changes)


def step_seconds(df: pd.DataFrame, epochs: int, **changes: Any) -> float:
    """Return the median over the epochs after the first."""
    ends: list[float] = []
    estimator(epochs=epochs + 1, on_epoch_end=lambda _: ends.append(time.perf_counter()), **changes).fit(df)
    return float(np.median(np.diff(ends))) / (len(df) / 64 / RANKS)


def paused(value: Any) -> Any:
    time.sleep(PAUSE)
    return value


def overlapped_seconds(prepared: pd.DataFrame, epochs: int) -> float:
    """The loss takes 20 ms, and the rest of the step next to nothing."""
    return step_seconds(
        prepared,
        epochs,
        model=lambda: nn.Linear(1, 1),
        loss=lambda output, label: paused(nn.functional.mse_loss(output, label)),
        feature_cols=["miles"],
        input_dtypes=None,
        preprocess=lambda batch: paused({"input": batch["miles"][:, None].astype(np.float32)}),
    )


def serving_seconds(raw: pd.DataFrame, calls: int) -> float:
    import mlflow

    import roundel.mlflow

    fitted, row = estimator(preprocess=STEPS).fit(raw), raw[:1].drop(columns="y")
    with tempfile.TemporaryDirectory() as folder:
        roundel.mlflow.save_model(fitted, folder)
        served = mlflow.pyfunc.load_model(folder)
    assert served.predict(row).equals(fitted.transform(row)[["y__output"]])
    return medians(take_turns({"row": timed(lambda: served.predict(row))}, calls))["row"]


def large_model(megabytes: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return a table with its optimizer's state, which together take this much."""
    net = nn.Sequential(nn.Embedding(megabytes * 10**6 // 3 // 256, 64, sparse=True))
    optimizer = torch.optim.SparseAdam(net.parameters())
    train_plainly(net, optimizer, 1)
    return net, optimizer


def train_plainly(net: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        net(torch.randint(1000, (64,))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def plain_peak(megabytes: int) -> int:
    train_plainly(*large_model(megabytes), 8)
    return status_bytes("VmHWM")


def fit_peaks(megabytes: int) -> tuple[int, int]:
    """Return the driver's peak above its size without the model, and the highest of the workers'."""
    import psutil

    def fit(net: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
        df = pd.DataFrame({"id": np.arange(1024) % 1000, "y": 0.0})
        changes = {
            "feature_cols": ["id"],
            "input_dtypes": ["int64"],
            "loss": lambda out, _: out.square().mean(),
        }
        return estimator(model=net, optimizer=optimizer, **changes).fit(df)

    fit(*large_model(1))
    idle, worker = status_bytes("VmRSS"), 0
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(fit, *large_model(megabytes))
        while not concurrent.futures.wait([fitting], 0.005).done:
            worker = max(worker, *map(peak_of, psutil.Process().children(recursive=True)), 0)
        fitting.result()
    return status_bytes("VmHWM") - idle, worker


def peak_of(process: Any) -> int:
    try:
        return status_bytes("VmHWM", process.pid)
    except (OSError, IndexError):  # it has ended
        return 0


def in_new_process(function: Callable[[int], Any], argument: int) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def main() -> None:
    options = flags(__doc__, steps=(1000, 10), turns=(11, 1), megabytes=(256, 8)).parse_args()
    confine()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    raw, prepared = trips(options.steps * 64 * RANKS)
    contenders = {
        "raw": lambda: step_seconds(raw, 5, preprocess=STEPS),
        "prepared": lambda: step_seconds(prepared, 5),
    }
    steps = medians(take_turns(contenders, options.turns))
    driver, worker = in_new_process(fit_peaks, options.megabytes)
    rows = [
        (
            "A step after the three fitted steps, over one on prepared columns",
            steps["raw"] / steps["prepared"],
            Target("at most", 1.05),
        ),
        (
            "A 20 ms step with a 20 ms `preprocess`",
            1000 * overlapped_seconds(prepared[: len(raw) // 20], 3),
            Target("at most", 23, " ms"),
        ),
        (
            "The pyfunc, for one raw row",
            1000 * serving_seconds(raw, options.steps),
            Target("under", 5, " ms"),
        ),
        (
            f"The driver's peak, over {options.megabytes} MB of weights and state that it holds",
            driver / options.megabytes / 1e6,
            Target("at most", 2.5),
        ),
        (
            "A worker's peak, over a plain loop's",
            worker / in_new_process(plain_peak, options.megabytes),
            Target("at most", 1.5),
        ),
    ]
    print_table(
        ["What", "Figure", "Target"],
        [[what, figure(value, target.unit), target.verdict(value)] for what, value, target in rows],
    )


if __name__ == "__main__":
    main()
