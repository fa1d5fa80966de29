"""Times the hand-off of a Spark DataFrame into balanced shards, beside a bare mapInArrow pass over it.

    python benchmarks/handoff.py [--rows 4000000] [--rounds 5]

The bare pass only counts the rows, where they lie. Roundel also brings them to one barrier task per rank,
starts the group, and keeps and balances them. The contenders take turns in one warm session.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

import roundel
from contest import print_table

RANKS = 2
COLUMNS = 22
PARTITIONS = 4


def write_table(folder: str, rows: int) -> None:
    random = np.random.default_rng(0)
    for part in range(PARTITIONS):
        count = len(range(part, rows, PARTITIONS))
        table = pa.table({f"x{i}": random.random(count, dtype=np.float32) for i in range(COLUMNS)})
        pq.write_table(table, f"{folder}/{part}.parquet", use_dictionary=False, row_group_size=count)


def start_spark() -> SparkSession:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    os.environ["PYSPARK_PYTHON"] = sys.executable
    settings = {
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        # One partition for each file, whatever its size.
        "spark.sql.files.maxPartitionBytes": "16g",
        "spark.sql.files.openCostInBytes": "16g",
    }
    spark = SparkSession.builder.master(f"local[{RANKS}]").config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def count_in_python(df: DataFrame, barrier: bool = False) -> list[int]:
    def count(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch({"rows": [sum(batch.num_rows for batch in batches)]})

    return [row[0] for row in df.mapInArrow(count, "rows long", barrier=barrier).collect()]


def count_in_shards(df: DataFrame) -> list[int]:
    counts = roundel.run_on_dataframe(lambda shard: shard.num_rows, df, num_proc=RANKS)
    assert max(counts) - min(counts) <= 1, f"the shards are not balanced: {counts}"
    return counts


CONTENDERS: dict[str, Callable[[DataFrame], list[int]]] = {
    "Bare `mapInArrow` pass, no shuffle": count_in_python,
    "The same, with the columns as one array": lambda df: count_in_python(df.select(sf.array(*df.columns))),
    "`repartition`, then barrier `mapInArrow`": lambda df: count_in_python(df.repartition(RANKS), True),
    "Roundel, into balanced shards": count_in_shards,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after two to warm up")
    options = parser.parse_args()

    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    growth = dict.fromkeys(CONTENDERS, 0)
    driver = psutil.Process()
    with tempfile.TemporaryDirectory() as folder, start_spark() as spark:
        write_table(folder, options.rows)
        df = spark.read.parquet(folder)
        assert df.rdd.getNumPartitions() == PARTITIONS
        for round_number in range(-2, options.rounds):
            for name, contender in CONTENDERS.items():
                memory, started = driver.memory_info().rss, time.perf_counter()
                assert sum(contender(df)) == options.rows, f"{name} lost rows"
                if round_number >= 0:
                    seconds[name].append(time.perf_counter() - started)
                    growth[name] = max(growth[name], driver.memory_info().rss - memory)

    bare = statistics.median(next(iter(seconds.values())))
    title = f"{options.rows:,} rows of {COLUMNS} float32 in {PARTITIONS} partitions, to {RANKS} workers"
    rows = []
    for name, times in seconds.items():
        median, spread = statistics.median(times), f"{min(times):.2f}-{max(times):.2f}"
        rows.append([name, f"{median:.2f}", spread, f"{median / bare:.2f}", f"{growth[name] / 2**20:.1f}"])
    print_table([title, "Median, s", "Range, s", "Ratio to the bare pass", "Driver's growth, MiB"], rows)


if __name__ == "__main__":
    main()
