"""How a Spark DataFrame's rows reach the ranks."""

import contextlib
import datetime
import decimal
import time
from unittest import mock

import pytest
from pyspark.errors import PythonException
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sf

import roundel
import roundel.spark
from roundel._engines.spark import handoff
from roundel._engines.spark import layout as _columns
from roundel._engines.spark.handoff import partition_keys
from roundel._engines.spark.sessions import cluster_of
from support.jobs import schema_of
from support.spark import frame_of


def ids(shard):
    return shard.to_arrow()["id"].to_pylist()


@contextlib.contextmanager
def setting(spark, name, value):
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.unset(name)


def test_keys_lead_to_their_partitions(spark):
    for size in (1, 2, 7, 64):
        keys = spark.range(1).select(sf.explode(sf.lit(partition_keys(size))).alias("key"))
        assert [row[0] for row in keys.select(sf.pmod(sf.hash("key"), sf.lit(size))).collect()] == [
            *range(size)
        ]


SHAPES = {
    "coalesce": lambda spark: spark.range(0, 20, 1, 4).coalesce(2),
    "union": lambda spark: spark.range(0, 5, 1, 1).union(spark.range(5, 20, 1, 1)),
    "coalesced RDD": lambda spark: spark.range(0, 20, 1, 4).rdd.coalesce(2).toDF("id long"),
    "cached coalesce": lambda spark: spark.range(0, 20, 1, 4).coalesce(2).cache(),
    "repartition": lambda spark: spark.range(20).repartition(2),
    "aggregate": lambda spark: spark.range(40).select((sf.col("id") % 20).alias("id")).distinct(),
    "limit": lambda spark: spark.range(0, 99, 1, 2).orderBy("id").limit(20),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_plans_that_a_barrier_stage_cannot_hold_are_shuffled(spark, shape):
    df = SHAPES[shape](spark)
    assert not cluster_of(spark).feeds_barrier_stage(df, 2)
    first, second = roundel.run_on_dataframe(ids, df, num_proc=2)
    assert (len(first), sorted(first + second)) == (10, list(range(20)))
    df.unpersist()


def test_a_plain_scan_with_a_partition_for_each_rank_takes_one_stage(spark, tmp_path):
    spark.range(0, 20, 1, 2).write.parquet(str(tmp_path / "rows"))
    df = spark.read.parquet(str(tmp_path / "rows")).where("id != 3")
    context, settings = spark.sparkContext, spark.sql("SET").collect()
    context.setLocalProperty("spark.jobGroup.id", "plain scan")
    try:
        first, second = roundel.run_on_dataframe(ids, df, num_proc=2)
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)
    assert sorted(first + second) == [row for row in range(20) if row != 3]
    (job,) = context.statusTracker().getJobIdsForGroup("plain scan")
    assert len(context.statusTracker().getJobInfo(job).stageIds) == 1
    assert spark.sql("SET").collect() == settings


def test_without_balancing_partitions_stay_whole_and_in_order(spark):
    df = frame_of(spark, [[5, 1, 9], [2], [], [8, 7], [0]])
    assert roundel.run_on_dataframe(ids, df, num_proc=2, balance=False) == [[5, 1, 9, 0], [2, 8, 7]]


def test_a_ranks_rows_do_not_depend_on_when_or_where_tasks_ran(spark_cluster):
    def frame(slow_partition):
        def delay(partition, rows):
            time.sleep(0.5 * (partition == slow_partition))
            return rows

        rows = spark_cluster.range(0, 6000, 1, 6).rdd.mapPartitionsWithIndex(delay)
        return rows.toDF("id long")

    with setting(spark_cluster, "spark.sql.execution.arrow.maxRecordsPerBatch", 500):
        early, late = (roundel.run_on_dataframe(ids, frame(slow), num_proc=2) for slow in (0, 3))
    assert early == late
    assert early[0] == sorted(early[0])
    assert sorted(early[0] + early[1]) == list(range(6000))


