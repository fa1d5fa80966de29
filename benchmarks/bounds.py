"""How time and memory grow with each dimension of a job, and whether `memory_limit` holds for each type."""

import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import roundel
from harness.memory import with_peak
from harness.program import flags, log
from harness.tables import Target, figure, judged, print_table
from harness.turns import take_turns

GROWTH, PEAK = Target("at most", 12), Target("at most", 1.5)
MIB = 1 << 20
Work = Callable[[], object]


def numbers(rows: int, columns: int) -> pa.Table:
    values = np.random.default_rng(0).normal(size=(columns, rows)).round(4)
    return pa.table({f"c{i}": column for i, column in enumerate(values)})


def words(count: int) -> pa.Array:
    return pa.array([f"v{i}" for i in np.random.default_rng(0).permutation(count)])


def load(source: Any, limit: int | None = None) -> None:
    for _ in roundel.Shard(source, memory_limit=limit).loader(256, format="numpy", transform=len):
        pass


def from_files(
    tables: list[pa.Table], suffix: str, folder: Path, limit: int | None = None, **options: Any
) -> Work:
    for i, table in enumerate(tables):
        write = pyarrow.csv.write_csv if suffix == "csv" else pq.write_table
        write(table, folder / f"{i}.{suffix}", **options)
    return functools.partial(load, folder, limit)


def fit(folder: Path, epochs: int, layers: int) -> None:
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(layers)))
    roundel.TorchEstimator(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0, momentum=0.5),
        loss=torch.nn.functional.mse_loss,
        feature_cols=["c0"],
        input_shapes=[[-1, 1]],
        label_cols=["c1"],
        epochs=epochs,
        store=folder,
        num_proc=1,
        verbose=0,
    ).fit(numbers(32, 2))


# Each has its usual size, and makes the work for a size in a folder.
DIMENSIONS: dict[str, tuple[int, Callable[[int, Path], Work]]] = {
    "Rows of Parquet": (500_000, lambda n, at: from_files([numbers(n, 8)], "parquet", at)),
    "Rows of CSV": (200_000, lambda n, at: from_files([numbers(n, 8)], "csv", at)),
    "Columns of Parquet": (1000, lambda n, at: from_files([numbers(20, n)], "parquet", at)),
    "Columns of CSV": (1000, lambda n, at: from_files([numbers(20, n)], "csv", at)),
    "Files of Parquet": (200, lambda n, at: from_files([numbers(100, 8)] * n, "parquet", at)),
    "Files of CSV": (200, lambda n, at: from_files([numbers(100, 8)] * n, "csv", at)),
    "Spilled categories": (
        200_000,
        lambda n, at: functools.partial(load, pa.table({"c": words(n).dictionary_encode()}), MIB // 2),
    ),
    "Bytes in a cell of CSV": (
        MIB,
        lambda n, at: from_files([pa.table({"c": ["x" * n] * 8, "i": range(8)})], "csv", at),
    ),
    "Epochs with checkpoints": (200, lambda n, at: functools.partial(fit, at, n, 1)),
    "Parameter tensors": (200, lambda n, at: functools.partial(fit, at, 5, n // 2)),
}
# Each makes a table of about so many bytes.
TYPES: dict[str, Callable[[int], pa.Table]] = {
    "Numbers": lambda size: numbers(size // 64, 8),
    "Repeated text": lambda size: pa.table(
        {"c": pa.array(["x" * 2000, "y" * 2000]).take(np.arange(size // 2000) % 2)}
    ),
    "Distinct text": lambda size: pa.table({"c": [f"{i:0200}" for i in range(size // 200)]}),
    "Categories": lambda size: pa.table(
        {"c": words(10_000).dictionary_encode().take(np.arange(size // 4) % 10_000)}
    ),
    "Lists": lambda size: pa.table(
        {"c": pa.FixedSizeListArray.from_arrays(np.zeros(size // 400 * 100, np.float32), 100)}
    ),
}


def measure(work: Work) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:  # so that libraries and thread pools are not counted
        from_files([numbers(2, 2)], "parquet", Path(folder))()
    start = time.perf_counter()
    peak = with_peak(work)[1]
    return time.perf_counter() - start, peak


def in_a_new_process(work: Work) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, work).result()


def main() -> None:
    options = flags(__doc__, turns=(3, 1), scale=(1.0, 0.02), limit=(128, 16)).parse_args()
    rows = []
    for name, (usual, make) in DIMENSIONS.items():
        log(name)
        size = max(2, int(usual * options.scale))
        with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
            works = {n: make(n, Path(at)) for n, at in ((size, few), (10 * size, many))}
            results = take_turns(
                {n: functools.partial(in_a_new_process, w) for n, w in works.items()}, options.turns
            )
        (short, low), (long, high) = (
            map(statistics.median, zip(*each, strict=True)) for each in results.values()
        )
        growth = judged(long, short, GROWTH)
        rows.append(
            [name, f"{size:,}", figure(short), figure(long), *growth, figure(low / MIB), figure(high / MIB)]
        )
    header = [
        "Dimension",
        "Usual size",
        "Time, s",
        "At ten times, s",
        "Ratio",
        "Target",
        "Rise, MiB",
        "At ten times, MiB",
    ]
    print_table(header, rows, f"Medians of {options.turns} turns.")

    rows, limit = [], options.limit * MIB
    for name, table_of in TYPES.items():
        log(name)
        with tempfile.TemporaryDirectory() as folder:
            peak = in_a_new_process(from_files([table_of(4 * limit)], "parquet", Path(folder), limit))[1]
        rows.append([name, figure(peak / MIB), *judged(peak, limit, PEAK)])
    caption = f"{4 * options.limit} MiB of each under a limit of {options.limit} MiB:"
    print_table(["Column", "Rise, MiB", "Of the limit", "Target"], rows, caption)


if __name__ == "__main__":
    main()
