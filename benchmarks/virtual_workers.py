"""Measure what `virtual_workers` costs, in a step and at the start, and shedding's gain."""

import functools
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import cross_entropy, mse_loss

import roundel
from harness import RANKS
from harness.diary import Diary
from harness.program import confine, flags, log
from harness.tables import Target, judged, print_table
from harness.taxi import COLUMNS, make_rows, write_rows
from harness.turns import medians, take_turns
from ranks.spark import start_spark
from ranks.workloads import BATCH, FEATURES, WORKLOADS, TaxiOfColumns, Workload, taxi_arguments
from roundel._fit.virtual import division

EPOCHS = 8
ELASTIC = {"num_proc": (RANKS, RANKS), "virtual_workers": 8}
Row = tuple[str, float, float, Target]  # what is compared, the two figures, and the target of their ratio


def fit(rows: Any, epochs: int, **changes: Any) -> None:
    roundel.TorchEstimator(**taxi_arguments(epochs) | {"num_proc": RANKS} | changes).fit(rows)


def step_seconds(batches: int, workers: int | None, **changes: Any) -> float:
    """Return the median over the epochs but the first two, each of which has so many batches."""
    ends: list[float] = []
    rows = pa.table(list(make_rows(batches * BATCH).T), names=COLUMNS)
    changes["on_epoch_end"] = lambda _: ends.append(time.perf_counter())
    fit(rows, EPOCHS, virtual_workers=workers, **changes)
    return float(np.median(np.diff(ends[1:]))) / (batches / (workers or RANKS))


class Beside:
    """Times each epoch's steps on a worker, and then as many of a plain loop, to meet the same noise.

    A plain step has this worker's share of the forward and backward passes, one update, and no communication.
    """

    def __init__(self, workload: Workload, passes: int, file: Path) -> None:
        self._workload, self._passes, self._file = workload, passes, file
        self._times: list[float] = []

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        optimizer = self._workload.optimizer(model.parameters())
        optimizer.register_step_post_hook(lambda *_: self._times.append(time.perf_counter()))
        return optimizer

    def __call__(self, _: torch.nn.Module, entry: dict[str, Any]) -> None:
        model, steps = self._workload.model(), len(self._times)
        optimizer = self.optimizer(model)
        x, y = rows_of(self._workload, steps * self._passes)
        for number, (inputs, labels) in enumerate(zip(x.split(BATCH), y.split(BATCH), strict=True), 1):
            loss_of(self._workload)(model(inputs), labels).backward()
            if number % self._passes == 0:
                optimizer.step()
                optimizer.zero_grad()
        with self._file.open("a") as file:
            print(
                entry["epoch"], *(own[-1] - own[0] for own in np.split(np.array(self._times), 2)), file=file
            )
        self._times.clear()


