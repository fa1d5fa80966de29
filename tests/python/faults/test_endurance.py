"""Long jobs and wide ones. `make soak` runs the long ones at full length."""

import gc
import os
import random

import psutil
import pytest

import roundel.numpy as hvd
from faults.programs import checked_collective
from roundel._comm import state
from support.ranks import run_ranks

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "tcp"])
MOSTLY_TCP = pytest.mark.parametrize("transport", [pytest.param("shm", marks=pytest.mark.exhaustive), "tcp"])
MOSTLY_SHM = pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.exhaustive)])
COLLECTIVES = int(os.environ.get("SOAK_COLLECTIVES", 3000))
SLACK = 1 << 20  # a byte lost in each of a million calls would show


def resources():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, process.num_threads(), process.num_fds()


def check_flat(repeat, warm_up, count):
    for _ in range(warm_up):
        repeat()
    memory, *counts = resources()
    for _ in range(count):
        repeat()
    memory_after, *counts_after = resources()
    assert counts_after == counts
    assert memory_after - memory < SLACK


@TRANSPORTS
@pytest.mark.timeout(3600)
def test_mixed_collectives_leave_memory_threads_and_descriptors_flat(transport):
    def work(rank, size):
        draw = random.Random(0)
        check_flat(lambda: checked_collective(draw, (1, 7, 1000)), 1000, COLLECTIVES)
        hvd.barrier()

    run_ranks(work, 2, env={"ROUNDEL_TRANSPORT": transport}, timeout=120 + COLLECTIVES / 300)


@MOSTLY_SHM
def test_200_rounds_of_init_and_shutdown_leave_them_flat(transport):
    def work(rank, size):
        def once():
            hvd.init()
            for _ in range(4):
                checked_collective(draw, (1, 1000))
            hvd.shutdown()

        draw = random.Random(0)
        check_flat(once, 30, 200)

    run_ranks(work, 2, env={"ROUNDEL_TRANSPORT": transport}, init=False)


@MOSTLY_TCP
def test_32_ranks_start_reduce_and_stop(transport):
    def work(rank, size):
        draw = random.Random(0)
        for _ in range(40):
            checked_collective(draw, (1, 1000, 9000))
        found = {state.transport(peer) for peer in range(size)}
        hvd.shutdown()
        return found

    assert (
        run_ranks(work, 32, env={"ROUNDEL_TRANSPORT": transport}, timeout=280) == [{"self", transport}] * 32
    )
