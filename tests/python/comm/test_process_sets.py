"""Collectives among some of the ranks."""

import copy
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from support.ranks import on_ranks


@on_ranks(4, init=False)
def test_overlapping_sets_work_side_by_side(rank, size):
    sets = [hvd.ProcessSet(ranks) for ranks in ([3, 1], [0, 1, 2], [2])]
    assert [(each.process_set_id, each.size(), each.rank(), each.mpi_comm) for each in sets] == [
        (None,) * 4
    ] * 3
    hvd.init(process_sets=sets)
    assert [(each.process_set_id, each.ranks, each.size()) for each in (hvd.global_process_set, *sets)] == [
        (0, [0, 1, 2, 3], 4),
        (1, [1, 3], 2),
        (2, [0, 1, 2], 3),
        (3, [2], 1),
    ]
    mine = [each for each in sets if each.included()]
    assert mine == [each for each in sets if rank in each.ranks]
    value = np.array([float(rank)])
    handles = [hvd.allreduce_async(value, name="x", process_set=each) for each in mine]
    for each, handle in zip(mine, handles, strict=True):
        assert hvd.synchronize(handle) == np.mean(each.ranks)
        assert each.ranks[each.rank()] == rank
        assert hvd.allgather(value, process_set=each).tolist() == each.ranks
        assert hvd.broadcast(value, each.ranks[-1], process_set=each) == each.ranks[-1]
        assert hvd.broadcast_object(rank, each.ranks[-1], process_set=each) == each.ranks[-1]
        assert hvd.alltoall(value.repeat(each.size()), process_set=each).tolist() == each.ranks
        assert hvd.reducescatter(value.repeat(each.size()), op=hvd.Sum, process_set=each) == sum(each.ranks)
        hvd.barrier(each)
    assert hvd.allreduce(value, op=hvd.Sum) == 6, "unnamed calls are counted for each set"


@on_ranks(3, init=False)
def test_misuse_of_a_set_raises_on_that_rank_only(rank, size):
    pair = hvd.ProcessSet([0, 2])
    hvd.init(process_sets=[pair])
    if rank == 1:
        for call in (
            pair.rank,
            lambda: hvd.allreduce(np.ones(1), process_set=pair),
            lambda: hvd.barrier(pair),
        ):
            with pytest.raises(ValueError, match="rank 1 is not a member"):
                call()
    if rank == 0:
        with pytest.raises(ValueError, match="root rank 1 is not in the process set, which has ranks 0, 2"):
            hvd.broadcast(np.ones(1), 1, process_set=pair)
        with pytest.raises(NotImplementedError, match="global process set"):
            hvd.allreduce(np.ones(1), op=hvd.Adasum, process_set=pair)
        with pytest.raises(ValueError, match="not registered"):
            hvd.allgather(np.ones(1), process_set=hvd.ProcessSet([0]))
        for call in (hvd.add_process_set, hvd.remove_process_set):
            with pytest.raises(ValueError, match="HOROVOD_DYNAMIC_PROCESS_SETS"):
                call(pair)
    if rank != 1:
        assert hvd.allreduce(np.ones(1), op=hvd.Sum, process_set=pair) == 2


@on_ranks(3, env={"HOROVOD_DYNAMIC_PROCESS_SETS": "1"})
def test_sets_can_be_added_and_removed(rank, size):
    for _ in range(3):
        pair = hvd.add_process_set([1, 2])
        single = hvd.ProcessSet([0])
        assert hvd.add_process_set(single) is single
        assert (pair.process_set_id, single.process_set_id) == (1, 2)
        for duplicate in ([2, 1], [0, 1, 2]):
            with pytest.raises(ValueError, match="exists already"):
                hvd.add_process_set(duplicate)
        assert hvd.allgather(np.array([rank]), process_set=pair if rank else single).tolist() == (
            [1, 2] if rank else [0]
        )
        stale = copy.copy(pair)
        assert [hvd.remove_process_set(each) for each in (pair, single, pair, hvd.global_process_set)] == [
            True,
            True,
            False,
            False,
        ]
        assert pair.process_set_id is None
        for removed in (pair, stale):
            with pytest.raises(ValueError, match="removed"):
                hvd.barrier(removed)


@on_ranks(2, init=False)
def test_bad_sets_are_refused_on_every_rank(rank, size):
    with pytest.raises(ValueError, match=r"two sets of ranks \[0, 1\]"):
        hvd.init(process_sets=[hvd.ProcessSet([0, 1]), hvd.ProcessSet([1, 0])])
    with pytest.raises(ValueError, match=r"rank 0: init\(\[\[0\]\]\); rank 1: init\(\[\[1\]\]\)"):
        hvd.init(process_sets=[hvd.ProcessSet([rank])])
    assert not hvd.is_initialized()
    hvd.init(process_sets="dynamic")
    for ranks in ([], [0, 0], [0, 2], [-1]):
        with pytest.raises(ValueError, match="distinct ranks from 0 to 1"):
            hvd.add_process_set(ranks)
    with pytest.raises(ValueError, match="ranks disagree on a process set"):
        hvd.add_process_set([rank])
    assert hvd.add_process_set([1]).process_set_id == 1


@on_ranks(2)
def test_a_repeated_init_registers_its_sets(rank, size):
    first, again = hvd.ProcessSet([1]), hvd.ProcessSet([1])
    hvd.init(process_sets=[first])
    hvd.init(process_sets=[hvd.global_process_set, again])
    assert first.process_set_id == again.process_set_id == 1
    hvd.shutdown()
    assert first.process_set_id is again.process_set_id is None


@on_ranks(3, init=False)
def test_a_set_finishes_its_work_after_an_outsider_has_left(rank, size):
    pair = hvd.ProcessSet([1, 2])
    hvd.init(process_sets=[pair])
    if rank != 0:
        time.sleep(0.2 * rank)
        assert hvd.allreduce(np.ones(1), op=hvd.Sum, process_set=pair) == 2


def test_the_global_set_travels_to_workers_as_itself():
    assert pickle.loads(pickle.dumps(hvd.global_process_set)) is hvd.global_process_set
    assert pickle.loads(pickle.dumps(hvd.ProcessSet([1, 0]))).ranks == [0, 1]


def test_cloudpickle_sends_a_set_and_a_store_without_copying_their_classes():
    program = """
import cloudpickle, roundel.numpy as hvd
from roundel._fit.stores.run_folder import as_store
for sent in (hvd.ProcessSet([0]), as_store("folder")):
    assert b"_make_skeleton_class" not in cloudpickle.dumps(sent), sent
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
