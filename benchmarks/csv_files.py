"""Time building a shard from CSV, beside pyarrow's own reader."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import roundel
from harness.program import flags
from harness.tables import Target, figure, judged, print_table
from harness.turns import medians, take_turns, timed

ONE_THREAD = pyarrow.csv.ReadOptions(use_threads=False)


def table_of(rows: int, groups: int) -> pa.Table:
    draw, columns = np.random.default_rng(0), {}
    for i in range(groups):
        columns[f"count{i}"] = draw.integers(100_000, size=rows)
        columns[f"price{i}"] = draw.normal(size=rows).round(4)
        columns[f"gaps{i}"] = pa.array(draw.random(rows).round(2), mask=draw.random(rows) < 0.1)
        columns[f"city{i}"] = draw.choice(["Oslo", "Paris", "Buenos Aires"], rows)
    return pa.table(columns)


def by_pyarrow(folder: Path) -> int:
    return sum(len(pyarrow.csv.read_csv(path, ONE_THREAD)) for path in folder.iterdir())


def by_roundel(folder: Path) -> int:
    return roundel.Shard(folder).num_rows


def main() -> None:
    options = flags(__doc__, turns=(5, 1), scale=(1.0, 0.01)).parse_args()
    lines = []
    for files, rows, groups in [(1, 2_000_000, 2), (20, 100_000, 2), (2000, 100, 2), (1, 100, 2500)]:
        files, rows, groups = (
            max(1, int(n * options.scale)) if n > 100 else n for n in (files, rows, groups)
        )
        with tempfile.TemporaryDirectory() as name:
            folder, table = Path(name), table_of(rows, groups)
            for i in range(files):
                pyarrow.csv.write_csv(
                    table, folder / f"{i}.csv", pyarrow.csv.WriteOptions(quoting_style="none")
                )
            check = functools.partial(np.testing.assert_equal, files * rows)
            turns = {read: timed(functools.partial(read, folder), check) for read in (by_roundel, by_pyarrow)}
            ours, theirs = medians(take_turns(turns, options.turns)).values()
        sizes = [f"{n:,}" for n in (files, rows, 4 * groups)]
        lines.append([*sizes, figure(ours), figure(theirs), *judged(ours, theirs, Target("at most", 2))])
    header = ["Files", "Rows in each", "Columns", "Roundel, s", "pyarrow, s", "Ratio", "Target"]
    print_table(header, lines, f"Medians of {options.turns} turns.")


if __name__ == "__main__":
    main()