@pytest.mark.oldest
@pytest.mark.parametrize("balance", [True, False])
def test_a_small_frame_skips_the_python_stage_and_gives_each_rank_the_same_rows(spark, monkeypatch, balance):
    df = spark.range(0, 103, 1, 5).where("id % 11 != 0")
    df = df.selectExpr("1000 - id AS id", "id / 2 AS position", *(f"id + {n} AS x{n}" for n in range(4)))
    by_rows = mock.Mock(wraps=handoff._shuffled_rows)
    monkeypatch.setattr(handoff, "_shuffled_rows", by_rows)

    def shards():
        return roundel.run_on_dataframe(lambda shard: shard.to_arrow(), df, num_proc=2, balance=balance)

    with setting(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", 7):
        as_rows = shards()
        monkeypatch.setattr(handoff, "_SMALL_BYTES_PER_RANK", 0)
        assert shards() == as_rows
    assert (by_rows.call_count, sum(map(len, as_rows))) == (1, 93)


@pytest.mark.oldest
@pytest.mark.parametrize(("rows", "is_small"), [(50_000, True), (200_000, False)])
def test_a_frames_size_counts_every_column_of_a_bundle(spark, rows, is_small):
    df = spark.range(rows).selectExpr(*(f"id + {n} AS x{n}" for n in range(100)))  # 800 bytes in a row
    chosen, layout = _columns.choose(df, None)
    assert handoff._is_small(layout, cluster_of(spark).estimate_bytes(chosen), 2) == is_small


def test_rows_that_the_driver_holds_keep_their_partitions(spark):
    df = spark.sql("SELECT * FROM VALUES 0, 1, 2, 3, 4, 5 AS rows(id)")
    with setting(spark, "spark.sql.leafNodeDefaultParallelism", 3):
        assert roundel.run_on_dataframe(ids, df, num_proc=2, balance=False) == [[0, 1, 4, 5], [2, 3]]


def test_messages_survive_being_cut_across_batches(spark):
    df = spark.range(0, 60, 1, 3).select("id", sf.sequence("id", sf.col("id") + 999).alias("values"))
    with (
        setting(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", 7),
        setting(spark, "spark.sql.execution.arrow.useLargeVarTypes", "true"),
    ):
        shards = roundel.run_on_dataframe(lambda shard: shard.to_arrow().to_pylist(), df, num_proc=2)
    rows = sorted((row["id"], row["values"]) for shard in shards for row in shard)
    assert rows == [(row, list(range(row, row + 1000))) for row in range(60)]


@pytest.mark.oldest
@pytest.mark.parametrize("partitions", [2, 3], ids=["direct", "shuffled"])
def test_values_names_and_types_arrive_unchanged(spark, partitions):
    moment = datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.timezone.utc)
    rows = [
        {
            "id": row,
            "a.b": 2**53 + row,
            "x": row / 4,
            "X": None if row == 1 else -row,
            "with `space`": row * 7,
            "text": f"row {row}",
            "when": moment,
            "price": decimal.Decimal("1.25"),
            **{f"f{column}": None if row == column else row + column / 2 for column in range(5)},
        }
        for row in range(5)
    ]
    kinds = ["long", "long", "double", "long", "long", "string", "timestamp", "decimal(4,2)", *["float"] * 5]
    schema = ", ".join(f"c{number} {kind}" for number, kind in enumerate(kinds))
    tuples = spark.sparkContext.parallelize([tuple(row.values()) for row in rows], partitions)
    df = spark.createDataFrame(tuples, schema).toDF(*rows[0])
    tables = roundel.run_on_dataframe(lambda shard: shard.to_arrow(), df, num_proc=2)
    assert all(table.schema == schema_of(df) for table in tables)
    assert sorted((row for table in tables for row in table.to_pylist()), key=lambda row: row["id"]) == rows


@pytest.mark.parametrize("partitions", [1, 2], ids=["direct", "shuffled"])
def test_nested_and_rarer_types_arrive_unchanged(spark, partitions):
    columns = {
        "array(1D, 2D)": [1, 2],  # its items cannot be null
        "array(array(id), NULL)": [[0], None],
        "named_struct('at', TIMESTAMP'2024-01-01 00:00:00Z')": {
            "at": datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc)
        },
        "if(id = 0, NULL, named_struct('a', id))": None,
        "map('k', id)": [("k", 0)],
        "X'00FF'": b"\0\xff",
        "id = 0": True,
        "DATE'2024-02-29'": datetime.date(2024, 2, 29),
        "TIMESTAMP_NTZ'2024-01-01 05:00:00'": datetime.datetime(2024, 1, 1, 5),
        "INTERVAL 2 HOURS": datetime.timedelta(hours=2),
        "NULL": None,
    }
    df = spark.range(0, 2, 1, partitions).selectExpr(*(f"{sql} AS c{n}" for n, sql in enumerate(columns)))
    with setting(spark, "spark.sql.session.timeZone", "Asia/Tokyo"):
        (rows,) = roundel.run_on_dataframe(lambda shard: shard.to_arrow().to_pylist(), df, num_proc=1)
    assert list(rows[0].values()) == list(columns.values())


