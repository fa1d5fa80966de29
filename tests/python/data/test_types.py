"""The table of column types, nulls, and conversions that must be exact."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from roundel import Shard
from roundel._data.convert import to_arrays
from roundel._data.encoding import CATEGORIES, Encoding
from support.shards import as_lists, whole

pytestmark = pytest.mark.oldest

VECTOR = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, entries):
    return {"type": 0, "size": size, "indices": list(entries), "values": list(entries.values())}


def one(array, **options):
    return whole(pa.table({"c": array}), **options)


@pytest.mark.parametrize("dtype", [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)])
def test_integers_keep_their_type_and_range(dtype):
    values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    np.testing.assert_array_equal(one(values)["c"], values, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_keep_their_type_and_special_values(dtype):
    values = np.array([0.1, -np.inf, np.nan, np.finfo(dtype).max], dtype)
    np.testing.assert_array_equal(one(pa.array(values))["c"], values, strict=True)


@pytest.mark.parametrize(
    ("array", "dtype", "expected"),
    [
        (pa.array([True, False] * 5)[3:6], "bool", [False, True, False]),
        (pa.array([Decimal("1.25"), Decimal("-0.10")]), "float64", [1.25, -0.1]),
        (pa.array([Decimal("1.5")], pa.decimal256(50, 2)), "float64", [1.5]),
        (pa.array([Decimal(2**53 + 1)], pa.decimal128(38, 0)), "int64", [2**53 + 1]),
        (pa.array([dt.date(1970, 1, 3)]), "int32", [2]),
        (pa.array([dt.date(1970, 1, 2)], pa.date64()), "int64", [86_400_000]),
        (pa.array([dt.datetime(1970, 1, 1, 0, 0, 2)], pa.timestamp("ms")), "int64", [2000]),
        (pa.array([5], pa.timestamp("ns", "Asia/Tokyo")), "int64", [5]),
        (pa.array([dt.timedelta(seconds=-3)], pa.duration("s")), "int64", [-3]),
        (pa.array([dt.time(0, 1)], pa.time32("s")), "int32", [60]),
        (pa.array(["b", "a", "b"]).dictionary_encode(), "int64", [1, 0, 1]),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)), "int16", [[1, 2], [3, 4]]),
        (pa.array([[1, 2], [3, 4]], pa.large_list(pa.uint8())), "uint8", [[1, 2], [3, 4]]),
        (pa.array([[[1], [2]], [[3], [4]]]), "int64", [[[1], [2]], [[3], [4]]]),
        (pa.array([[], []], pa.list_(pa.float32())), "float32", [[], []]),
        (pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8]), "int64", [7, 7, 8]),
        (
            pa.array([dense(1, 2, 3), sparse(3, {2: 5}), sparse(3, {})], VECTOR),
            "float64",
            [[1, 2, 3], [0, 0, 5], [0] * 3],
        ),
    ],
    ids=lambda value: str(value.type) if isinstance(value, pa.Array) else "",
)
def test_the_table_of_types(array, dtype, expected):
    values = one(array)["c"]
    assert (values.dtype.name, values.tolist()) == (dtype, expected)


@pytest.mark.newest
def test_list_views():
    values = one(pa.array([[1, 2], [3, 4]], pa.list_view(pa.int8())).take([1, 0]))["c"]
    assert (values.dtype.name, values.tolist()) == ("int8", [[3, 4], [1, 2]])


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_tensors_have_their_logical_shape(permutation):
    stored = np.arange(72).reshape(3, 2, 3, 4)
    type = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    tensors = pa.ExtensionArray.from_storage(type, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    expected = [tensor.transpose(permutation or [0, 1, 2]) for tensor in stored[1:]]
    np.testing.assert_array_equal(one(tensors[1:])["c"], expected, strict=True)


def test_struct_fields_are_chosen_by_name_or_laid_side_by_side():
    table = pa.table({"s": [{"a": 1, "in": {"b": 2.5, "v": [3, 4]}, "text": "no"}]})
    assert as_lists(whole(table, ["s.a", "s.in"])) == {"s.a": [1], "s.in": [[2.5, 3, 4]]}
    with pytest.raises(ValueError, match=r"did you mean 's\.in\.b'"):
        whole(table, ["s.in.bb"])


def test_numpy_arrays_in_pandas_cells_keep_shape_and_dtype():
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    batch = whole(pd.DataFrame({"image": list(images), "ragged": [np.ones(1, "f"), np.ones(2, "f")]}))
    np.testing.assert_array_equal(batch["image"], images, strict=True)
    np.testing.assert_array_equal(batch["ragged"], np.array([[1, 0], [1, 1]], "f"), strict=True)


def test_wide_sparse_vectors_stay_sparse_until_gathered():
    rows = [sparse(1_000_000, {row: row + 1.0, 999_999: -1.0}) for row in range(500)]
    loader = Shard(pa.table({"v": pa.array(rows, VECTOR), "id": range(500)})).loader(
        4, {"x": ["id", "v", "id"]}, shuffle=True, format="numpy"
    )
    assert loader._rows.cost < 100_000
    for row in next(iter(loader))["x"]:
        assert (row[int(row[0]) + 1], row[-2], row[-1], row[1:-1].sum()) == (row[0] + 1, -1, row[0], row[0])


def test_a_variable_dimension_is_padded_and_has_lengths():
    # https://github.com/uber/petastorm/issues/774
    cells = [np.full((k, 5), k, "f") for k in (2, 0, 3)]
    for data in (pd.DataFrame({"boxes": cells}), pa.table({"boxes": [cell.tolist() for cell in cells]})):
        batch = whole(data, pad={"boxes": -1})
        assert batch["boxes_lengths"].tolist() == [2, 0, 3]
        assert batch["boxes"].tolist() == [[[v] * 5 for v in row] for row in ([2, 2, -1], [-1] * 3, [3] * 3)]
        with pytest.raises(ValueError, match="'boxes' has rows of different lengths, 0 and 3"):
            whole(data, {"x": ["boxes"]})


def test_each_ragged_level_has_its_lengths():
    assert as_lists(one([[[1], [2, 3]], [[4, 5, 6]]])) == {
        "c": [[[1, 0, 0], [2, 3, 0]], [[4, 5, 6], [0, 0, 0]]],
        "c_lengths": [2, 1],
        "c_lengths_2": [[1, 2], [3, 0]],
    }


def test_padding_goes_to_the_longest_row_of_each_batch():
    loader = Shard(pa.table({"c": [[1], [2], [3, 4, 5], [6]]})).loader(2)
    assert [tuple(batch["c"].shape) for batch in loader] == [(2, 1), (2, 3)]
    assert as_lists(one([[1], [2]], pad={"c": 0})) == {"c": [[1], [2]], "c_lengths": [1, 1]}
    with pytest.raises(ValueError, match="'c_lengths', which is taken"):
        whole(pa.table({"c": [[1], []], "c_lengths": [0, 0]}))


def test_nullability_flags_do_not_matter():
    # https://github.com/mosaicml/streaming/issues/870
    def part(nullable):
        type = pa.list_(pa.field("element", pa.float64(), nullable))
        return pa.table([[[1, 2, 3]] * 2], schema=pa.schema([pa.field("c", type, nullable)]))

    assert whole([part(False), part(True)])["c"].tolist() == [[1, 2, 3]] * 4


def test_a_null_integer_is_an_error_or_filled_and_the_rest_stay_exact():
    # https://github.com/uber/petastorm/issues/333
    values = [1, None, 2**53 + 1]
    for data in (pa.table({"n": values}), pd.DataFrame({"n": pd.array(values, "Int64")})):
        with pytest.raises(ValueError, match="column 'n' has 1 null"):
            whole(data)
        np.testing.assert_array_equal(whole(data, fill_null=-1)["n"], [1, -1, 2**53 + 1], strict=True)
        assert next(Shard(data).iter_pandas())["n"][2] == 2**53 + 1


def test_nulls_are_counted_and_filled_at_every_level():
    table = pa.table(
        {"fixed": [[1, None], None], "s": [None, {"a": 1}], "v": pa.array([None, dense(1)], VECTOR)}
    )
    with pytest.raises(ValueError, match="column 'fixed' has 2 nulls"):
        whole(table)
    assert as_lists(whole(table, fill_null=9)) == {"fixed": [[1, 9], [9, 9]], "s": [9, 1], "v": [[9], [1]]}
    assert one([[1], None, [2, None]], fill_null=9)["c"].tolist() == [[1, 0], [0, 0], [2, 9]]


def test_fill_null_goes_by_column_and_in_the_column_s_own_terms():
    table = pa.table(
        {
            "day": [None, dt.date(1970, 1, 2)],
            "kind": pa.array([None, "b"]).dictionary_encode(),
            "n": [None, 1],
        }
    )
    fills = {"day": dt.date(1970, 1, 5), "kind": "b"}
    assert as_lists(whole(table, fill_null=fills | {"n": 0})) == {"day": [4, 1], "kind": [0, 0], "n": [0, 1]}
    with pytest.raises(ValueError, match="column 'n' has 1 null"):
        whole(table, fill_null=fills)
    with pytest.raises(ValueError, match=r"fill_null for column 'n' has the value 0\.5"):
        whole(table, ["n"], fill_null=0.5)


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        ([2**24 + 1], "float32", "the integer 16777217"),
        ([257], "bfloat16", "the integer 257"),
        ([300], "uint8", "the value 300"),
        ([-1], "uint64", "the value -1"),
        ([0.5], "int64", r"the value 0\.5"),
        ([float("nan")], "int32", "the value nan"),
        ([2.0**63], "int64", "the value"),
        ([2], "bool", "the value 2"),
        ([1e300], "float32", "too large for float32"),
    ],
)
def test_a_conversion_that_would_change_a_value_is_refused(values, dtype, message):
    with pytest.raises(ValueError, match=f"column 'c' .*{message}"):
        Shard(pa.table({"c": values})).loader(1, dtypes={"c": dtype})


def test_the_common_type_must_hold_the_integers_too():
    assert one([2**40], dtypes={"c": "float32"})["c"].tolist() == [2**40]
    with pytest.raises(ValueError, match=f"'n' has the integer {2**53 + 1}"):
        whole(pa.table({"n": [2**53 + 1], "f": [0.5]}), {"x": ["n", "f"]})


def test_codes_agree_between_chunks_with_different_dictionaries():
    chunks = [pa.array(words).dictionary_encode() for words in (["b", "a"], ["c", "a", "b"])]
    shard = Shard(pa.table({"c": pa.chunked_array(chunks)}))
    assert [shard.categories("c")[code] for code in whole(shard)["c"]] == list("bacab")
    assert shard.to_arrow()["c"].to_pylist() == list("bacab")


def test_pandas_categories_keep_their_codes():
    frame = pd.DataFrame({"c": pd.Categorical(["low", "high"], ["high", "unused", "low"])})
    assert whole(frame)["c"].tolist() == frame["c"].cat.codes.tolist()


def coded(categories):
    return Encoding(dict.fromkeys(categories, CATEGORIES), {k: pa.array(v) for k, v in categories.items()})


def test_later_data_takes_the_codes_of_training():
    table = pa.table({"c": pa.array(["a", "b"]).dictionary_encode()})
    assert to_arrays(table, ["c"], encoding=coded({"c": ["z", "b", "a"]}))["c"].tolist() == [2, 1]
    with pytest.raises(ValueError, match="column 'c' has the category 'a', which was not there in training"):
        to_arrays(table, ["c"], encoding=coded({"c": ["b"]}))


def test_the_plain_values_of_categories_take_those_codes_too():
    table = pa.table({"n": pa.array([30, 10], pa.int32()), "s": ["a", "z"]})
    known = {"n": [10, 20, 30], "s": ["z", "a"]}
    assert as_lists(to_arrays(table, ["n", "s"], encoding=coded(known))) == {"n": [2, 0], "s": [1, 0]}
    with pytest.raises(ValueError, match="column 'n' has the category 30, which was not there"):
        to_arrays(table, ["n"], encoding=coded({"n": [10]}))
    with pytest.raises(ValueError, match="column 's' had categories of int64 in training, but is now string"):
        to_arrays(table, ["s"], encoding=coded({"s": [10]}))


def test_a_category_that_is_a_number_can_fill_nulls():
    frame = pd.DataFrame({"c": pd.Categorical([10, 20, None])})
    assert whole(frame, fill_null=20)["c"].tolist() == [10, 20, 20]
    assert whole(frame, fill_null=20, dtypes={"c": "int64"})["c"].tolist() == [0, 1, 1]
    assert whole(frame, fill_null=2, dtypes={"c": "int64"})["c"].tolist() == [0, 1, 2]


def test_a_date_can_fill_timestamps_and_a_duration_cannot():
    table = pa.table({"t": pa.array([5, None], pa.timestamp("s"))})
    assert whole(table, fill_null=dt.date(1970, 1, 2))["t"].tolist() == [5, 86400]
    with pytest.raises(ValueError, match="fill_null for column 't' must be a timestamp"):
        whole(table, fill_null=dt.timedelta(1))


def test_the_order_of_columns_never_follows_a_set():
    data = {name: [1] for name in "abcdefgh"}
    assert list(whole(data, set(data))) == list(data)
    with pytest.raises(TypeError, match="order differs from rank to rank"):
        whole(data, {"x": set(data)})


def _bad_offsets():
    offsets = pa.py_buffer(np.array([0, 2, 1], np.int32))
    return pa.Array.from_buffers(pa.list_(pa.int64()), 2, [None, offsets], children=[pa.array([1, 2])])


def _nested(depth):
    array = pa.array([1, 2])
    for _ in range(depth):
        array = pa.FixedSizeListArray.from_arrays(array, 1)
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pa.array(["a", "b"]), "holds strings"),
        (lambda: pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())), "a batch cannot hold"),
        (lambda: pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval()), "a batch cannot hold"),
        (lambda: pa.array([Decimal(10**30)] * 2), "cannot be read"),
        (_bad_offsets, "is not valid Arrow data"),
        (lambda: pa.DictionaryArray.from_arrays([0, 5], ["a"], safe=False), "is not valid Arrow data"),
        (lambda: pa.array([sparse(3, {3: 1.0})] * 2, VECTOR), "size 3 has index 3"),
        (lambda: pa.array([dense(1), dense(1, 2)], VECTOR), "different lengths, 1 and 2"),
        (lambda: pa.array([sparse(2**31 - 1, {})] * 2, VECTOR), "the limit is 1,073,741,824"),
        (lambda: _nested(17), "nested more than 16 levels"),
    ],
)
def test_a_column_that_cannot_be_used_is_an_error_only_when_chosen(make, message):
    batch = pa.RecordBatch.from_pydict({"good": [1, 2], "bad": make()})
    shard = Shard(pa.RecordBatchReader.from_stream(batch))
    assert whole(shard, ["good"])["good"].tolist() == [1, 2]
    with pytest.raises(ValueError, match=f"'bad'.*{message}"):
        whole(shard)


def test_the_deepest_nesting_allowed_works():
    assert one(_nested(16))["c"].shape == (2, *[1] * 16)


def test_a_name_used_twice_is_an_error_only_when_chosen():
    shard = Shard(pa.table([[1], [2], [3]], ["a", "a", "b"]))
    assert whole(shard, ["b"])["b"].tolist() == [3]
    with pytest.raises(ValueError, match="'a' is the name of 2 columns"):
        whole(shard, ["a"])
