"""Dealing rows to virtual workers."""

import collections

import numpy as np
import pyarrow as pa
import pytest

import roundel
from roundel._comm import session
from roundel._data import dealing, lottery
from roundel._data.holdings import Holdings, Move
from roundel._data.loader import rows_of_step
from support.ranks import on_ranks, run_ranks

WORKERS, ROWS = 7, 3000


def table_of(ids):
    """Half of the rows are copies of one."""
    ids = np.where(ids % 2, ids, 0)
    return pa.table(
        {
            "id": ids,
            "text": [f"row {i}" for i in ids],
            "kind": pa.array([f"k{i % 300}" for i in ids]).dictionary_encode(),
            "list": [[1.0 * i] * (i % 3) for i in ids],
        }
    )


def deal(rank, size, limit=None):
    own = np.array_split(np.random.default_rng(size).permutation(ROWS), size + 1)
    pieces = np.array_split(np.concatenate(own[:2]) if rank == 0 else own[rank + 1], 9)
    shard = roundel.Shard(map(table_of, pieces), balance=False, memory_limit=limit)
    return Holdings.of([dealing.deal(shard, WORKERS, ["id", "text", "kind", "list"], 5)], WORKERS)


def rows_by_worker(rank, size, limit, has_ties):
    if has_ties:
        draw = lottery.lots_of
        lottery.lots_of = lambda *args: draw(*args) >> np.uint64(54) << np.uint64(54)
    holdings = deal(rank, size, limit)
    return {worker: holdings.shard(worker, 0).to_arrow().to_pylist() for worker in holdings.pieces}


@pytest.mark.parametrize("has_ties", [False, True])
def test_each_gets_the_same_rows_in_the_same_order_from_any_ranks(has_ties):
    first, *others = (
        collections.ChainMap(*run_ranks(rows_by_worker, size, limit, has_ties))
        for size, limit in [(1, None), (2, "20KB"), (3, None)]
    )
    assert all(other == first for other in others)
    assert [len(first[worker]) for worker in range(WORKERS)] == [429] * 4 + [428] * 3
    rows = [row for own in first.values() for row in own]
    assert sorted(rows, key=str) == sorted(table_of(np.arange(ROWS)).to_pylist(), key=str)
    assert all(150 < sum(row["id"] == 0 for row in own) < 280 for own in first.values())


@on_ranks(2)
def test_a_shard_that_is_moved_arrives_whole(rank, size):
    holdings = deal(rank, size, "20KB")
    holdings.move(session.current().group.world(), [Move(0, 0, 1), Move(1, 0, 1), Move(6, 1, 0)])
    shared = [holdings.shard(worker, 0).to_arrow().to_pylist() for worker in (0, 1, 6)]
    assert roundel.torch.allgather_object(shared) == [shared, shared]


@pytest.mark.parametrize("limit", [None, 4000])
def test_the_rows_of_a_step_are_found_without_taking_it(limit):
    shard = roundel.Shard(pa.table({"id": np.arange(2000)}), memory_limit=limit)
    loader = shard.loader(70, shuffle=True, seed=1, format="numpy")
    for epoch in range(2):
        assert [each["id"].tolist() for each in loader] == [rows_of_step(loader, epoch, i) for i in range(29)]
