"""Measure what `virtual_workers` costs the taxi model, in a step and at the start, and shedding's gain."""

import functools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import mse_loss

import roundel
from harness import RANKS
from harness.diary import Diary
from harness.program import confine, flags, log
from harness.tables import Target, judged, print_table
from harness.taxi import COLUMNS, make_rows, write_rows
from harness.turns import medians, take_turns
from ranks.spark import start_spark
from ranks.workloads import BATCH, FEATURES, RATE, TaxiOfColumns, adam, taxi_arguments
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


def plain_seconds(batches: int, workers: int) -> float:
    """On each core: its share of the forward and backward passes, and one update, with no communication."""
    model, times = TaxiOfColumns(), []
    optimizer = adam(model.parameters(), RATE)
    data = [
        [column.contiguous() for column in each.split(1, dim=1)]
        for each in torch.from_numpy(make_rows(batches // RANKS * BATCH)).split(BATCH)
    ]
    for _ in range(EPOCHS):
        began = time.perf_counter()
        for number, (*x, y) in enumerate(data, 1):
            mse_loss(model(*x), y).backward()
            if number % (workers // RANKS) == 0:
                optimizer.step()
                optimizer.zero_grad()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:]) / (batches / workers)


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


def steps(batches: int, turns: int) -> list[Row]:
    step = functools.partial(step_seconds, batches)
    ordinary, one, plain, eight = compared(
        {
            "ordinary": lambda: step(None),
            "one each": lambda: step(RANKS),
            "plain": lambda: max(roundel.run(plain_seconds, (batches, 8), num_proc=RANKS)),
            "eight": lambda: step(8),
        },
        turns,
    )
    return [
        ("A step with one for each process, over an ordinary fit's", one, ordinary, Target("at most", 1.05)),
        ("A step with eight, over four plain passes and one update", eight, plain, Target("at most", 1.15)),
    ]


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
    parser = flags(__doc__, batches=(720, 24), rows=(4_000_000, 40_000), turns=(7, 1))
    parser.add_argument("--only", choices=["steps", "shedding", "hand_off"])
    options = parser.parse_args()
    confine()
    parts = {steps: options.batches, shedding: options.batches, hand_off: options.rows}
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
