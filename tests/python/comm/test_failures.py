"""Ranks that die, freeze, leave or are interrupted."""

import os
import signal
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from roundel._comm.process_sets import native_of
from support.ranks import on_ranks, run_ranks

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "tcp"])


def reduce_until_lost(rank, size, victim, fault):
    data = np.ones(100_000)
    with pytest.raises(hvd.HorovodInternalError) as caught:
        for step in range(10):
            if rank == victim and step == 3:
                fault()
            hvd.allreduce_(data)
    with pytest.raises(hvd.HorovodInternalError):
        hvd.synchronize(hvd.allgather_async(data))
    return caught.value.rank, str(caught.value)


def check_survivors(fault, victim, words, **env):
    results = run_ranks(reduce_until_lost, 4, victim, fault, env=env, may_die=[victim], timeout=30)
    del results[victim]
    assert [rank for rank, _ in results] == [victim] * 3
    assert all(message.startswith(f"rank {victim} {words}") for _, message in results)


@TRANSPORTS
@pytest.mark.parametrize("victim", [0, 2])
def test_every_survivor_names_a_killed_rank_even_if_its_children_live(transport, victim, tmp_path):
    def die_leaving_a_child():
        if os.fork() == 0:
            while not (tmp_path / "done").exists():
                time.sleep(0.05)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        check_survivors(die_leaving_a_child, victim, "died", ROUNDEL_TRANSPORT=transport)
    finally:
        (tmp_path / "done").touch()


@TRANSPORTS
@pytest.mark.parametrize("victim", [0, 2])
def test_every_survivor_names_a_frozen_rank(transport, victim):
    def freeze():
        os.kill(os.getpid(), signal.SIGSTOP)

    check_survivors(freeze, victim, "is frozen", ROUNDEL_TRANSPORT=transport, ROUNDEL_TIMEOUT="1.5")


@TRANSPORTS
@pytest.mark.parametrize("victim", [0, 2])
def test_every_survivor_names_a_rank_that_shut_down(transport, victim):
    check_survivors(hvd.shutdown, victim, "has shut down", ROUNDEL_TRANSPORT=transport)


@TRANSPORTS
def test_the_others_finish_what_a_rank_finished_before_it_left(transport):
    def work(rank, size):
        return hvd.broadcast(np.full(20_000, rank), 0).sum() + hvd.allgather(np.ones(rank)).sum()

    for _ in range(5):
        assert run_ranks(work, 4, env={"ROUNDEL_TRANSPORT": transport}) == [6] * 4


@on_ranks(2)
def test_a_handle_from_before_shutdown_raises(rank, size):
    handle = hvd.allreduce_async(np.ones(1), name=str(rank))
    hvd.barrier()
    hvd.shutdown()
    assert hvd.poll(handle)
    with pytest.raises(hvd.HorovodInternalError, match="shut down"):
        hvd.synchronize(handle)


def ring_soon(handler):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_tells_the_others(rank, size, background):
    if rank == 0:
        ring_soon(signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            if background:
                handle = hvd.allreduce_async(np.ones(1))
                time.sleep(0.05)
                hvd.synchronize(handle)
            hvd.barrier()
    else:
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 gave up .* interrupted"):
            # A receive waits without taking part in rank 0's collective.
            native_of(hvd.global_process_set).receive(0, 0).wait()


@on_ranks(2)
def test_a_signal_handler_may_shut_down_but_not_start_a_collective(rank, size):
    refusals = []

    def handler(*_):
        try:
            hvd.barrier()
        except hvd.HorovodInternalError as error:
            refusals.append(str(error))
        hvd.shutdown()

    if rank == 0:
        ring_soon(handler)
        with pytest.raises(hvd.HorovodInternalError, match="shut down"):
            hvd.barrier()
        assert ["signal handler" in refusal for refusal in refusals] == [True]
    else:
        time.sleep(1)
