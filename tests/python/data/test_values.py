"""A column's type and codes do not depend on which files, partitions or rows were read."""

import datetime as dt
import itertools
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import roundel
from roundel.spark.common.store import LocalStore
from support.shards import as_lists, on_ranks, whole


def values(source, name="c"):
    return roundel.Shard(source).to_arrow()[name].to_pylist()


def encoded(*cells):
    return pa.table({"c": pa.array(cells).dictionary_encode()})


def test_codes_are_sorted_whatever_comes_first():
    for cells in itertools.permutations("abc"):
        expected = ["abc".index(cell) for cell in cells]
        for parts in ([encoded(*cells)], [encoded(cell) for cell in cells]):
            assert whole(parts)["c"].tolist() == expected
        assert (
            whole([pd.DataFrame({"c": pd.Categorical([cell])}) for cell in cells])["c"].tolist() == expected
        )


@pytest.mark.newest
@pytest.mark.parametrize("limit", [None, "1kB"])
def test_polars_sorts_a_category_and_keeps_an_enum(limit):
    import polars as pl

    def codes(kind):
        return whole(roundel.Shard(pl.DataFrame({"c": ["y", "x"] * 500}, {"c": kind}), memory_limit=limit))

    assert codes(pl.Categorical)["c"].tolist() == [1, 0] * 500
    assert codes(pl.Enum(["y", "z", "x"]))["c"].tolist() == [0, 2] * 500


def test_ranks_agree_on_codes():
    def work(rank):
        declared = pd.DataFrame({"c": pd.Categorical(["ab"[rank]], ["z", "b", "a"])})
        plain = pa.table({"c": pa.array(["ba"[rank]]).dictionary_encode()})
        return [roundel.Shard(part).categories("c") for part in (plain, declared)]

    assert on_ranks(2, work) == [[["a", "b"], ["z", "b", "a"]]] * 2


@pytest.mark.parametrize("limit", [None, "1kB"])
def test_a_declared_order_is_kept_by_every_route(tmp_path, limit):
    order, cells = ["low", "unused", "mid", "high"], ["high"] * 500 + ["low", "mid"]
    frame = pd.DataFrame({"c": pd.Categorical(cells, order)})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=100)
    frame.to_feather(tmp_path / "a.feather")
    table = pa.Table.from_pandas(frame)
    for source in (frame, [frame[:9], frame[9:]], table, table.to_reader(), *tmp_path.iterdir()):
        shard = roundel.Shard(source, memory_limit=limit)
        assert shard.categories("c") == order
        assert whole(shard)["c"].tolist() == [order.index(cell) for cell in cells]


def test_bins_keep_their_order():
    frame = pd.DataFrame({"c": pd.cut([50, 1, 7], [0, 5, 10, 100])})
    assert whole(frame)["c"].tolist() == [2, 0, 1]


def test_a_category_of_numbers_gives_codes_only_as_integers():
    frame = pd.DataFrame({"c": pd.Categorical([30, 10], [10, 20, 30])})
    batch = whole(frame, dict.fromkeys("abc", "c"), dtypes={"b": "float32", "c": "int32"})
    assert as_lists(batch) == {"a": [30, 10], "b": [30.0, 10.0], "c": [2, 0]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([1]), pa.array([2.5])),
        (pa.array([-1], pa.int8()), pa.array([2**31], pa.uint32())),
        (pa.array([None]), pa.array([[1.5]])),
        (pa.array([[1]]), pa.array([[2.5]], pa.large_list(pa.float32()))),
        (pa.array([Decimal("1.25")]), pa.array([Decimal("1000.5")])),
        (
            pa.array([dt.datetime(2020, 1, 1)], pa.timestamp("ms")),
            pa.array([dt.datetime(1, 1, 1, 0, 0, 0, 7)]),
        ),
        (pa.array(["b"]).dictionary_encode(), pa.array(["a"])),
        (pa.array([{"n": 1}]), pa.array([{"n": 0.5}])),
    ],
)
def test_files_of_different_types_keep_their_values(tmp_path, first, second):
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for path, array in zip(paths, (first, second), strict=True):
        pq.write_table(pa.table({"c": array}), path)
    assert values(paths) == first.to_pylist() + second.to_pylist()
    assert values(paths[::-1]) == second.to_pylist() + first.to_pylist()


def test_no_value_is_changed_to_fit_another_part():
    naive = dt.datetime(2020, 1, 1)
    for cells in ([2**53 + 1, 0.5], [1, "1"], [naive, naive.replace(tzinfo=dt.timezone.utc)]):
        with pytest.raises(ValueError, match="column 'c' is"):
            whole([pa.table({"c": [cell]}) for cell in cells])


def test_the_first_cell_does_not_decide_what_times_are():
    day, noon = dt.date(2020, 1, 1), dt.datetime(2020, 1, 2, 12)
    assert values(pd.DataFrame({"c": [day, noon]})) == [dt.datetime(2020, 1, 1), noon]
    with pytest.raises(ValueError, match="times beside values of type int"):
        whole({"c": [noon, 5]}, ["c"])


@pytest.mark.parametrize(
    ("names", "first"), [(["1", "2"], 1), (["1", "2.5"], 1.0), (["1", "x"], "1"), (["007", "7"], "007")]
)
def test_a_glob_does_not_change_the_type_of_a_partition(tmp_path, names, first):
    for name in names:
        (tmp_path / f"c={name}").mkdir()
        pq.write_table(pa.table({"id": [0]}), tmp_path / f"c={name}" / "a.parquet")
    for source in (tmp_path, tmp_path / f"c=[{names[0][0]}]*"):
        assert repr(values(source)[0]) == repr(first)


@pytest.mark.oldest  # whose pyarrow writes a negative time of day before 1970
def test_int96_keeps_any_year(tmp_path):
    times = [dt.datetime(1, 1, 1), dt.datetime(1500, 3, 4, 5, 6, 7, 8), dt.datetime(9999, 12, 31), None]
    times += [dt.datetime(year, 6, 1, 12) for year in (1960, 2020, 2544)]
    nested = {"list": [time and [time] for time in times], "s": [{"n": 1, "t": time} for time in times]}
    table = pa.table({"c": times} | nested)
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False, "row_group_size": 4}
    pq.write_table(table, tmp_path / "a.parquet", **options)
    assert roundel.Shard(tmp_path).to_arrow().to_pydict() == table.to_pydict()
    assert roundel.Shard(tmp_path, columns=["s.t"]).to_arrow()["s"].to_pylist()[4]["t"] == times[4]

    counts = [-(10**18) - 384, None, -1, 10**18 + 616, 10**18 + 5]
    pq.write_table(pa.table({"c": pa.array(counts, pa.timestamp("ns"))}), tmp_path / "a.parquet", **options)
    read = roundel.Shard(tmp_path).to_arrow()["c"].cast(pa.int64())
    assert read.to_pylist() == [count and count // 1000 for count in counts]
    viewed = LocalStore(tmp_path).get_parquet_dataset(tmp_path).read()["c"]
    assert viewed[0].as_py().year == 1938
