"""Inputs that stand for far more than they take, and others that once took quadratic time or the stack."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from roundel import Shard
from roundel._data import sources, spill
from roundel._data.admit import admit_in_slices
from support.shards import whole

LIMIT = 1 << 20
TEXTS = ["short", None] * 2000 + ["x" * 2000, "y" * 2000] * 2000


@pytest.mark.parametrize("column", [TEXTS, [[text, "z"] for text in TEXTS], [{"a": text} for text in TEXTS]])
def test_repeated_text_in_parquet_is_decoded_in_pieces(tmp_path, column):
    pq.write_table(table := pa.table({"doc": column, "id": range(len(column))}), tmp_path / "t.parquet")
    part = sources.open_part(tmp_path / "t.parquet")
    assert Shard(part, memory_limit=LIMIT).to_arrow().equals(table)
    assert max(batch.nbytes for batch in part.batches(LIMIT, LIMIT // 32)) < LIMIT // 16


def test_runs_are_decoded_in_pieces():
    runs = pa.RunEndEncodedArray.from_arrays([4000, 8000], ["a", "x" * 2000])
    pieces = list(admit_in_slices(pa.record_batch([runs], ["doc"]), 1 << 16))
    assert max(piece.nbytes for piece in pieces) < 1 << 17
    assert pa.Table.from_batches(pieces)["doc"].to_pylist() == ["a"] * 4000 + ["x" * 2000] * 4000


def test_the_driver_keeps_half_the_limit_in_memory_and_the_rest_on_disk():
    table = pa.table({"x": np.arange(2_000_000)})
    (part,) = sources.split(table.to_reader(10_000), 1, memory_limit=LIMIT)
    in_memory, on_disk = part._files
    assert in_memory.size < LIMIT * 0.51 and on_disk.size > table.nbytes - LIMIT
    assert Shard(part).to_arrow().equals(table)


@pytest.mark.parametrize("shared", [True, False], ids=["one dictionary", "one for each batch"])
def test_many_categories_keep_their_codes_when_they_spill(shared):
    words = np.array([f"v{i:05}" for i in range(40_000)])[
        order := np.random.default_rng(0).permutation(40_000)
    ]
    data = pd.DataFrame({"id": pd.Categorical(words)})
    if not shared:
        data = [pa.table({"id": pa.array(part).dictionary_encode()}) for part in np.split(words, 100)]
    assert (whole(Shard(data, memory_limit="100kB"))["id"] == order).all()


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_any_depth_of_nesting_is_refused(wrap):
    value = 1.0
    for _ in range(20_000):
        value = wrap(value)
    with pytest.raises(ValueError, match=r"'x'.*nested more than 16 levels"):
        Shard({"x": [wrap(1.0), value]})


def test_rows_do_not_spill_to_memory(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    monkeypatch.delenv("SPARK_LOCAL_DIRS", raising=False)
    assert spill._spill_folder() == "/var/tmp"
