"""Ranks that run out of work before the others."""

import time

import numpy as np
import pytest

import roundel.numpy as hvd
from roundel._comm import state
from support.ranks import on_ranks


@on_ranks(1, 3)
def test_join_gives_the_last_rank_and_realigns_unnamed_calls(rank, size):
    for last in range(size):
        steps = 5 if rank == last else rank
        sums = [hvd.allreduce(np.ones(1), op=hvd.Sum)[0] for _ in range(steps)]
        assert sums == [sum(other == last or other > step for other in range(size)) for step in range(steps)]
        assert hvd.join() == last


@pytest.mark.parametrize("count", [3, 100_000])
@on_ranks(3)
def test_a_joined_rank_changes_no_result_but_counts_in_an_average(rank, size, count):
    if rank != 0:
        for dtype in ("f2", "f4", "i8"):
            mine = np.full(count, 3 * rank, dtype)
            for op, expected in {hvd.Sum: 9, hvd.Average: 3, hvd.Min: 3, hvd.Product: 18}.items():
                assert (hvd.allreduce(mine, op=op) == expected).all()
            assert (hvd.allreduce(-mine, op=hvd.Max) == -3).all()
            assert (hvd.allreduce(mine, op=hvd.Product, prescale_factor=2) == 72).all()
            assert [each[0] for each in hvd.grouped_allreduce([mine, mine[:1]], op=hvd.Sum)] == [9, 9]
            assert hvd.allgather(mine).tolist() == [3] * count + [6] * count
            assert (hvd.broadcast(mine, 2) == 6).all()
        assert hvd.allgather_object(rank) == [1, 2]
        assert hvd.broadcast_object(str(rank) * count, 1) == "1" * count
        hvd.barrier()
    assert hvd.join(-1) != 0


@on_ranks(2)
def test_calls_that_need_a_joined_ranks_data_raise(rank, size):
    if rank == 1:
        with pytest.raises(hvd.HorovodInternalError, match="its root, rank 0, has joined"):
            hvd.broadcast(np.ones(2), 0)
        for collective in (hvd.alltoall, hvd.reducescatter):
            with pytest.raises(hvd.HorovodInternalError, match="but rank 0 has joined"):
                collective(np.ones(2))
    assert hvd.join() == 1
    assert hvd.broadcast(np.full(1, rank), 0) == 0


@on_ranks(2)
def test_what_a_rank_started_before_joining_still_counts(rank, size):
    time.sleep(0.1 * rank)
    handle = hvd.allreduce_async(np.full(1, rank + 1), name="shared", op=hvd.Sum)
    own = hvd.allreduce_async(np.full(1, 5), name=f"only {rank}", op=hvd.Sum)
    hvd.join()
    assert hvd.poll(handle)
    assert (hvd.synchronize(handle), hvd.synchronize(own)) == (3, 5)


@on_ranks(3)
def test_a_finished_rank_counts_as_joined_until_all_have_finished(rank, size):
    for _ in range(2 * (rank != 0)):
        assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 2
        hvd.join()
    assert state.finish() is None
    assert not hvd.is_initialized()


@on_ranks(2)
def test_finishing_beside_a_rank_that_shut_down_is_no_failure(rank, size):
    if rank == 1:
        hvd.shutdown()
    assert state.finish() is None
