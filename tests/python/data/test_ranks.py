"""The promises that span ranks, on real processes."""

import csv
import io
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import roundel
from roundel import Shard
from roundel._data.split import split_shard
from support.shards import error_of, flat, ids_by_batch, ids_of, numbered, on_ranks

# Each case has the sizes of every rank's chunks.
PARTITIONS = {
    1: [[[25]], [[1]], [[0, 7, 0, 30]]],
    2: [[[30, 10], [40]], [[25], []], [[], [1]], [[4], [4, 4, 3]], [[4, 4, 3], [4]], [[3], [2000]]],
    3: [[[], [1000, 1], []], [[1], [], [1]], [[90], [5], [0]], [[9], [8], [8]], [[500], [1], [400, 9]]],
}


def rows_of(case, rank):
    start = sum(flat(case[:rank]))
    return numbered(start, start + sum(case[rank]), case[rank]) if case[rank] else None


@pytest.mark.parametrize(("size", "transport"), [(1, ""), (2, ""), (3, ""), (3, "tcp")])
def test_every_row_once_in_equal_steps(monkeypatch, size, transport):
    if transport:
        monkeypatch.setenv("ROUNDEL_TRANSPORT", transport)
    runs = [
        (case, balance, limit)
        for case in PARTITIONS[size]
        for balance in (True, False)
        for limit in (None, 999)
    ]

    def work(rank):
        results = []
        for case, balance, limit in runs:
            shard = Shard(rows_of(case, rank), balance, limit)
            loader = shard.loader(8, shuffle=True, format="numpy")
            assert all(batch["x"].shape == (len(batch["id"]), 3) for batch in loader)
            assert all((batch["x"] == batch["id"][:, None]).all() for batch in loader)
            mine, everyone = (rows.tolist() for rows in loader.rows_by_step())
            results.append(
                (shard.num_rows, shard.total_rows, len(loader), ids_by_batch(loader), mine, everyone)
            )
        return results

    for (case, balance, _), by_rank in zip(runs, zip(*on_ranks(size, work), strict=True), strict=True):
        counts, totals, lengths, batches, mine, everyone = zip(*by_rank, strict=True)
        total, steps = sum(flat(case)), math.ceil(max(counts) / 8)
        sizes = [list(map(len, epoch)) for epoch in batches]
        assert sorted(flat(flat(batches))) == list(range(total))
        assert set(totals) == {total}
        assert set(lengths) == set(map(len, batches)) == {steps}
        assert max(flat(sizes)) <= 8
        assert list(mine) == sizes
        assert list(everyone) == [np.sum(sizes, axis=0).tolist()] * size
        assert max(counts) - min(counts) <= 1 if balance else list(counts) == list(map(sum, case))
        for rank, epoch in enumerate(batches):  # Only surplus rows move.
            start, had = sum(flat(case[:rank])), sum(case[rank])
            assert sum(start <= id < start + had for id in flat(epoch)) == min(had, counts[rank])


def test_ranks_with_equal_rows_take_equal_batches_however_they_are_chunked():
    # https://github.com/ray-project/ray/issues/66085
    def work(rank):
        loader = Shard(rows_of([[30, 10], [40]], rank)).loader(8, shuffle=True, format="numpy")
        return list(map(len, ids_by_batch(loader)))

    assert on_ranks(2, work) == [[8] * 5] * 2


def test_one_chunk_is_split_by_rows():
    # https://github.com/horovod/horovod/issues/3266
    def counts(rows):
        return roundel.run_on_dataframe(lambda shard: shard.num_rows, numbered(0, rows), num_proc=2)

    assert counts(25) == [13, 12]
    assert counts(1) == [1, 0]
    with pytest.raises(ValueError, match="zero rows"):
        counts(0)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_validation_is_neither_padded_nor_cut(size):
    # https://github.com/pytorch/pytorch/issues/25162
    def work(shard):
        return flat(batch["loss"].tolist() for batch in shard.loader(2, format="numpy"))

    losses = flat(roundel.run_on_dataframe(work, {"loss": [0, 0, 0, 0, 10.0]}, num_proc=size))
    assert (len(losses), np.mean(losses)) == (5, 2.0)


def test_a_rank_without_validation_rows_takes_part_with_empty_batches():
    # https://github.com/dmlc/xgboost/issues/8221
    def work(shard):
        training, validation = split_shard(shard, column="held")
        loader = validation.loader(2, ["x"], format="numpy")
        transformed = validation.loader(2, format="numpy", row_transform=lambda row: {"x": row["x"][:2]})
        assert [batch["x"].shape for batch in transformed] == [(validation.num_rows, 2)]
        return training.num_rows, [(batch["x"].shape, batch["x"].sum()) for batch in loader]

    table = numbered(0, 4).append_column("held", [[False, False, False, True]])
    assert roundel.run_on_dataframe(work, table, num_proc=2) == [(2, [((0, 3), 0)]), (1, [((1, 3), 9)])]


