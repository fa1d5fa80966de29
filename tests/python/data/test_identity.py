"""Rows are known by their values: fingerprints, and the rows that a split holds out."""

import datetime
import math
import random
import struct
import tracemalloc
from collections import Counter
from decimal import Decimal
from itertools import groupby

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash

from roundel import Shard
from roundel._data.identity import fingerprint, leaves_to_hash, placement
from roundel._data.lottery import Lottery
from roundel._data.split import split_shard
from support.shards import error_of, flat, on_ranks

pytestmark = pytest.mark.oldest

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


# The documented form, for Python's values. A time is a NumPy one.


def tagged(tag, low=0):
    return struct.pack("<Q", tag << 48 | low)


def digest(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


def words(value):
    if value is None or value != value:
        return tagged(0x7FF8)
    if isinstance(value, np.datetime64 | np.timedelta64):
        tick = int(np.timedelta64(1, np.datetime_data(value.dtype)[0]) // np.timedelta64(1, "ns"))
        seconds, nanoseconds = divmod(int(value.astype(np.int64)) * tick, 10**9)
        return tagged(0x7FFA, nanoseconds) + struct.pack("<q", seconds)
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return tagged(0x7FFB, len(data)) + digest(data)
    if isinstance(value, list):
        runs = [(zero, list(run)) for zero, run in groupby(map(words, value), lambda item: item == bytes(8))]
        items = b"".join(tagged(0x7FFD, len(run)) if zero else b"".join(run) for zero, run in runs)
        return tagged(0x7FFC, len(value)) + digest(items)
    if float(value) == value:
        return struct.pack("<d", value or 0)
    return tagged(0x7FF9, value < 0) + struct.pack("<Q", abs(value))


def hash_of(row):
    return digest(b"".join(map(words, row)))


def fingerprint_of(rows):
    return len(rows), f"{sum(int.from_bytes(hash_of(row), 'little') for row in rows) % 2**128:032x}"


def held_out_of(rows, count, seed):
    lots = [
        (xxhash.xxh3_64_intdigest(hash_of(row) + struct.pack("<Q", copy), seed), row)
        for row, copies in Counter(rows).items()
        for copy in range(copies)
    ]
    return Counter(row for _, row in sorted(lots)[:count])


def rows_of(shard, columns):
    table = shard.to_arrow()
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


def typed(values, *types):
    return [pa.array(values, type) for type in types]


def tensors(values, shape, **options):
    type = pa.fixed_shape_tensor(pa.int16(), shape, **options)
    return pa.ExtensionArray.from_storage(type, pa.array(values, type.storage_type))


def decimals(text, precision, scale):
    return pa.array([None if n == "-" else Decimal(n) for n in text.split()], pa.decimal128(precision, scale))


NEWER_TYPES = hasattr(pa, "string_view")
INSTANTS = [np.datetime64("1969-12-31T23:59:59.250"), np.datetime64("2024-02-29T12:00:00.001"), None]
DAYS = [np.datetime64("1492-10-12"), np.datetime64("1970-01-01"), np.datetime64("9999-12-31")]
DATES = [day.item() for day in DAYS]
MILLISECONDS = pa.array([-750, 1709208000001, None], pa.timestamp("ms"))
MATRICES = [[[1, 0, 0], [0, 0, 6]], None, [[0, 0, 0], [0, 0, 0]]]

# Values, and columns that all hold them.
SAME_VALUES = {
    "flags": (
        [1, 0, None],
        [
            *typed([1, 0, None], "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
            *typed([1.0, -0.0, math.nan], "float32", "float64"),
            pa.array(np.array([1, -0.0, np.nan], np.float16)),
            pa.array([True, False, None]),
            decimals("1.00 0.00 -", 5, 2),
            decimals("1 0 -", 38, 0),
            pa.DictionaryArray.from_arrays([2, 0, 1], [0, None, 1]),
            pa.DictionaryArray.from_arrays([0, 1, None], [True, False]),
            pd.Series([1, 0, None], dtype="Int64"),
            pd.Series([1.0, 0.0, None], dtype="category"),
        ],
    ),
    "nulls": ([None, None], [pa.nulls(2), *typed([None, None], "string", "int8", pa.list_(pa.int8()))]),
    "fractions": (
        [0.07, -1234.56, 5e-12],
        [
            pa.array([0.07, -1234.56, 5e-12]),
            decimals("0.07 -1234.56 5e-12", 16, 12),
            decimals("0.07 -1234.56 5e-12", 38, 30),
            decimals("0.07 -1234.56 5e-12", 38, 18).cast(pa.decimal256(60, 18)),
        ],
    ),
    "widened": (
        [13421773 / 2**27, math.inf, -math.inf],
        typed([13421773 / 2**27, math.inf, -math.inf], "float32", "float64"),
    ),
    "large floats": ([2**60, -(2**63)], [pa.array([2**60, -(2**63)]), pa.array([2.0**60, -(2.0**63)], "f4")]),
    "large integers": (
        [2**53 + 1, -(2**53) - 1, 2**63 - 1],
        [
            pa.array([2**53 + 1, -(2**53) - 1, 2**63 - 1]),
            decimals(f"{2**53 + 1} {-(2**53) - 1} {2**63 - 1}", 20, 0),
        ],
    ),
    "unsigned": ([2**64 - 1, 2**63], typed([2**64 - 1, 2**63], "uint64")),
    "text": (
        ["", "née", None, "x" * 500],
        [
            *typed(["", "née", None, "x" * 500], "string", "large_string", *["string_view"] * NEWER_TYPES),
            *typed([b"", "née".encode(), None, b"x" * 500], "binary", "large_binary"),
            pa.DictionaryArray.from_arrays([3, 1, None, 0], ["x" * 500, "née", "unused", ""]),
            pd.Series(["", "née", None, "x" * 500], dtype="category"),
        ],
    ),
    "bytes": (
        [b"ab", b"\0\0"],
        [
            *typed([b"ab", b"\0\0"], pa.binary(2)),
            pa.array([b"ab", b"\0\0"], pa.binary(2)).dictionary_encode(),
        ],
    ),
    "instants": (
        INSTANTS,
        [
            MILLISECONDS,
            MILLISECONDS.cast(pa.timestamp("ns")),
            MILLISECONDS.cast(pa.timestamp("us", "UTC")).cast(pa.timestamp("us", "+05:30")),
            MILLISECONDS.dictionary_encode(),
        ],
    ),
    "days": (DAYS, [*typed(DATES, pa.date32(), pa.date64()), pa.array(DATES).cast(pa.timestamp("s"))]),
    "durations": (
        [np.timedelta64(3, "s"), np.timedelta64(0, "s")],
        [
            *typed([datetime.timedelta(0, 3), datetime.timedelta()], pa.duration("s"), pa.duration("ns")),
            *typed([datetime.time(0, 0, 3), datetime.time()], pa.time32("ms"), pa.time64("us")),
        ],
    ),
    "vectors": (
        [[0, 0, 7, 0], [1, 0, 0, None], None, [0, 0, 0, 0]],
        [
            *typed(
                [[0, 0, 7, 0], [1, 0, 0, None], None, [0, 0, 0, 0]],
                pa.list_(pa.int8()),
                pa.large_list(pa.float32()),
                pa.list_(pa.uint64(), 4),
                pa.list_(pa.decimal128(4, 1)),
                *([pa.list_view(pa.int64())] if NEWER_TYPES else []),
            ),
            pa.array(
                [(1, None, None, [0, 0, 7, 0]), (0, 4, [0, 3], [1, math.nan]), None, (0, 4, [], [])], VECTOR
            ),
            pa.array(
                [(0, 4, [2, 1, 2], [5, -0.0, 7]), (0, 4, [3, 0], [None, 1]), None, (0, 4, [3], [0])], VECTOR
            ),
        ],
    ),
    "matrices": (
        MATRICES,
        [
            *typed(MATRICES, pa.list_(pa.list_(pa.float64())), pa.large_list(pa.list_(pa.int32(), 3))),
            tensors([[1, 0, 0, 0, 0, 6], None, [0] * 6], [2, 3]),
            tensors([[1, 0, 0, 0, 0, 6], None, [0] * 6], [3, 2], permutation=[1, 0]),
            pd.Series([matrix and np.array(matrix, np.float32) for matrix in MATRICES], dtype=object),
        ],
    ),
    "words": (
        [["a", None, ""], [], ["b"]],
        [
            pa.array([["a", None, ""], [], ["b"]]),
            pa.ListArray.from_arrays([0, 3, 3, 4], pa.array(["a", None, "", "b"]).dictionary_encode()),
        ],
    ),
}


@pytest.mark.parametrize("kind", SAME_VALUES)
def test_a_hash_follows_from_the_values_whatever_their_type(kind):
    values, columns = SAME_VALUES[kind]
    rows = [(value, index) for index, value in enumerate(values)]
    for column in columns:
        make = pd.DataFrame if isinstance(column, pd.Series) else pa.table
        table = make({"index": np.arange(len(values)), "value": column})
        for start in (0, 1):
            shard = Shard(table[start:])
            assert fingerprint(shard, ["value", "index"]) == fingerprint_of(rows[start:]), shard.schema


def test_the_hashes_that_checkpoints_record_never_change():
    row = (1, 0.5, -(2**53) - 1, None, "text", [[0, 0, 3], []], np.datetime64("1969-12-31T23:59:59.250"))
    shard = Shard(
        {str(place): np.array([value]) if place == 6 else [value] for place, value in enumerate(row)}
    )
    assert (
        fingerprint(shard, list("0123456"))
        == fingerprint_of([row])
        == (1, "d0febf1c6f9b049818e2c6d6e23c4ee0")
    )


def test_other_rows_have_other_hashes():
    cells = [
        *([value] for value in (0, None, "", [], [0], [None], [[]], [[0]], [0, 0], [[0], [0]], [[0, 0]])),
        *([value] for value in (1, "1", [49], [1], [1, 0], [0, 1], 2**53, 2**53 + 1, -(2**53) - 1, 0.1)),
        [np.float32(0.1)],
        [datetime.datetime(1970, 1, 1)],
        [datetime.datetime(1970, 1, 1, 0, 0, 1)],
        *([0, 0], [0, 1], [1, 0], [1, None], [None, 1], ["ab", ""], ["a", "b"], [[1, 2], []], [[1], [2]]),
    ]
    tables = [pa.table({str(place): [value] for place, value in enumerate(row)}) for row in cells]
    assert len({fingerprint(Shard(table), table.column_names) for table in tables}) == len(cells)


def test_only_the_chosen_columns_count_in_the_order_given():
    expected = fingerprint_of([(1, "a", 5), (None, None, 6)])
    plain = Shard(pa.table({"z": [5, 6], "other": [8, 9], "y": ["a", None], "x": [1, None]}))
    nested = Shard(pa.table({"n": [5, 6], "s": [{"p": 1, "q": "a"}, None]}))
    assert fingerprint(plain, ["x", "y", "z"]) == expected != fingerprint(plain, ["z", "y", "x"])
    assert fingerprint(nested, ["s", "n"]) == fingerprint(nested, ["s.p", "s.q", "n"]) == expected


def test_a_column_that_no_loader_reads_is_refused_by_name():
    pairs = pa.array([[("a", 1)]] * 2, pa.map_(pa.string(), pa.int8()))
    shard = Shard(pa.table({"pairs": pairs, "huge": decimals(f"1 {2**70}", 38, 0), "x": [1, 2]}))
    for name in ("pairs", "huge", "absent"):
        assert f"column {name!r}" in error_of(fingerprint, shard, ["x", name])
    assert [side.num_rows for side in split_shard(shard, fraction=0.5)] == [1, 1]


def test_a_sparse_vector_is_never_made_dense():
    size = 2**31 - 1
    shard = Shard(pa.table({"v": pa.array([(0, size, [5], [2.0])] * 1000, VECTOR)}))
    row = digest(tagged(0x7FFC, size) + digest(tagged(0x7FFD, 5) + words(2) + tagged(0x7FFD, size - 6)))
    assert fingerprint(shard, ["v"]) == (1000, f"{1000 * int.from_bytes(row, 'little') % 2**128:032x}")


def tables_with_copies():
    rng = random.Random(0)
    return [
        ([(i, "a") for i in range(3000)], 0.2),
        ([(7, "same")] * 3000, 0.25),
        ([(int(rng.paretovariate(0.4)) % 1000, rng.choice("ab")) for _ in range(20_000)], 0.5),
        ([(i % 1500, "b") for i in range(3000)], 0.999),
        ([(1, "a"), (1, "a")], 0.01),
    ]


def table_of(rows, rng):
    """The rows in chunks, with types and an order of columns that vary."""
    if not rows:
        return None
    columns = [("n", pa.array([n for n, _ in rows])), ("s", pa.array([s for _, s in rows]))]
    table = pa.table(dict(rng.sample([*columns, ("other", [rng.random() for _ in rows])], 3)))
    return table.to_batches(rng.choice([97, 5000]))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_same_rows_are_held_out_however_they_are_divided(size):
    runs = [(*case, seed, limit) for case in tables_with_copies() for seed, limit in enumerate((None, 2000))]

    def work(rank):
        rng, results = random.Random(size), []
        for rows, fraction, seed, limit in runs:
            rows = rng.sample(rows, len(rows))
            cuts = [0, *sorted(rng.choice([0, rng.randrange(len(rows))]) for _ in range(size - 1)), len(rows)]
            own = table_of(rows[cuts[rank] : cuts[rank + 1]], random.Random(rank))
            shard = Shard(own, balance=False, memory_limit=limit)
            sides = split_shard(shard, fraction=fraction, seed=seed, columns=["s", "n"])
            results.append((fingerprint(shard, ["s", "n"]), *(rows_of(side, "sn") for side in sides)))
        return results

    by_rank = on_ranks(size, work) if size > 1 else [work(0)]
    for (rows, fraction, seed, _), results in zip(runs, zip(*by_rank, strict=True), strict=True):
        rows = [row[::-1] for row in rows]
        prints, training, validation = zip(*results, strict=True)
        assert set(prints) == {fingerprint_of(rows)}
        assert Counter(flat(validation)) == held_out_of(rows, max(round(len(rows) * fraction), 1), seed)
        assert Counter(flat(training + validation)) == Counter(rows)


def test_copies_of_a_row_are_drawn_one_by_one():
    shard = Shard({"x": np.arange(40_000) % 4})
    counts = np.bincount(split_shard(shard, fraction=0.25, seed=-3)[1].to_arrow()["x"])
    assert counts.sum() == 10_000
    assert np.abs(counts - 2500).max() < 150  # four standard deviations


@pytest.mark.parametrize("distinct", [1, 10**6])
def test_a_draw_stays_within_the_memory_limit(distinct):
    limit = 4 << 20  # The hashes alone take four times as much.
    contents = Shard({"x": (np.arange(10**6) % distinct).astype(np.int32)}, memory_limit=limit)._contents
    tracemalloc.start()
    try:
        lottery = Lottery(contents)
        contents.peers.run(lottery.draw(leaves_to_hash(contents, ["x"]), 0, 1234))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit
    assert lottery.winners(0, 10**6).sum() == 1234


@pytest.mark.parametrize(
    "flags",
    [
        pa.array([False, True, False, True]),
        pa.array([0, 2**64 - 1, 0, 1], pa.uint64()),
        pa.array([-0.0, 1e-300, 0, math.inf]),
        pa.array(np.array([0, 0.5, 0, 1], np.float16)),
        decimals("0 0.01 0.00 3", 5, 2),
        pa.DictionaryArray.from_arrays([1, 0, 1, 0], [1, 0, -1]),
        pa.DictionaryArray.from_arrays([1, 0, 1, 0], [True, False]),
    ],
    ids=lambda flags: str(flags.type),
)
def test_a_validation_column_counts_by_value(flags):
    shard = Shard(
        pa.table({"id": [0, 1, 2, 3], "held": flags, "s": pa.StructArray.from_arrays([flags], "f")})
    )
    for column in ("held", "s.f"):
        assert [side.to_arrow()["id"].to_pylist() for side in split_shard(shard, column=column)] == [
            [0, 2],
            [1, 3],
        ]


ODD_FLAGS = [
    (pa.array([0, 1, 0, None]), "has a null"),
    (pa.array([False, True, False, None]), "has a null"),
    (pa.nulls(4), "has a null"),
    (pa.array([0, 1, 0, math.nan]), "has a NaN"),
    (pa.array([0, 1, 0, -1]), "has the negative value -1"),
    (pa.array([0, 1, 0, -0.5]), "has the negative value -0.5"),
    (pa.DictionaryArray.from_arrays([0, 1, 0, 2], [0, 1, -2]), "has the negative value -2"),
    (pa.DictionaryArray.from_arrays([0, 1, 0, 2], [0, 1, None]), "has a null"),
    (pa.array(["no", "yes", "no", "yes"]).dictionary_encode(), "must hold booleans or numbers, not string"),
    (pa.array([0, 1, 0, 1], pa.timestamp("s")), "must hold booleans or numbers, not timestamp"),
    (pa.array([[0], [1], [0], [1]]), "must hold booleans or numbers, not lists"),
]


def test_an_odd_flag_on_one_rank_is_refused_on_all():
    def work(rank):
        shards = (Shard(pa.table({"held": flags.slice(2 * rank, 2)})) for flags, _ in ODD_FLAGS)
        return [error_of(split_shard, shard, column="held") for shard in shards]

    for messages in on_ranks(2, work):
        for message, (_, cause) in zip(messages, ODD_FLAGS, strict=True):
            assert f"the validation column 'held' {cause}" in message


def test_a_placement_tells_every_other_order_and_division_of_the_rows():
    divisions = [([1, 2], [3, 4]), ([2, 1], [3, 4]), ([3, 4], [1, 2]), ([1, 2, 3], [4]), ([1, 2, 3, 4], [])]

    def work(rank):
        def of(rows, type, chunk):
            return placement(Shard(pa.table({"x": pa.array(rows, type)}).to_batches(chunk), False), ["x"])

        return [(of(rows[rank], "int8", 1), of(rows[rank], "float64", 9)) for rows in divisions]

    first, second = on_ranks(2, work)
    assert first == second
    assert all(small == large for small, large in first)
    assert len(set(first)) == len(divisions)
