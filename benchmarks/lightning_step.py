"""Time a step of LightningEstimator on two ranks, beside Lightning alone on each of the same two cores."""

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import lightning as L
import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import roundel
from harness import RANKS
from harness.program import flags
from harness.tables import Target, judged, micros, print_table
from harness.turns import medians, take_turns
from ranks.workloads import WORKLOADS

TARGET = Target("at most", 1.08)
STEPS = 100  # in an epoch
WORKLOAD = WORKLOADS["mnist"]
BATCH, *ROW_SHAPE = WORKLOAD.batch_shape


class Timed(L.LightningModule):
    """Logs each epoch's seconds per step, which include its checkpoint and its logs."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = WORKLOAD.model()
        self.started = 0.0

    def forward(self, x: torch.Tensor) -> Any:
        return self.net(x.reshape(-1, *ROW_SHAPE))

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch["x"]), batch["y"])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return WORKLOAD.optimizer(self.parameters())

    def on_train_start(self) -> None:
        torch.set_num_threads(1)

    def on_train_epoch_end(self) -> None:
        started, self.started = self.started, time.perf_counter()
        if started:  # the first epoch warms up
            self.log(f"seconds_{self.current_epoch}", (self.started - started) / STEPS, reduce_fx="max")


class Batches:
    """The quickest way to shuffled batches in torch, far ahead of a DataLoader."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self.x, self.y = torch.from_numpy(x), torch.from_numpy(y)

    def __len__(self) -> int:
        return STEPS

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for rows in torch.randperm(len(self.x)).split(BATCH):
            yield {"x": self.x.index_select(0, rows), "y": self.y.index_select(0, rows)}


def make_rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.random((count, np.prod(ROW_SHAPE)), np.float32), random.integers(10, size=count)


def times_in(logged: dict[str, Any], trained: nn.Module, epochs: int) -> list[float]:
    assert 0 < logged["loss"] < 3, "training went wrong"
    assert not any(map(torch.equal, trained.parameters(), Timed().parameters())), "a layer did not train"
    return [float(logged[f"seconds_{epoch}"]) for epoch in range(1, epochs)]


def train_alone(epochs: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = L.Trainer(
            accelerator="cpu", devices=1, max_epochs=epochs, logger=CSVLogger(folder), **quiet
        )
        trainer.fit(Timed(), Batches(*make_rows(STEPS * BATCH)))
    return times_in(trainer.logged_metrics, trainer.lightning_module, epochs)


def alone(epochs: int) -> list[float]:
    return list(map(max, *roundel.run(train_alone, (epochs,), num_proc=RANKS)))


def estimator(epochs: int) -> list[float]:
    x, y = make_rows(RANKS * STEPS * BATCH)
    fitted = roundel.LightningEstimator(
        model=Timed(),
        feature_cols=["x"],
        input_shapes=[[-1, *ROW_SHAPE]],
        label_cols=["y"],
        batch_size=BATCH,
        epochs=epochs,
        num_proc=RANKS,
        verbose=0,
    ).fit(pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]), "y": y}))
    return times_in(fitted.getHistory(), fitted.getModel(), epochs)


def main() -> None:
    options = flags(__doc__, turns=(5, 1), epochs=(5, 2)).parse_args()
    contenders = {"alone": lambda: alone(options.epochs), "ours": lambda: estimator(options.epochs)}
    turns = take_turns(contenders, options.turns)
    floor, ours = medians({name: np.ravel(epochs).tolist() for name, epochs in turns.items()}).values()
    print_table(
        ["Estimator", "Alone, µs", "Estimator, µs", "Ratio", "Target"],
        [["Lightning", micros(floor), micros(ours), *judged(ours, floor, TARGET)]],
        f"Medians of {options.turns} turns.",
    )


if __name__ == "__main__":
    main()
