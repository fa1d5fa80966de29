"""Shuffled batches on one thread: Roundel's loader beside `randperm` with `index_select` from ready tensors.

    python benchmarks/loader.py [--rows N] [--rounds N]

Each timing is a whole epoch, its shuffle included. The contenders take turns, and the table has the medians.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import torch

import roundel

COLUMNS = 22
Batch = dict[str, torch.Tensor]
Epoch = Callable[[], Iterable[Batch]]


def by_hand(tensors: Batch, batch_size: int) -> Epoch:
    items = list(tensors.items())

    def epoch() -> Iterator[Batch]:
        for rows in torch.randperm(len(items[0][1])).split(batch_size):
            yield {name: tensor.index_select(0, rows) for name, tensor in items}

    return epoch


def check(epoch: Epoch, matrix: torch.Tensor) -> None:
    """Every row once, whole, and not in order. The first column numbers the rows."""
    rows = torch.cat([torch.column_stack(list(batch.values())) for batch in epoch()])
    order = rows[:, 0].long()
    in_order = torch.arange(len(matrix))
    if torch.equal(order, in_order) or not torch.equal(order.sort().values, in_order):
        raise SystemExit("an epoch was not a shuffle of the rows")
    if not torch.equal(rows, matrix[order]):
        raise SystemExit("a batch had wrong values")


def seconds(epoch: Epoch) -> float:
    start = time.perf_counter()
    for _ in epoch():
        pass
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000, help="at most 2**24")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)

    # Memory from NumPy has huge pages, as Roundel's has, which makes index_select faster too.
    values = np.random.default_rng(0).random((options.rows, COLUMNS), np.float32)
    values[:, 0] = np.arange(options.rows)
    matrix = torch.from_numpy(values)
    columns = {f"c{i}": values[:, i].copy() for i in range(COLUMNS)}
    shard = roundel.Shard(pa.table(columns))
    layouts = {
        "one matrix": ({"x": list(columns)}, {"x": matrix}, 1.2),
        f"{COLUMNS} columns": (
            list(columns),
            {name: torch.from_numpy(c) for name, c in columns.items()},
            2.0,
        ),
    }

    print(f"Shuffled batches from {options.rows:,} rows of {COLUMNS} float32, in M rows/s\n")
    print("| Delivered as | Batch | Roundel | `index_select` | Ratio | Target |\n|---|---|---|---|---|---|")
    for name, (wanted, tensors, target) in layouts.items():
        for batch_size in (64, 1024):
            epochs = [shard.loader(batch_size, wanted, shuffle=True).__iter__, by_hand(tensors, batch_size)]
            for epoch in epochs:
                check(epoch, matrix)
            rounds = [[seconds(epoch) for epoch in epochs] for _ in range(options.rounds)]
            ours, theirs = (
                options.rows / statistics.median(times) / 1e6 for times in zip(*rounds, strict=True)
            )
            verdict = f"{target:g}x, {'met' if ours / theirs >= target else 'MISSED'}"
            print(
                f"| {name} | {batch_size:,} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}x | {verdict} |"
            )


if __name__ == "__main__":
    main()
