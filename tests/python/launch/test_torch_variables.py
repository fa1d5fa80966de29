"""Local launchers tell `torch.distributed` of the other ranks."""

import os
import socket

import pyarrow as pa
import pytest

import roundel
from roundel._job.environment import rank_variables
from roundel._job.ports import reserved_port
from support import forked_workers, torch_launch
from support.engine_contract import sum_ranks
from support.launching import SHOW_ENVIRONMENT, SUM_PROGRAM, free_port, printed, python, roundel_run


@pytest.fixture(autouse=True)
def under_torchrun(monkeypatch):
    forked_workers.use(monkeypatch)
    for name, value in torch_launch.STALE.items():
        monkeypatch.setenv(name, value)


def test_functions_can_use_torch_distributed():
    assert roundel.run(torch_launch.look, num_proc=2) == torch_launch.ON_ONE_HOST
    table = pa.table({"id": [1, 2]})
    assert roundel.run_on_dataframe(torch_launch.look, table, num_proc=2) == torch_launch.ON_ONE_HOST


def test_commands_get_the_variables_and_a_port_in_the_allowed_range():
    env = os.environ | {"ROUNDEL_PORT_RANGE": "18100-18199"}
    ranks = printed(roundel_run("-np", 2, *python(SHOW_ENVIRONMENT), env=env))
    places = [[int(rank[name]) for name in torch_launch.NAMES] for rank in ranks]
    assert places == [place for place, *_ in torch_launch.ON_ONE_HOST]
    ((address, port),) = {(rank["MASTER_ADDR"], int(rank["MASTER_PORT"])) for rank in ranks}
    assert address == "127.0.0.1"
    assert 18100 <= port <= 18199


def test_a_worker_may_launch_a_job_of_its_own():
    def outer():
        inner = roundel.run(lambda: (sum_ranks(), os.environ["MASTER_PORT"]), num_proc=3)
        return sum_ranks(), [total for total, _ in inner], inner[0][1] != os.environ["MASTER_PORT"]

    assert roundel.run(outer, num_proc=2) == [(3, [6, 6, 6], True)] * 2


def test_a_torchrun_that_a_rank_starts_is_the_inner_launcher():
    torchrun = [forked_workers.python(), "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    on_loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    env = os.environ | {"ROUNDEL_SECRET": "of this test"}
    done = roundel_run("-np", 1, *torchrun, *on_loopback, *python(SUM_PROGRAM, "3"), env=env)
    assert sorted(done.stdout.splitlines()) == ["[0]<stdout>:0/2 6", "[0]<stdout>:1/2 6"], done.stderr


def test_hosts_are_numbered_in_the_order_of_their_first_ranks():
    places = [[int(rank[name]) for name in torch_launch.NAMES] for rank in rank_variables(["b", "a", "b"])]
    assert places == [[0, 3, 0, 2, 0], [1, 3, 0, 1, 1], [2, 3, 1, 2, 0]]


def test_a_port_that_is_bound_or_promised_is_not_given():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with reserved_port(range(port, port + 1)) as first, reserved_port(range(first, first + 1)) as second:
            assert len({port, first, second}) == 3