def rows_of(workload: Workload, batches: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(batches * BATCH, *workload.batch_shape[1:])
    return x, torch.randint(workload.categories, (len(x),)) if workload.categories else torch.randn(len(x), 1)


def loss_of(workload: Workload) -> Callable[..., torch.Tensor]:
    return cross_entropy if workload.categories else mse_loss


def over_plain(name: str, steps: int, epochs: int, workers: int | None) -> float:
    """Return the median over the epochs, of which the slower worker counts."""
    workload, passes = WORKLOADS[name], (workers or RANKS) // RANKS
    x, y = rows_of(workload, steps * passes * RANKS)
    with tempfile.TemporaryDirectory() as folder:
        beside = Beside(workload, passes, file := Path(folder, "times"))
        roundel.TorchEstimator(
            model=workload.model,
            optimizer=beside.optimizer,
            loss=loss_of(workload),
            feature_cols=["x"],
            label_cols=["y"],
            batch_size=BATCH,
            epochs=epochs,
            callbacks=[beside],
            num_proc=RANKS,
            virtual_workers=workers,
            verbose=0,
        ).fit({"x": x.numpy(), "y": y.numpy()})
        times = np.array(sorted(np.loadtxt(file).tolist())).reshape(epochs, RANKS, 3).max(axis=1)
    return float(np.median(times[:, 1] / times[:, 2]))


class HalfSpeed:
    """A loss with which worker 1 does each forward and backward pass twice."""

    def __init__(self, sheds: bool) -> None:
        self._sheds, self._twin = sheds, TaxiOfColumns()
        self._x = [torch.randn(BATCH, 1) for _ in FEATURES]

    def __call__(self, output: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        if not self._sheds:
            vars(division)["_GAIN"] = math.inf
        if os.environ.get("RANK") == "1":
            mse_loss(self._twin(*self._x), label.reshape(-1, 1)).backward()
        return mse_loss(output, label)


def compared(contenders: dict[str, Callable[[], float]], turns: int) -> list[float]:
    found = take_turns(contenders, turns)
    log("\n".join(f"  {name}: {', '.join(f'{x:.4g}' for x in each)}" for name, each in found.items()))
    return list(medians(found).values())


def steps(epochs: int, turns: int) -> list[Row]:
    rows: list[Row] = []
    for name, count in (("taxi", 40), ("mnist", 4)):
        fits = {
            f"{name}, {n}": functools.partial(over_plain, name, count, epochs, n) for n in (None, RANKS, 8)
        }
        ordinary, one, eight = compared(fits, turns)
        rows += [
            (f"A {name} step with two, over an ordinary fit's", one, ordinary, Target("at most", 1.05)),
            (
                f"A {name} step with eight, over four plain passes and an update",
                eight,
                1,
                Target("at most", 1.15),
            ),
        ]
    return rows


def shedding(batches: int, turns: int) -> list[Row]:
    step = functools.partial(step_seconds, batches, 12)
    fixed, shed = compared(
        {"fixed": lambda: step(loss=HalfSpeed(False)), "shed": lambda: step(loss=HalfSpeed(True))}, turns
    )
    what = "With twelve and one process at half speed, the rate over that without shedding"
    return [(what, fixed, shed, Target("at least", 1.25))]


def to_first_step(rows: Any, **changes: Any) -> tuple[float, float]:
    """Return the seconds, and the workers' highest peak of memory."""
    with tempfile.TemporaryDirectory() as folder:
        diary, began = Diary(folder), time.monotonic()
        fit(rows, 1, model=TaxiOfColumns, optimizer=diary.optimizer, train_steps_per_epoch=1, **changes)
        return diary.first_step() - began, diary.peak_bytes()


def hand_off(rows: int, turns: int) -> list[Row]:
    """Each figure is net of that for a thousand rows."""
    with tempfile.TemporaryDirectory() as folder:
        few, some = write_rows(folder, 1000, 4), write_rows(folder, rows, 4)
        with start_spark(RANKS) as spark:

            def net(**changes: Any) -> float:
                start, whole = (to_first_step(spark.read.parquet(each), **changes)[0] for each in (few, some))
                return whole - start

            net(), net(**ELASTIC)  # warms up
            ordinary, elastic = compared({"ordinary": net, "elastic": lambda: net(**ELASTIC)}, turns)
        start, *wholes = (
            np.median([to_first_step(each, **ELASTIC) for _ in range(min(turns, 3))], axis=0)
            for each in (few, some, write_rows(folder, 10 * rows, 40))
        )
    log(f"  local: {start}, {wholes}")
    (seconds, peak), (tenfold_seconds, tenfold_peak) = (each - start for each in wholes)
    what = f"From Spark to an elastic fit's first step, {rows:,} rows, over an ordinary fit's"
    return [
        (what, elastic, ordinary, Target("at most", 1.6)),
        ("From Parquet, that time at ten times the rows", tenfold_seconds, seconds, Target("at most", 12)),
        ("And a worker's memory", tenfold_peak, peak, Target("at most", 12)),
    ]


def main() -> None:
    parser = flags(__doc__, epochs=(25, 2), batches=(720, 24), rows=(4_000_000, 40_000), turns=(3, 1))
    parser.add_argument("--only", choices=["steps", "shedding", "hand_off"])
    options = parser.parse_args()
    confine()
    parts = {steps: options.epochs, shedding: options.batches, hand_off: options.rows}
    chosen = (
        part(size, options.turns) for part, size in parts.items() if options.only in (None, part.__name__)
    )
    print_table(
        ["What", "Ratio", "Target"],
        [[what, *judged(*figures)] for rows in chosen for what, *figures in rows],
        f"Medians of {options.turns} turns.",
    )


if __name__ == "__main__":
    main()
