"""A model sees the same numbers for the same values: in fit, in a resumed fit and in transform."""

import dataclasses
import datetime as dt
import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import roundel
from roundel.spark.common.store import LocalStore
from support.estimators import settings


def mirror(kind=roundel.TorchEstimator, **changes):
    """Its model returns the number that it gets for `c`, and never learns. So a loss of 0 says it got `y`."""
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    own = {"optimizer": torch.optim.SGD(model.parameters(), lr=0), "feature_cols": ["c"], "num_proc": 1}
    return kind(**settings(model, **own | {"input_shapes": [[-1, 1]]} | changes))


def loss_of(fitted):
    return fitted.getHistory()[-1]["train"]["loss"]


def seen(fitted, cells):
    return fitted.transform(pa.table({"c": cells}))["y__output"].to_pylist()


def rows(cells, y):
    return pa.table({"c": pa.array(cells).dictionary_encode(), "y": y})


def test_codes_outlast_the_frame_that_made_them(tmp_path):
    estimator = mirror(store=tmp_path, run_id="run", num_proc=2)
    frame = pd.DataFrame({"c": pd.Categorical(["a", "b"], ["z", "b", "a"]), "y": [2, 1]})
    fitted = estimator.fit(frame)
    assert loss_of(fitted) == 0

    fitted.save(tmp_path / "model")
    fitted = roundel.TorchModel.load(tmp_path / "model")
    assert seen(fitted, ["z", "a"]) == seen(fitted, pa.array(["z", "a"]).dictionary_encode()) == [0, 2]
    with pytest.raises(ValueError, match="'c' has the category 'new'"):
        seen(fitted, ["new"])

    for same_rows in (rows(["b", "a"], [1, 2]), frame.astype({"c": str})):
        assert loss_of(dataclasses.replace(estimator, num_proc=1).fit(same_rows)) == 0
    fitted = dataclasses.replace(estimator, num_proc=1, warm_start=True).fit(rows(["A", "a"], [3, 2]))
    assert (loss_of(fitted), seen(fitted, ["z", "A"])) == (0, [0, 3])


def test_a_category_of_numbers_gives_its_values_unless_the_input_is_an_integer():
    numbers = pd.Categorical([30, 10], [10, 20, 30])
    fitted = mirror().fit(pd.DataFrame({"c": numbers, "y": numbers}))
    assert loss_of(fitted) == 0
    assert seen(fitted, [7, 30]) == seen(fitted, pa.array([7, 30]).dictionary_encode()) == [7, 30]

    fitted = mirror(input_dtypes=["int64"]).fit(pd.DataFrame({"c": numbers, "y": [2, 0]}))
    assert loss_of(fitted) == 0
    assert seen(fitted, [20, 30]) == seen(fitted, [20.0, 30.0]) == [1, 2]


def test_a_partition_column_keeps_its_meaning_in_other_folders(tmp_path):
    def folder(name, cells, y):
        for cell, label in zip(cells, y, strict=True):
            (tmp_path / name / f"c={cell}").mkdir(parents=True)
            pq.write_table(pa.table({"y": [label]}), tmp_path / name / f"c={cell}" / "a.parquet")
        return tmp_path / name

    fitted = mirror().fit(folder("all", ["007", "12", "x"], [0, 1, 2]))
    assert loss_of(fitted) == 0
    assert fitted.transform(folder("some", ["007", "12"], [0, 0]))["y__output"].to_pylist() == [0, 1]

    store = LocalStore(tmp_path, train_path=tmp_path / "all", val_path=folder("held", ["12"], [1]))
    (epoch,) = mirror(store=store, validation=0.5).fit_on_parquet().getHistory()
    assert epoch["train"]["loss"] == epoch["validation"]["loss"] == 0


def test_times_keep_the_unit_of_training(tmp_path):
    def times(unit, *counts):
        return pa.array(counts, pa.timestamp(unit))

    estimator = mirror(store=tmp_path, run_id="run")
    estimator.fit(pa.table({"c": times("s", 1, 2), "y": [1, 2]}))
    fitted = estimator.fit(pa.table({"c": times("ms", 1000, 2000), "y": [1, 2]}))
    assert loss_of(fitted) == 0
    assert seen(fitted, times("ns", 5 * 10**9)) == [5]
    assert seen(fitted, [dt.date(1970, 1, 2)]) == [86_400]
    for cells, message in [
        (times("ms", 1500), "'c' counted time in s in training.* would be cut"),
        ([5], "'c' held times without a zone in training, but now holds numbers"),
        (pa.array([5], pa.timestamp("s", "Asia/Tokyo")), "now holds times in a zone other than UTC"),
    ]:
        with pytest.raises(ValueError, match=message):
            seen(fitted, cells)
    with pytest.raises(ValueError, match="cannot resume"):
        estimator.fit(pa.table({"c": [1, 2], "y": [1, 2]}))