def test_a_fraction_holds_out_the_same_rows_at_any_rank_count():
    def work(shard):
        return [ids_of(side.loader(64, format="numpy")) for side in split_shard(shard, fraction=0.2, seed=5)]

    training, validation = work(Shard(numbered(0, 1000)))
    assert len(validation) == 200
    assert sorted(training + validation) == list(range(1000))
    by_rank = roundel.run_on_dataframe(work, numbered(0, 1000), num_proc=3, memory_limit=2000)
    assert sorted(flat(held for _, held in by_rank)) == validation


def test_a_seed_repeats_the_batches_and_drop_last_follows_the_smallest_shard():
    def work(rank):
        def epoch(limit):
            shard = Shard(rows_of([[700, 3], [50]], rank), memory_limit=limit)
            return ids_by_batch(shard.loader(16, shuffle=True, seed=1, format="numpy"))

        assert epoch(None) == epoch(None) != epoch(999) == epoch(999)
        shard = Shard(rows_of([[10], [25]], rank), balance=False)
        state = shard.loader(4, shuffle=True, format="numpy").state_dict()
        return list(map(len, ids_by_batch(shard.loader(4, drop_last=True, format="numpy")))), state

    first, second = on_ranks(2, work)
    assert first == second
    assert first[0] == [4, 4]


def test_ranks_agree_on_codes_shapes_and_types():
    def work(rank):
        words = [["b", "a", "b", "d"], ["c", "a"]][rank]
        table = pa.table(
            {
                "word": words,
                "code": pa.array(words).dictionary_encode(),
                "list": [[1] * (rank + 1)] * len(words),
                "late": [None, 7][rank : rank + 1] * len(words),
            }
        )
        shard = Shard(table)
        (batch,) = shard.loader(3, format="numpy", fill_null=0, transform=dict)
        assert [shard.categories("code")[code] for code in batch["code"]] == batch["word"]
        return shard.categories("code"), batch["list_lengths"].tolist(), batch["late"].dtype

    assert on_ranks(2, work) == [(list("abcd"), [1, 1, 1], np.int64), (list("abcd"), [2, 2, 1], np.int64)]


def test_an_error_on_one_rank_is_raised_on_all_and_the_group_goes_on():
    def broken(rank):
        yield numbered(0, 1)
        if rank == 1:
            raise ValueError("the source broke")

    def work(rank):
        with_null = Shard(pa.table({"a": [1, None][rank : rank + 1] * 2}), balance=False)
        return [
            error_of(Shard, None),
            error_of(Shard, broken(rank)),
            error_of(Shard, pa.table({"a": [[1], ["x"]][rank]})),
            error_of(Shard, numbered(0, 2), balance=rank == 0),
            error_of(Shard, numbered(0, 2), memory_limit=[None, "lots"][rank]),
            error_of(with_null.loader, 1, format="numpy"),
            str(Shard(numbered(0, 2)).total_rows),
        ]

    expected = [
        "zero rows",
        "the source broke (on rank 1)",
        "'a' is int64 in rank 0 but string in rank 1",
        "balance must be the same on every rank",
        "memory_limit must be",
        "column 'a' has 2 nulls",
        "4",
    ]
    for messages in on_ranks(2, work):
        assert [part in message for part, message in zip(expected, messages, strict=True)] == [True] * 7, (
            messages
        )


def test_ranks_divide_the_files_that_they_share(tmp_path):
    def save_csv(name, rows):
        text = io.StringIO()
        csv.writer(text).writerows([("id", "text"), *rows])
        (tmp_path / name).write_text(text.getvalue())

    table = numbered(0, 900)
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=400)
    with pa.ipc.new_file(tmp_path / "t.arrow", table.schema) as writer:
        writer.write_table(table, 100)
    save_csv("plain.csv", [(i, 0.5 if i == 899 else i) for i in range(900)])
    save_csv("lines.csv", [(i, "1,x\n" * 50) for i in range(900)])
    (tmp_path / "wide.csv").write_bytes((tmp_path / "plain.csv").read_text().encode("utf-16"))
    save_csv("bad.csv", [(i, "a", "b") if i == 800 else (i, "a") for i in range(900)])
    for rank in range(3):
        save_csv(f"own{rank}.csv", [(300 * rank + i, "a") for i in range(300)])
    names = ["t.parquet", "t.arrow", "plain.csv", "lines.csv", "wide.csv", "own{}.csv"]

    def work(rank):
        shards = [Shard(tmp_path / name.format(rank), balance=False) for name in names]
        assert shards[2].schema.field("text").type == pa.float64()
        assert "bad.csv: line 802 has 3 values" in error_of(Shard, tmp_path / "bad.csv")
        mixed = Shard(tmp_path / "t.parquet" if rank else numbered(900, 905))
        assert mixed.total_rows == 905
        return [shard.to_arrow()["id"].to_pylist() for shard in shards]

    for name, parts in zip(names, zip(*on_ranks(3, work), strict=True), strict=True):
        assert flat(parts) == list(range(900)), name
        assert name in ("lines.csv", "wide.csv") or min(map(len, parts)) > 250, name
