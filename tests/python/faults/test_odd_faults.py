"""Faults that heartbeats do not show, and slowness that must not be taken for one."""

import os
import signal
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from roundel._comm import state
from roundel._comm.launchers import meeting
from roundel._comm.process_sets import native_of
from support.hosts import bridged_hosts
from support.ranks import run_ranks


@pytest.mark.parametrize("letters", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_cut_between_two_ranks_that_both_reach_rank_0_is_noticed(letters):
    def work(rank, size, hosts):
        def exchange():
            if letters and rank != 0:
                world.send(3 - rank, 0, bytes(1 << 24))
                world.receive(3 - rank, 0).wait()
            hvd.alltoall(np.ones(3 << 20, np.float32))

        world = native_of(hvd.global_process_set)
        exchange()
        if rank != 0:  # each has data in flight, which keeps the kernel's own probes from starting
            other = hosts[3 - rank].address
            hosts[rank].ip(f"neighbour replace {other} lladdr 02:00:00:00:00:99 dev eth0 nud permanent")
        with pytest.raises(hvd.HorovodInternalError, match=r"^rank [12] died or was cut off") as caught:
            while True:
                exchange()
        assert str(caught.value).startswith(f"rank {caught.value.rank} ")

    with bridged_hosts(3) as hosts:
        run_ranks(work, 3, hosts, hosts=hosts, env={"ROUNDEL_TIMEOUT": "3"}, timeout=60)


def test_a_rank_that_reads_nothing_for_long_is_not_taken_for_cut_off():
    def work(rank, size):
        data = np.full(1 << 23, rank, np.float32)
        hvd.barrier()
        time.sleep(7 * rank)
        return hvd.allreduce(data, op=hvd.Sum).min()

    assert run_ranks(work, 2, env={"ROUNDEL_TRANSPORT": "tcp", "ROUNDEL_TIMEOUT": "3"}) == [1, 1]


def test_without_a_driver_a_rank_that_dies_while_others_are_awaited_is_named(tmp_path):
    def work(rank, size):
        state.set_launch(None)
        os.environ["RANK"] = str(rank)
        receive_first = meeting.Channel.receive_first

        def kill_the_first_to_arrive(channel):
            question = receive_first(channel)
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
            return question

        meeting.Channel.receive_first = kill_the_first_to_arrive
        if rank == 1:
            (tmp_path / "pid").write_text(str(os.getpid()))
        with pytest.raises(hvd.HorovodInternalError, match=r"^rank 1 died") as caught:
            hvd.init()
        return caught.value.rank

    place = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29511", "ROUNDEL_SECRET": "s"}
    assert run_ranks(work, 2, env=place, init=False, may_die=[1], timeout=60)[0] == 1
