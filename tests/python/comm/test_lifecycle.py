"""init, shutdown, ranks and settings."""

import os
import subprocess
import sys
import warnings

import numpy as np
import psutil
import pytest

import roundel.numpy as hvd
from roundel._comm import session
from roundel._comm.launch import Launch
from roundel._comm.settings import Settings
from support.ranks import on_ranks, run_ranks

PLACES = (hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size)


def test_without_a_launcher_or_torch_a_process_is_a_group_of_one():
    program = """
import sys
sys.modules["torch"] = None
import numpy as np, roundel.numpy as hvd
hvd.init()
print(hvd.rank(), hvd.size(), hvd.allreduce(np.arange(3.0)), hvd.allgather_object("a"), hvd.join())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "0 1 [0. 1. 2.] ['a'] 0\n"


@on_ranks(2, init=False)
def test_init_can_be_repeated_and_can_follow_shutdown(rank, size):
    for _ in range(2):
        assert not hvd.is_initialized()
        for question in (*PLACES, hvd.stop_timeline, lambda: hvd.start_timeline("unused")):
            with pytest.raises(ValueError, match="call init"):
                question()
        for collective in (hvd.allreduce, hvd.allgather, hvd.allreduce_async_):
            with pytest.raises(hvd.HorovodInternalError, match="call init"):
                collective(np.ones(1))
        hvd.init()
        hvd.init()
        assert hvd.is_initialized()
        assert [question() for question in PLACES] == [rank, size, rank, size, 0, 1]
        assert hvd.allreduce(np.ones(1), op=hvd.Sum) == size
        hvd.shutdown()
        hvd.shutdown()


@on_ranks(2, init=False)
def test_shutdown_leaves_no_thread_descriptor_or_mapping(rank, size):
    def held():
        me = psutil.Process()
        return me.num_threads(), me.num_fds(), sum("memfd:" in each.path for each in me.memory_maps())

    before = held()
    hvd.init(process_sets="dynamic")
    hvd.synchronize(hvd.allreduce_async(np.ones(1)))
    hvd.allreduce_async(np.ones(1), name=f"never matched {rank}")
    hvd.barrier()
    assert held() != before
    hvd.shutdown()
    assert held() == before


@on_ranks(2)
def test_a_one_host_job_listens_on_loopback_only(rank, size):
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"]


def test_places_follow_the_hosts(hosts):
    def places(rank, size):
        return [question() for question in PLACES[2:]], session.is_homogeneous()

    uneven = run_ranks(places, 5, hosts=[hosts[number] for number in (0, 1, 0, 0, 1)])
    assert [place for place, _ in uneven] == [
        [0, 3, 0, 2],
        [0, 2, 1, 2],
        [1, 3, 0, 2],
        [2, 3, 0, 1],
        [1, 2, 1, 2],
    ]
    assert not any(homogeneous for _, homogeneous in uneven)
    assert run_ranks(places, 2, hosts=hosts[:2]) == [([0, 1, 0, 2], True), ([0, 1, 1, 2], True)]


@on_ranks(5, init=False)
def test_comm_lists_the_ranks_of_a_job(rank, size):
    comm = [2, 0] if rank in (0, 2) else [1, 3]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hvd.init(comm)
    assert hvd.allgather_object(rank) == (comm if rank in comm else [rank])
    assert ["works alone" in str(each.message) for each in caught] == ([] if rank in comm else [True])


@on_ranks(1, init=False)
def test_bad_arguments_to_init_are_named(rank, size):
    class Communicator:
        def Get_rank(self):
            return 0

    with pytest.raises(ValueError, match="does not use MPI: give comm as a list of ranks"):
        hvd.init(Communicator())
    with pytest.raises(ValueError, match="does not use MPI"):
        hvd.ProcessSet(Communicator())
    with pytest.raises(ValueError, match=r"comm needs distinct ranks from 0 to 0, not \[0, 1\]"):
        hvd.init([0, 1])
    with pytest.raises(ValueError, match="process_sets must be"):
        hvd.init(process_sets="static")
    assert not hvd.is_initialized()


@on_ranks(3, init=False, env={"HOROVOD_START_TIMEOUT": "1"})
def test_init_names_the_rank_that_never_came(rank, size):
    if rank != 1:
        with pytest.raises(ValueError, match=r"rank 1 did not call init\(\)") as caught:
            hvd.init()
        assert isinstance(caught.value, hvd.HorovodInternalError)
        assert caught.value.rank == 1


@on_ranks(2)
def test_a_forked_child_knows_its_rank_but_cannot_disturb_the_group(rank, size):
    if (child := os.fork()) == 0:
        try:
            hvd.allreduce(np.ones(1))
        except hvd.HorovodInternalError as error:
            knows = "forked child" in str(error) and hvd.rank() == rank
            hvd.shutdown()
            os._exit(7 if knows else 1)
        os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ROUNDEL_TRANSPORT", "udp"),
        ("ROUNDEL_TIMEOUT", "0"),
        ("ROUNDEL_TIMEOUT", "nan"),
        ("HOROVOD_GLOO_TIMEOUT_SECONDS", "soon"),
        ("HOROVOD_START_TIMEOUT", "-1"),
        ("HOROVOD_STALL_CHECK_TIME_SECONDS", "1m"),
        ("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "30"),
        ("HOROVOD_STALL_CHECK_DISABLE", "maybe"),
        ("HOROVOD_LOG_LEVEL", "loud"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        Settings.read(Launch())


def test_arguments_beat_our_variables_and_ours_beat_horovods(monkeypatch):
    monkeypatch.setenv("HOROVOD_GLOO_IFACE", "a, b")
    monkeypatch.setenv("HOROVOD_GLOO_TIMEOUT_SECONDS", "5")
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "6")

    def read(**arguments):
        settings = Settings.read(Launch(**arguments))
        return settings.interfaces, settings.timeout, settings.start_timeout

    assert read() == (["a", "b"], 5, 6)
    monkeypatch.setenv("ROUNDEL_INTERFACE", "c")
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "7.5")
    assert read() == (["c"], 7.5, 6)
    assert read(interfaces=["d"], start_timeout=8) == (["d"], 7.5, 8)


def test_an_unknown_interface_is_named(hosts):
    def start(rank, size):
        with pytest.raises(ValueError, match="nowhere0"):
            hvd.init()

    run_ranks(start, 2, hosts=hosts[:2], init=False, env={"ROUNDEL_INTERFACE": "nowhere0"})


@on_ranks(2)
def test_init_forms_the_group_again_after_another_rank_shut_down(rank, size):
    if rank == 0:
        with pytest.raises(hvd.HorovodInternalError, match="rank 1 has shut down"):
            hvd.barrier()
    else:
        hvd.shutdown()
    hvd.init()
    assert hvd.allgather_object(rank) == [0, 1]


def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit():
    program = """
import threading, time, numpy as np, roundel.numpy as hvd
hvd.init()
def loop(data=np.ones(1_000_000)):
    try:
        while True:
            hvd.allreduce_(data, prescale_factor=0.5)
    except hvd.HorovodInternalError:
        pass
threading.Thread(target=loop, daemon=True).start()
time.sleep(0.05)
"""
    assert [subprocess.run([sys.executable, "-c", program]).returncode for _ in range(8)] == [0] * 8
