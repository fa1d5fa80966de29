"""Shards ten times their memory limit: peak memory, the rate beside a shard in memory, and growth with size.

    python benchmarks/spill.py [--rows N] [--rounds N]

It runs at N rows and at a tenth of that, and needs about 270 bytes of disk and 200 of memory for each row.
Memory is the peak resident size of a new worker that builds a shard and trains on it, less its idle size.
"""

import argparse
import contextlib
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import roundel
import roundel.torch as hvd

NAMES = [f"c{i}" for i in range(22)]
ROW_BYTES = 4 * len(NAMES)
BATCH = 1024
NO_LIMIT = "1TB"
CHUNK_ROWS = 10_000  # As Spark delivers them.


def stream(rows: int) -> Iterator[pa.RecordBatch]:
    """The first column counts to 1,000 over and over, so that an epoch can be checked."""
    random = np.random.default_rng(0)
    for start in range(0, rows, CHUNK_ROWS):
        values = random.random((len(NAMES), min(CHUNK_ROWS, rows - start)), np.float32)
        values[0] = np.arange(start, start + values.shape[1]) % 1000
        yield pa.record_batch(list(values), names=NAMES)


def loader_of(shard: roundel.Shard) -> Iterable[dict[str, torch.Tensor]]:
    return shard.loader(BATCH, {"key": NAMES[0], "x": NAMES[1:]}, shuffle=True, seed=0)


def train(shard: roundel.Shard) -> None:
    model = torch.nn.Linear(len(NAMES) - 1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    seen = torch.zeros(1000, dtype=torch.int64)
    for batch in loader_of(shard):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch["x"])[:, 0], batch["key"] / 1000).backward()
        optimizer.step()
        seen += batch["key"].long().bincount(minlength=1000)
    expected = (shard.total_rows - torch.arange(1000) + 999) // 1000
    if not torch.equal(hvd.allreduce(seen, op=hvd.Sum), expected):
        raise RuntimeError("an epoch did not have every row once")


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_above_idle(source: Callable[[], Any], warm_up: Callable[[], Any], limit: int | str) -> int:
    """Runs on a worker. Idle is after the same job on a few rows, so that the libraries' code is loaded."""
    hvd.init()
    torch.set_num_threads(1)
    train(roundel.Shard(warm_up(), memory_limit="20kB"))
    data = source()
    idle = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    train(roundel.Shard(data, memory_limit=limit))
    return status("VmHWM") - idle


def write_parquet(path: Path, rows: int) -> Path:
    """In row groups of a million, which pyarrow writes by default."""
    batches = stream(rows)
    with pq.ParquetWriter(path, next(stream(1)).schema, use_dictionary=False) as writer:
        while group := [batch for _, batch in zip(range(1_000_000 // CHUNK_ROWS), batches, strict=False)]:
            writer.write_table(pa.Table.from_batches(group))
    return path


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def report_memory(rows: int, folder: Path) -> None:
    size = rows * ROW_BYTES
    path, small = write_parquet(folder / "big.parquet", rows), write_parquet(folder / "small.parquet", 3000)

    def few() -> Any:
        return stream(3000 * (hvd.rank() == 0))

    cases = {
        "an Arrow stream": (1, lambda: stream(rows), few),
        "a Parquet file": (1, lambda: path, lambda: small),
        "one stream, balanced over 2 ranks": (2, lambda: stream(rows * (hvd.rank() == 0)), few),
    }
    for name, (ranks, source, warm_up) in cases.items():
        limit = size // 10 // ranks
        peak = max(roundel.run(peak_above_idle, (source, warm_up, limit), num_proc=ranks))
        figure = f"{peak / limit:.2f}x its {limit / 1e6:.0f} MB limit"
        print(
            f"| {rows:,} | Peak memory, from {name} | {figure} | under 1.5x, {verdict(peak < 1.5 * limit)} |"
        )
    (peak,) = roundel.run(peak_above_idle, (lambda: pa.Table.from_batches(stream(rows)), few, NO_LIMIT))
    # An epoch's order takes 4 bytes a row, and pages and batches a little more.
    is_met = peak < size + 4 * rows + (16 << 20)
    figure = f"{peak / size:.2f}x the source"
    print(f"| {rows:,} | Memory beside a source that fits | {figure} | one copy, {verdict(is_met)} |")


def forget_cached_pages() -> None:
    """Spill files have no names, so they are found among this process's open files."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_nlink == 0:
                os.fdatasync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def epoch_seconds(loader: Iterable[Any]) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def spilled_loader(table: pa.Table) -> Any:
    return loader_of(roundel.Shard(table, memory_limit=len(table) * ROW_BYTES // 10))


def report_rates(table: pa.Table, rounds: int) -> None:
    rows = len(table)
    in_memory, spilled = loader_of(roundel.Shard(table, memory_limit=NO_LIMIT)), spilled_loader(table)
    epoch_seconds(in_memory), epoch_seconds(spilled)  # warms up
    times = [(epoch_seconds(in_memory), epoch_seconds(spilled)) for _ in range(rounds)]
    forget_cached_pages()
    cold = epoch_seconds(spilled)
    fast, slow = map(statistics.median, zip(*times, strict=True))
    for name, seconds, target in (
        ("Spilled epoch", slow, f"0.5x, {verdict(fast / slow >= 0.5)}"),
        ("The same with a cold page cache", cold, "the disk's speed"),
    ):
        figure = f"{rows / seconds / 1e6:.1f} M rows/s, {fast / seconds:.2f}x the rate in memory"
        print(f"| {rows:,} | {name} | {figure} | {target} |")


def report_growth(tables: list[pa.Table], rounds: int) -> None:
    """The sizes take turns, and each is shown at its best round.

    In a virtual machine, a page of the page cache that is used for the first time can cost five times as
    much as another, and how many there are depends on what ran before.
    """

    def seconds_per_row(table: pa.Table) -> float:
        start = time.perf_counter()
        loader = spilled_loader(table)
        epoch_seconds(loader)
        return (time.perf_counter() - start) / len(table)

    times = [[seconds_per_row(table) for table in tables] for _ in range(rounds)]
    small, large = map(min, zip(*times, strict=True))
    figure = f"{large * 1e9:.0f} ns, {large / small:.2f}x that at a tenth of the rows"
    met = verdict(large < 1.3 * small)
    print(f"| {len(tables[1]):,} | Spill, pack and read a row | {figure} | linear, {met} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"Rows of {len(NAMES)} float32, in shuffled batches of {BATCH:,}\n")
    print("| Rows | What | Result | Target |\n|---|---|---|---|")
    tables = []
    for rows in (options.rows // 10, options.rows):
        with tempfile.TemporaryDirectory() as folder:
            report_memory(rows, Path(folder))
        tables.append(pa.Table.from_batches(stream(rows)))
        report_rates(tables[-1], options.rounds)
    report_growth(tables, options.rounds)


if __name__ == "__main__":
    main()