def test_one_rank_may_read_a_frame_coalesced_to_one_partition(spark):
    df = spark.range(0, 9, 1, 3).coalesce(1)
    assert roundel.run_on_dataframe(ids, df, num_proc=1) == [list(range(9))]


def test_a_wide_frame_keeps_its_columns_apart(spark):
    kinds = ["byte", "short", "int", "long", "float", "double"]
    columns = [f"CAST((id + {n}) % 100 AS {kinds[n % 6]}) AS x{n}" for n in range(600)]
    df = spark.range(0, 7, 1, 1).selectExpr(*columns, "CAST('NaN' AS float) AS nan")
    (table,) = roundel.run_on_dataframe(lambda shard: shard.to_arrow(), df, num_proc=1)
    assert table.schema == schema_of(df)
    assert table["nan"].is_nan().to_pylist() == [True] * 7
    assert all(table[f"x{n}"].to_pylist() == [(row + n) % 100 for row in range(7)] for n in range(600))


def test_a_null_is_named_and_the_session_runs_the_next_job(spark):
    def total(shard, fill):
        batches = shard.loader(4, ["sparse.x"], fill_null=fill, format="numpy")
        return sum(int(batch["sparse.x"].sum()) for batch in batches)

    df = spark.range(0, 9, 1, 2).selectExpr("named_struct('x', nullif(id, 8)) AS sparse", "id")
    with pytest.raises(roundel.WorkerError, match=r"^rank \d failed: ValueError: .*'sparse.x'.*null"):
        roundel.run_on_dataframe(total, df, (None,), num_proc=2, columns=["sparse.x"])
    assert sum(roundel.run_on_dataframe(total, df, (100,), num_proc=2, columns=["sparse.x"])) == 128


def test_vectors_arrive_and_unchosen_columns_do_no_harm(spark):
    rows = [(Vectors.dense([1, 2, 3]),), (Vectors.sparse(3, {1: 5}),), (Vectors.sparse(3, {}),)]
    df = spark.createDataFrame(rows, ["v"]).selectExpr(
        "v", "1 AS twice", "2 AS twice", "INTERVAL 1 YEAR AS gap"
    )

    def read(shard):
        return [row for batch in shard.loader(9, format="numpy") for row in batch["v"].tolist()]

    first, second = roundel.run_on_dataframe(read, df, num_proc=2, columns=["v"])
    assert sorted(first + second) == [[0, 0, 0], [0, 5, 0], [1, 2, 3]]
    with pytest.raises(ValueError, match="2 columns named 'twice'"):
        roundel.run_on_dataframe(read, df, num_proc=2, columns=["twice"])
    with pytest.raises(ValueError, match="'gap' is of type interval year"):
        roundel.run_on_dataframe(read, df, num_proc=2, columns=["gap"])

    def choose_late(shard):
        with pytest.raises(ValueError, match="'gap' is of type interval year"):
            shard.loader(9, ["gap"], format="numpy")
        return sum(len(batch["v"]) for batch in shard.loader(9, ["v"], format="numpy"))

    assert sum(roundel.run_on_dataframe(choose_late, df, num_proc=2)) == 3


@pytest.mark.parametrize("size", [1, 2])
def test_every_kind_of_empty_frame_is_a_plain_error(spark, size):
    for df in (spark.range(0), spark.range(9).where("false"), spark.range(0, 9, 1, size).where("id < 0")):
        with pytest.raises(ValueError, match="zero rows"):
            roundel.run_on_dataframe(ids, df, num_proc=size)


def test_an_error_in_the_frames_own_code_is_shown(spark):
    def broken(row):
        raise KeyError("in the user's own function")

    with pytest.raises(PythonException, match="in the user's own function"):
        roundel.run_on_dataframe(ids, spark.range(0, 9, 1, 3).rdd.map(broken).toDF("id long"), num_proc=2)
    with pytest.raises(roundel.WorkerError, match=r"^rank \d failed(?s:.*)in the user's own function"):
        roundel.run_on_dataframe(ids, spark.range(0, 9, 1, 2).rdd.map(broken).toDF("id long"), num_proc=2)


def test_horovods_name_reads_every_row_as_pandas(spark):
    import horovod.spark

    def read(shard):
        return [row for frame in shard.iter_pandas() for row in frame["id"]]

    first, second = horovod.spark.run_on_dataframe(read, spark.range(0, 25, 1, 1), num_proc=2)
    assert (abs(len(first) - len(second)), sorted(first + second)) == (1, list(range(25)))
