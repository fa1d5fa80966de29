"""Freezes that no peer reports, which the driver must notice, and pauses that it must not take for one."""

import ctypes
import os
import signal
import subprocess
import time

import psutil
import pytest

import roundel
import roundel.numpy as hvd
from roundel._comm.launchers.pulse import start_pulse
from roundel._job.output import Output
from roundel._job.supervisor import Supervisor
from support.hosts import bridged_hosts
from support.launching import python, roundel_run
from support.ranks import run_ranks
from support.watching import announce, announced, wait_for_end, wait_until

SILENT = r"stopped responding to the driver\. It is frozen or cut off: no heartbeat"
PAST_THE_LIMIT = 4  # seconds, when ROUNDEL_TIMEOUT is 1

exhaustive = pytest.mark.exhaustive


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def compute():
    time.sleep(600)


@pytest.mark.parametrize(
    ("in_group", "fates", "named"),
    [
        pytest.param(True, [freeze], "0", id="alone"),
        pytest.param(True, [freeze, freeze], "[01]", id="all", marks=exhaustive),
        pytest.param(True, [compute, freeze], "1", id="the-peer-is-in-no-call", marks=exhaustive),
        pytest.param(False, [hvd.init, freeze], "1", id="before-init", marks=exhaustive),
    ],
)
def test_the_driver_names_a_frozen_rank_and_ends_it(tmp_path, monkeypatch, in_group, fates, named):
    def work():
        if in_group:
            hvd.init()
        announce(tmp_path)
        announced(tmp_path, size)
        fates[int(os.environ["HOROVOD_RANK"])]()

    size = len(fates)
    monkeypatch.setenv("ROUNDEL_TIMEOUT", str(size))
    with pytest.raises(roundel.WorkerError, match=f"^rank {named} {SILENT}") as raised:
        roundel.run(work, num_proc=size)
    assert raised.value._was_lost
    wait_for_end(announced(tmp_path, size))


@exhaustive
def test_the_command_names_a_lone_frozen_rank_under_a_shell():
    program = "import os, signal, roundel.numpy as hvd; hvd.init(); os.kill(os.getpid(), signal.SIGSTOP)"
    done = roundel_run("-np", 1, "--gloo-timeout-seconds", 1, "sh", "-c", '"$@"; :', "sh", *python(program))
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("roundel run: rank 0 stopped responding to the driver")


@exhaustive
def test_a_command_may_go_on_after_its_program_has_ended():
    program, script = "import roundel.numpy as hvd; hvd.init()", f'"$@" && sleep {PAST_THE_LIMIT}'
    done = roundel_run("-np", 1, "--gloo-timeout-seconds", 1, "sh", "-c", script, "sh", *python(program))
    assert done.returncode == 0, done.stderr


@exhaustive
def test_a_rank_that_holds_the_gil_is_not_frozen(monkeypatch):
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "1")
    assert roundel.run(lambda: ctypes.PyDLL(None).sleep(PAST_THE_LIMIT)) == [0]


@exhaustive
def test_a_job_that_is_suspended_with_its_driver_carries_on(tmp_path):
    program = """
        import os, pathlib, time, roundel, roundel.numpy as hvd
        def work():
            hvd.init()
            pathlib.Path(f"{os.getpid()}.pid").touch()
            while not os.path.exists("resumed"):
                time.sleep(0.05)
            hvd.barrier()
        roundel.run(work, num_proc=2)
    """
    with subprocess.Popen(python(program), cwd=tmp_path, env=os.environ | {"ROUNDEL_TIMEOUT": "2"}) as driver:
        try:
            announced(tmp_path, 2)
            family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            for act, seconds in ((psutil.Process.suspend, 6), (psutil.Process.resume, 1)):
                for process in family:
                    act(process)
                time.sleep(seconds)
        finally:
            (tmp_path / "resumed").touch()
    assert driver.returncode == 0


def test_a_pulse_leaves_no_thread_or_descriptor():
    def work(rank, size):
        def held():
            return psutil.Process().num_threads(), psutil.Process().num_fds()

        supervisor = Supervisor(1, Output(1), loopback_only=True)
        before = held()
        for _ in range(20):
            start_pulse(supervisor.relay.address, supervisor.relay.secret, 0).close()
        wait_until(lambda: held() == before)
        assert supervisor.inbox.is_empty()

    run_ranks(work, 1, init=False)


@exhaustive
def test_a_cut_counts_only_for_a_job_that_needs_the_route(tmp_path):
    def work(rank, size, cut):
        note = tmp_path / "driver"
        if rank == 1:
            wait_until(lambda: note.exists() and note.read_text())
            driver = note.read_text().split()
            assert all([start_pulse(*driver, 0, survives_cut=True), start_pulse(*driver, 1)])
            subprocess.run(cut, check=True)
            return
        supervisor = Supervisor(2, Output(2), loopback_only=False)
        note.write_text(f"{supervisor.relay.address} {supervisor.relay.secret}")
        message = supervisor.inbox.get(60)
        assert (message.kind, message["rank"]) == ("silent", 1)
        assert supervisor.inbox.get(2) is None

    with bridged_hosts(2) as hosts:
        run_ranks(work, 2, hosts[1].cut_command(), hosts=hosts, env={"ROUNDEL_TIMEOUT": "4"}, init=False)
