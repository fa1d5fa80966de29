"""Shards ten times their memory limit: peak memory, the rate beside a shard in memory, and growth with size.

It runs at --rows and at a tenth of that, and needs about 270 bytes of disk and 200 of memory for each row.
Memory is the peak resident size of a new worker that builds a shard and trains on it, less its idle size.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import roundel
import roundel.torch as hvd
from harness.memory import with_peak
from harness.program import flags
from harness.tables import Target, figure, print_table, ratio
from harness.turns import medians, take_turns, timed, timed_epoch

NAMES = [f"c{i}" for i in range(22)]
ROW_BYTES = 4 * len(NAMES)
BATCH = 1024
NO_LIMIT = "1TB"
CHUNK_ROWS = 10_000  # As Spark delivers them.
FIRST_BATCH_TARGET = Target("at most", 1.5)
PEAK_TARGET, RATE_TARGET, GROWTH_TARGET = Target("under", 1.5), Target("at least", 0.5), Target("under", 1.3)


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


def peak_above_idle(source: Callable[[], Any], warm_up: Callable[[], Any], limit: int | str) -> int:
    """Runs on a worker. Idle is after the same job on a few rows, so that the libraries' code is loaded."""
    hvd.init()
    torch.set_num_threads(1)
    train(roundel.Shard(warm_up(), memory_limit="20kB"))
    data = source()
    return with_peak(lambda: train(roundel.Shard(data, memory_limit=limit)))[1]


def write_parquet(path: Path, rows: int) -> Path:
    """In row groups of a million, which pyarrow writes by default."""
    batches = stream(rows)
    with pq.ParquetWriter(path, next(stream(1)).schema, use_dictionary=False) as writer:
        while group := [batch for _, batch in zip(range(1_000_000 // CHUNK_ROWS), batches, strict=False)]:
            writer.write_table(pa.Table.from_batches(group))
    return path


def memory_rows(rows: int, folder: Path) -> Iterator[list[str]]:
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
        result = f"{ratio(peak, limit)} its {limit / 1e6:.0f} MB limit"
        yield [f"{rows:,}", f"Peak memory, from {name}", result, PEAK_TARGET.verdict(peak / limit)]
    (peak,) = roundel.run(peak_above_idle, (lambda: pa.Table.from_batches(stream(rows)), few, NO_LIMIT))
    # An epoch's order takes 4 bytes a row, and pages and batches a little more.
    one_copy = Target("under", round((size + 4 * rows + (16 << 20)) / size, 3))
    result = f"{ratio(peak, size)} the source"
    yield [f"{rows:,}", "Memory beside a source that fits", result, one_copy.verdict(peak / size)]


def forget_cached_pages() -> None:
    """Spill files have no names, so they are found among this process's open files."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_nlink == 0:
                os.fdatasync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def spilled_loader(table: pa.Table) -> Any:
    return loader_of(roundel.Shard(table, memory_limit=len(table) * ROW_BYTES // 10))


def rate_rows(table: pa.Table, turns: int) -> Iterator[list[str]]:
    rows = len(table)
    in_memory, spilled = loader_of(roundel.Shard(table, memory_limit=NO_LIMIT)), spilled_loader(table)
    epochs = {"in memory": timed_epoch(lambda: in_memory), "spilled": timed_epoch(lambda: spilled)}
    take_turns(epochs, 1)  # warms up
    fast, slow = medians(take_turns(epochs, turns)).values()
    forget_cached_pages()
    for name, seconds, verdict in (
        ("Spilled epoch", slow, RATE_TARGET.verdict(fast / slow)),
        ("The same with a cold page cache", epochs["spilled"](), "the disk's speed"),
    ):
        result = f"{figure(rows / seconds / 1e6)} M rows/s, {ratio(fast, seconds)} the rate in memory"
        yield [f"{rows:,}", name, result, verdict]


def growth_row(tables: list[pa.Table], turns: int) -> list[str]:
    """The sizes take turns, and each is shown at its best turn.

    In a virtual machine, a page of the page cache that is used for the first time can cost five times as
    much as another, and how many there are depends on what ran before.
    """
    epochs = {len(table): timed_epoch(functools.partial(spilled_loader, table)) for table in tables}
    small, large = (min(times) / rows for rows, times in take_turns(epochs, turns).items())
    result = f"{large * 1e9:.0f} ns, {ratio(large, small)} that at a tenth of the rows"
    return [f"{len(tables[1]):,}", "Spill, pack and read a row", result, GROWTH_TARGET.verdict(large / small)]


def first_batch_row(folder: Path, rows: int, turns: int) -> list[str]:
    path = write_parquet(folder / "first.parquet", rows)
    reading = timed(lambda: pq.read_table(path, use_threads=False))
    ours = timed(lambda: next(iter(loader_of(roundel.Shard(path, memory_limit=rows * ROW_BYTES // 10)))))
    theirs, first = medians(take_turns({"pyarrow": reading, "Roundel": ours}, turns)).values()
    result = f"{figure(first)} s, {ratio(first, theirs)} pyarrow's time to read it on one thread"
    return [f"{rows:,}", "The first batch from Parquet", result, FIRST_BATCH_TARGET.verdict(first / theirs)]


def main() -> None:
    options = flags(__doc__, rows=(20_000_000, 200_000), turns=(5, 1)).parse_args()
    torch.set_num_threads(1)

    tables, results = [], []
    for rows in (options.rows // 10, options.rows):
        with tempfile.TemporaryDirectory() as folder:
            results += memory_rows(rows, Path(folder))
        tables.append(pa.Table.from_batches(stream(rows)))
        results += rate_rows(tables[-1], options.turns)
    results.append(growth_row(tables, options.turns))
    del tables
    with tempfile.TemporaryDirectory() as folder:
        results.append(first_batch_row(Path(folder), options.rows * 4 // 7, options.turns))
    print_table(["Rows", "What", "Result", "Target"], results, f"Rates are medians of {options.turns} turns.")


if __name__ == "__main__":
    main()
