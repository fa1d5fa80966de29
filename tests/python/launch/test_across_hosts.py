"""Launchers on test hosts, which can reach each other only over a bridge."""

import os
import subprocess
import sys

import pytest

from support.launching import ROUNDEL, outputs, printed, python
from support.sshd import running_on

# Prints its rank, the ranks on its host, every rank's number as gathered, and how it reaches rank 0.
PLACE_PROGRAM = """
import os
from roundel._comm import objects, state
state.init()
ranks = "".join(objects.allgather_object(str(state.rank())))
os.write(1, f"{state.rank()} {state.local_size()} {ranks} {state.transport(0)}\\n".encode())
"""
TWO_AND_ONE = ["0 2 012 self", "1 2 012 shm", "2 1 012 tcp"]


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "90")
    monkeypatch.setenv("ROUNDEL_SECRET", "of this test")


@pytest.fixture(scope="module")
def sshd(hosts, tmp_path_factory):
    with running_on(hosts[1:2], tmp_path_factory.mktemp("sshd")) as server:
        yield server


def launch_from_first_host(hosts, sshd, *flags):
    places = ["-np", 3, "-H", f"{hosts[0].address}:2,{hosts[1].address}:2", *sshd.flags]
    command = hosts[0].command(*ROUNDEL, "run", *places, *flags, *python(PLACE_PROGRAM))
    env = os.environ | {"PATH": sshd.path}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("flags", [[], ["--network-interface", "eth0"]], ids=["found", "chosen"])
def test_roundel_run_reaches_another_host_by_ssh(hosts, sshd, flags):
    done = launch_from_first_host(hosts, sshd, *flags)
    assert sorted(line.partition(":")[2] for line in done.stdout.splitlines()) == TWO_AND_ONE, done.stderr


@pytest.mark.parametrize("first", [0, 1], ids=["the launcher's host", "a remote one"])
def test_torch_meets_on_rank_0s_host_whatever_that_is_called(hosts, sshd, first):
    program = """
        import json, os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(()))
        print(json.dumps([os.environ["MASTER_ADDR"], os.environ["GROUP_RANK"], total.item()]))
        dist.destroy_process_group()
    """
    names = ["localhost", hosts[1].address]
    flags = ["-H", f"{names[first]},{names[1 - first]}", "--network-interface", "eth0", *sshd.flags]
    command = hosts[0].command(*ROUNDEL, "run", "-np", 2, *flags, *python(program))
    done = subprocess.run(
        command, env=os.environ | {"PATH": sshd.path}, capture_output=True, text=True, timeout=200
    )
    assert printed(done) == [[hosts[first].address, group, 2] for group in "01"]


def test_an_interface_that_the_hosts_lack_is_named(hosts, sshd):
    done = launch_from_first_host(hosts, sshd, "--network-interface", "eth7")
    assert done.returncode == 2
    assert "eth7" in done.stderr.splitlines()[-1]


def plain(rank, first):
    return {"RANK": rank, "WORLD_SIZE": "3", "MASTER_ADDR": first, "MASTER_PORT": "29500"}


def srun(rank, first):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}
    nodes = {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": f"{first[:-1]}[1-2]"}
    return {"SLURM_PROCID": rank, **step, **nodes}


def open_mpi(rank, first):
    world = {"RANK": rank, "SIZE": "3", "LOCAL_SIZE": "1" if rank == "2" else "2"}
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in world.items()}
    return {**variables, "PMIX_NAMESPACE": "7", "MASTER_ADDR": first}


@pytest.mark.parametrize("variables", [plain, srun, open_mpi])
def test_ranks_meet_where_their_variables_say(hosts, variables):
    jobs = [
        (hosts[rank // 2].command(*python(PLACE_PROGRAM)), variables(str(rank), hosts[0].address))
        for rank in range(3)
    ]
    assert [line for (line,) in outputs(*jobs)] == TWO_AND_ONE


def test_torchrun_keeps_its_port(hosts):
    def node(number, ranks):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
        flags = [f"--node-rank={number}", f"--nproc-per-node={ranks}", f"--master-addr={hosts[0].address}"]
        return hosts[number].command(*torchrun, *flags, *python(PLACE_PROGRAM)), {}

    assert outputs(node(0, 2), node(1, 1)) == [TWO_AND_ONE[:2], TWO_AND_ONE[2:]]
