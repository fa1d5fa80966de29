"""How calls pair up across ranks, and what happens when they do not."""

import concurrent.futures
import re
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from support.ranks import on_ranks, run_ranks

ONE = np.ones(2)


def assert_usable(size):
    assert hvd.allreduce(ONE, op=hvd.Sum).tolist() == [size, size]


def wait_until_ready(handle):
    while not hvd.poll(handle):
        time.sleep(0.001)


@on_ranks(3)
def test_named_calls_match_in_any_order_and_need_no_further_call(rank, size):
    names = np.roll(np.arange(6), rank * 2)
    handles = {name: hvd.allreduce_async(ONE * name, name=f"n{name}", op=hvd.Sum) for name in names}
    for name, handle in handles.items():
        wait_until_ready(handle)
        assert hvd.synchronize(handle)[0] == name * size
    assert_usable(size)


@on_ranks(2)
def test_a_call_that_waits_for_its_match_holds_up_no_other(rank, size):
    early = hvd.allreduce_async(ONE, name="late") if rank == 0 else None
    for _ in range(20):
        assert_usable(size)
    assert early is None or not hvd.poll(early)
    hvd.barrier()
    assert hvd.synchronize(early or hvd.allreduce_async(ONE * 3, name="late"))[0] == 2


@on_ranks(2)
def test_a_name_is_in_flight_until_synchronized_and_only_within_its_kind(rank, size):
    handle = hvd.allreduce_async(ONE, name="x")
    wait_until_ready(handle)
    with pytest.raises(ValueError, match='allreduce "x" is already in flight'):
        hvd.allreduce(ONE, name="x")
    assert len(hvd.allgather(ONE, name="x")) == 4
    assert isinstance(handle, int)
    assert hvd.synchronize(handle)[0] == 1
    assert hvd.synchronize(handle) is None
    assert hvd.synchronize(10**9) is None
    with pytest.raises(ValueError, match="unknown"):
        hvd.poll(handle)
    assert hvd.allreduce(np.ones((3, 1), np.int8), name="x").shape == (3, 1)