def test_what_format_1_stored_keeps_its_codes(tmp_path):
    """Its codes went by first appearance, also for numbers. A checkpoint had only their count and digest."""
    estimator, table = mirror(store=tmp_path, run_id="run"), rows([30, 10], [0, 1])
    estimator.fit(table)
    path = tmp_path / "runs" / "run" / "checkpoint"
    saved = torch.load(path, weights_only=False)
    position = json.loads(saved["roundel"])
    del position["identity"]
    digest = hashlib.sha256(b"['30', '10']").hexdigest()
    encodings = {"columns": ["c", "y"], "categories": {"c": [2, digest]}, "units": {}}
    torch.save(saved | {"roundel": json.dumps(position | {"format": 1, "encodings": encodings})}, path)

    with pytest.raises(ValueError, match=r"cannot resume .* 'c' had other categories"):
        estimator.fit(rows([30, 20], [0, 1]))
    assert loss_of(estimator.fit(table)) == 0
    fitted = estimator.fit(rows([10, 30], [1, 0]))
    assert (loss_of(fitted), seen(fitted, [10, 30])) == (0, [1, 0])

    old = dataclasses.replace(fitted, _metadata={"categories": {"c": [30, 10]}, "units": {}})
    assert seen(old, pa.array([10, 30]).dictionary_encode()) == [1, 0]


def test_a_value_that_is_not_finite_names_its_column():
    with pytest.raises(ValueError, match="column 'c' has an infinite value"):
        mirror(num_proc=2).fit(pa.table({"c": [1.0, -np.inf], "y": [1, 2]}))
    with pytest.raises(roundel.WorkerError, match="column 'c' has NaN"):
        mirror().fit(pa.table({"c": [1.0, np.nan], "y": [1, 2]}))


def test_pandas_columns_may_be_numbered():
    frame = pd.DataFrame(np.array([[9, 1, 1], [9, 2, 2]]))
    fitted = mirror(feature_cols=[1], label_cols=[2]).fit(frame)
    assert (loss_of(fitted), fitted.transform(frame)["2__output"].tolist()) == (0, [1, 2])


def test_a_run_goes_on_with_sparks_plain_strings(spark, tmp_path):
    estimator = mirror(store=tmp_path, run_id="run")
    estimator.fit(pd.DataFrame({"c": pd.Categorical(["a", "b"], ["b", "a"]), "y": [1, 0]}))
    df = spark.createDataFrame([("b", 0), ("a", 1)], "c string, y long")
    fitted = estimator.fit(df)
    assert loss_of(fitted) == 0
    assert [row.y__output for row in fitted.transform(df).collect()] == [0, 1]


def test_the_zone_of_a_spark_session_is_not_lost(spark):
    zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        fitted = mirror().fit(spark.sql("select timestamp_micros(5) as c, 5 as y"))
    finally:
        spark.conf.set("spark.sql.session.timeZone", zone)
    assert seen(fitted, pa.array([7], pa.timestamp("us", "UTC"))) == [7]
    with pytest.raises(ValueError, match="now holds times without a zone"):
        seen(fitted, [dt.datetime(1970, 1, 1, 9)])  # as toPandas() gives them


def test_old_times_are_read_as_spark_wrote_them(spark, tmp_path):
    times = [
        dt.datetime(1, 1, 1),
        dt.datetime(1000, 3, 1, 12),
        dt.datetime(1582, 10, 4),
        dt.datetime(9999, 1, 1),
    ]
    names = [f"spark.sql.parquet.{kind}RebaseModeInWrite" for kind in ("int96", "datetime")]
    for mode in ("LEGACY", "CORRECTED"):
        try:
            for name in names:
                spark.conf.set(name, mode)
            spark.conf.set("spark.sql.session.timeZone", "UTC")
            literals = ", ".join(f"timestamp'{time}'" for time in times)
            df = spark.sql(f"select t, date(t) as d from (select explode(array({literals})) as t)")
            df.write.parquet(str(tmp_path / mode))
        finally:
            for name in (*names, "spark.sql.session.timeZone"):
                spark.conf.unset(name)
        read = roundel.Shard(tmp_path / mode).to_arrow().to_pydict()
        assert read == {"t": times, "d": [time.date() for time in times]}


def test_fit_on_parquet_trains_only_on_committed_rows(spark, tmp_path):
    from roundel.spark.torch import TorchEstimator

    source, sink = tmp_path / "source", tmp_path / "sink"
    source.mkdir()
    pq.write_table(pa.table({"c": [1, 2], "y": [1, 2], "k": [0, 1]}), source / "a.parquet")
    query = (
        spark.readStream.schema("c long, y long, k long").parquet(str(source)).writeStream.partitionBy("k")
    )
    query = query.trigger(availableNow=True).option("checkpointLocation", str(tmp_path / "progress"))
    query.start(str(sink), format="parquet").awaitTermination()
    pq.write_table(pa.table({"c": [1], "y": [100]}), sink / "k=0" / "part-of-a-failed-task.parquet")

    kinds = (roundel.TorchEstimator, TorchEstimator)
    store = LocalStore(tmp_path / "store", train_path=sink, val_path=sink / "k=0")
    for kind in kinds:
        (epoch,) = mirror(kind, store=store, validation=0.5).fit_on_parquet().getHistory()
        assert epoch["train"]["loss"] == epoch["validation"]["loss"] == 0

    shutil.move(sink / "_spark_metadata", sink / "_delta_log")
    for kind in kinds:
        with pytest.raises(ValueError, match="Delta"):
            mirror(kind, store=LocalStore(tmp_path / "store", train_path=sink / "k=1")).fit_on_parquet()
