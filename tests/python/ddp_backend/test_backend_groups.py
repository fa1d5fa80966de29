"""Finding the backend, and making and ending its groups."""

import datetime
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import roundel
from roundel import HorovodInternalError
from support.backend import LOOPBACK, on_backend, run_on_backend
from support.ranks import on_ranks, run_ranks

SCRIPT = """
import json, os, sys
import torch, torch.distributed as dist

loaded = sorted(name for name in sys.modules if name.startswith("roundel"))
for _ in range(2):
    dist.init_process_group("roundel")
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total, async_op=True).get_future().wait()
    if dist.get_rank() == 0:
        print(json.dumps([loaded, total.item()]), flush=True)
    if not os.environ.setdefault("AGAIN", ""):
        os.environ["AGAIN"] = "1"
        dist.destroy_process_group()
dist.all_reduce(total, async_op=True)  # and the program ends without destroying its group
"""


def total_of(value, group=None):
    dist.all_reduce(total := torch.tensor([value]), group=group)
    return total.item()


def loopback_store():
    """Left to itself, torch's store listens on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def listening_at():
    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def test_torchrun_finds_the_backend_with_no_import(tmp_path, hosts):
    (script := tmp_path / "program.py").write_text(SCRIPT)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    env = {**os.environ, "HOME": str(tmp_path)}
    env.pop("ROUNDEL_SECRET", None)
    done = subprocess.run(hosts[0].command(*torchrun, script), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (loaded, first), (_, second) = map(json.loads, done.stdout.splitlines())
    assert first == second == 3
    assert set(loaded) <= {"roundel", "roundel._distributed", "roundel._errors", "roundel._lazy"}
    assert (tmp_path / ".roundel" / "secret").exists()


def test_programs_that_never_name_it_are_unaffected():
    program = """import torch.distributed as dist
dist.init_process_group("cpu:gloo", rank=0, world_size=1, store=dist.HashStore())
assert dist.group.WORLD._get_backend_name() == "gloo"
dist.destroy_process_group()"""
    subprocess.run([sys.executable, "-c", program], env={**os.environ, **LOOPBACK}, check=True)


def init_by_url(rank, size, url):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT="29611")
    dist.init_process_group("roundel", url, rank=rank, world_size=size)
    found = dist.get_backend(), dist.get_rank(), dist.get_world_size(), total_of(rank + 1)
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize("url", ["env://", "tcp://127.0.0.1:29612"])
def test_init_methods(url, hosts):
    found = run_ranks(init_by_url, 2, url, init=False, hosts=[hosts[0]] * 2)
    assert found == [("roundel", 0, 2, 3), ("roundel", 1, 2, 3)]


def reuse_a_store(rank, size, port):
    store = dist.TCPStore("127.0.0.1", port)
    if rank == 0:  # what an attempt that failed leaves behind
        with pytest.raises(HorovodInternalError, match=r"rank 1 did not join .* within 0\.2 s"):
            dist.init_process_group("roundel", None, datetime.timedelta(seconds=0.2), size, rank, store)
        dist.distributed_c10d._world.group_count = 0
        store.set("failed", "")
    store.wait(["failed"])
    for attempt in range(3):
        time.sleep(0.1 * (rank == attempt))
        dist.init_process_group("roundel", rank=rank, world_size=size, store=store)
        assert total_of(attempt) == 2 * attempt
        assert listening_at() <= {"127.0.0.1", "::1"}
        dist.destroy_process_group()
    assert not listening_at()


def test_a_store_can_be_used_again_and_one_host_listens_on_loopback():
    store = loopback_store()
    run_ranks(reuse_a_store, 2, store.port, init=False)


def describe_job(rank, size):
    return total_of(rank + 1), dist.group.WORLD._group.hosts


def test_across_hosts(hosts):
    assert run_on_backend(describe_job, 3, hosts=[hosts[0], hosts[1], hosts[0]]) == [(6, [0, 1, 0])] * 3


@on_backend(3)
def test_subgroups(rank, size):
    groups = {members: dist.new_group(list(members)) for members in [(0, 1), (1, 2), (2,), (1, 2)]}
    for members, group in groups.items():
        if rank in members:
            assert total_of(rank, group) == sum(members)
            dist.broadcast(last := torch.tensor([rank]), members[-1], group)
            assert (last.item(), group.rank(), group.name()) == (members[-1], members.index(rank), "roundel")
    if rank == 1:
        dist.send(torch.tensor([5]), 2, groups[1, 2])
    elif rank == 2:
        assert dist.recv(torch.tensor([0]), group=groups[1, 2]) == 1
    if rank != 0:
        local = dist.new_group([1, 2], use_local_synchronization=True)
        assert total_of(1, local) == 2
        dist.destroy_process_group(local)
    assert total_of(1) == 3


@on_backend(2, backend="gloo")
def test_a_group_under_another_backend(rank, size):
    assert total_of(rank + 1, dist.new_group(backend="roundel")) == 3


@on_backend(2)
def test_a_collective_ends_at_the_groups_timeout(rank, size):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 0:
        with pytest.raises(HorovodInternalError, match=r"in barrier for rank 1.*process group's timeout"):
            dist.barrier(group)
    assert total_of(1) == 2


@on_ranks(2, init=False)
def test_a_rank_without_the_secret_stays_out(rank, size, tmp_path):
    from roundel._comm import state

    state.set_launch(None)
    os.environ["ROUNDEL_SECRET"] = f"secret {rank}"
    with pytest.raises(HorovodInternalError, match=["rank 1", "secret"][rank]):
        dist.init_process_group("roundel", f"file://{tmp_path}/s", datetime.timedelta(seconds=3), size, rank)


def test_inside_roundel_run_beside_horovod(tmp_path, monkeypatch):
    def job(path):
        import roundel.torch as hvd

        hvd.init()
        dist.init_process_group("roundel", f"file://{path}", rank=hvd.rank(), world_size=hvd.size())
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        mean = hvd.allreduce(torch.tensor([2.0 * hvd.rank()]))
        work.wait()
        return total.item(), mean.item()

    monkeypatch.setenv("HOME", str(tmp_path))
    assert roundel.run(job, (str(tmp_path / "store"),), num_proc=2) == [(2, 1)] * 2
    assert not (tmp_path / ".roundel").exists()