@on_ranks(2)
def test_threads_can_share_the_group(rank, size):
    def work(thread):
        return [hvd.allreduce(ONE * (thread + i), name=f"t{thread}", op=hvd.Sum)[0] for i in range(200)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [
            [size * (thread + i) for i in range(200)] for thread in range(4)
        ]


DISAGREEMENTS = {
    'shape in allreduce "g" (ranks 0, 2: [2, 3]; rank 1: [3, 2])': lambda odd: hvd.allreduce(
        np.ones((3, 2) if odd else (2, 3)), name="g"
    ),
    "dtype in allreduce (ranks 0, 2: float32; rank 1: int32)": lambda odd: hvd.allreduce(
        ONE.astype("i4" if odd else "f4")
    ),
    "op in allreduce (ranks 0, 2: Sum; rank 1: Max)": lambda odd: hvd.allreduce(
        ONE, op=hvd.Max if odd else hvd.Sum
    ),
    "prescale factor in allreduce (ranks 0, 2: 1; rank 1: 0.1)": lambda odd: hvd.allreduce(
        ONE, prescale_factor=0.1 if odd else 1
    ),
    "postscale factor in reducescatter (ranks 0, 2: 1; rank 1: 2)": lambda odd: hvd.reducescatter(
        ONE, postscale_factor=1 + odd
    ),
    "root rank in broadcast (ranks 0, 2: 0; rank 1: 1)": lambda odd: hvd.broadcast(ONE, odd),
    "shape in broadcast (ranks 0, 2: [1]; rank 1: [1000001])": lambda odd: hvd.broadcast(
        np.ones(1 + odd * 10**6), 0
    ),
    "shape in allgather (ranks 0, 2: [*, 1]; rank 1: [*, 2])": lambda odd: hvd.allgather(
        np.ones((1, 1 + odd))
    ),
    "dtype in alltoall (ranks 0, 2: int8; rank 1: uint8)": lambda odd: hvd.alltoall(
        np.ones(3, "u1" if odd else "i1")
    ),
    "number of tensors in allreduce (ranks 0, 2: 1; rank 1: 2)": lambda odd: hvd.grouped_allreduce(
        [ONE] * (1 + odd)
    ),
    "shape of tensor 1 in allreduce (ranks 0, 2: [0]; rank 1: [1])": lambda odd: hvd.grouped_allreduce(
        [ONE, ONE[:odd]]
    ),
    "next operation (ranks 0, 2: allreduce; rank 1: barrier)": lambda odd: (
        hvd.barrier() if odd else hvd.allreduce(ONE)
    ),
}


@on_ranks(3)
def test_a_disagreement_shows_each_ranks_value_and_the_job_goes_on(rank, size):
    for message, call in DISAGREEMENTS.items():
        with pytest.raises(hvd.HorovodInternalError) as caught:
            call(rank % 2)
        assert str(caught.value) == f"ranks disagree on the {message}"
        assert caught.value.rank is None
        assert_usable(size)


@pytest.mark.parametrize("count", [10, 20_000, 500_000])
@on_ranks(2, 3)
def test_a_disagreement_leaves_tensors_intact_and_shows_at_the_wait(rank, size, count):
    for extra in ([], [np.ones(3)]):
        tensors = [np.ones(count + rank), *extra]
        handle = hvd.grouped_allreduce_async_(tensors, prescale_factor=2)
        with pytest.raises(hvd.HorovodInternalError, match="shape"):
            hvd.synchronize(handle)
        assert all((tensor == 1).all() for tensor in tensors)


@on_ranks(3)
def test_calls_that_can_never_match_raise_and_the_job_goes_on(rank, size):
    message = 'never match: ranks 0, 2 wait for allreduce; rank 1 waits for allgather "other"'
    with pytest.raises(hvd.HorovodInternalError, match=re.escape(message)):
        hvd.allgather(ONE, name="other") if rank == 1 else hvd.allreduce(ONE)
    assert_usable(size)


@on_ranks(3, init=False)
def test_a_cycle_of_waits_across_process_sets_raises(rank, size):
    pairs = [hvd.ProcessSet([first, (first + 1) % 3]) for first in range(3)]
    hvd.init(process_sets=pairs)
    with pytest.raises(
        hvd.HorovodInternalError, match=r"never match: .*rank 2 waits for barrier among ranks 0, 2"
    ):
        hvd.barrier(pairs[rank])


def dawdle(rank, size, seconds, name):
    if name:  # a pending call that is out of order makes the ranks negotiate
        hvd.allreduce_async(ONE, name=f"pending {rank}")
        hvd.barrier()
    time.sleep(seconds * (rank == 1))
    try:
        return hvd.allreduce(ONE, name=name)[0]
    except hvd.HorovodInternalError as error:
        return str(error), error.rank


@pytest.mark.parametrize("name", [None, "%s%n"])
def test_a_slow_rank_causes_a_warning_and_no_error(capfd, name):
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1", "ROUNDEL_TIMEOUT": "2", "HOROVOD_LOG_HIDE_TIME": "1"}
    assert run_ranks(dawdle, 3, 4.5, name, env=env) == [1] * 3
    label = f'allreduce "{name}"' if name else "allreduce"
    assert re.search(
        f"^roundel: WARNING: stall: .*ranks 0, 2 have waited . s in {label} for rank 1",
        capfd.readouterr().err,
        re.M,
    )


def test_a_stall_warning_gives_each_ranks_own_operation(capfd):
    def work(rank, size):
        time.sleep(4.5 * (rank == 1))
        names = "ab" if rank == 0 else "ba"
        return [hvd.synchronize(h) for h in [hvd.allreduce_async(np.ones(1), name=name) for name in names]]

    run_ranks(work, 3, env={"HOROVOD_STALL_CHECK_TIME_SECONDS": "1"})
    warnings = capfd.readouterr().err
    assert re.search(r'rank 0 has waited \d+ s in allreduce "a" for rank 1', warnings)
    assert re.search(r'rank 2 has waited \d+ s in allreduce "b" for rank 1', warnings)


@pytest.mark.parametrize("quiet", [{"HOROVOD_STALL_CHECK_DISABLE": "1"}, {"HOROVOD_LOG_LEVEL": "ERROR"}])
def test_stall_warnings_can_be_turned_off(capfd, quiet):
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.1", "ROUNDEL_TIMEOUT": "2", **quiet}
    assert run_ranks(dawdle, 2, 1.5, None, env=env) == [1] * 2
    assert capfd.readouterr().err == ""


def test_a_stall_can_be_made_an_error():
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.5", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "1"}
    for message, rank in run_ranks(dawdle, 2, 4, None, env=env):
        assert "for rank 1, which is past HOROVOD_STALL_SHUTDOWN_TIME_SECONDS" in message
        assert rank == 1
