"""Collectives and fits on several hosts, and networks that are awkward in the usual ways."""

import os
import random

import numpy as np
import pytest

import roundel
import roundel.numpy as hvd
from faults.programs import checked_collective, fit_wide_model
from roundel._comm import state
from support.hosts import bridged_hosts, each_sending
from support.launching import outputs, python
from support.ranks import run_ranks

TWO_BY_TWO, UNEVEN = [0, 0, 1, 1], [0, 0, 0, 1, 2]
MEGABYTE = 1 << 20


def make_collectives(rank, size, steps=60):
    hvd.init()
    draw = random.Random(0)
    for _ in range(steps):
        checked_collective(draw)
    assert (hvd.allreduce(np.ones(MEGABYTE, np.float32), op=hvd.Sum) == size).all()
    return [state.transport(peer) for peer in range(size)]


def transports(numbers):
    return [
        ["self" if peer == rank else "shm" if here == there else "tcp" for peer, there in enumerate(numbers)]
        for rank, here in enumerate(numbers)
    ]


def check_collectives(hosts, numbers, **env):
    places = [hosts[number] for number in numbers]
    with each_sending(places, MEGABYTE):
        assert run_ranks(make_collectives, len(places), hosts=places, env=env) == transports(numbers)


@pytest.mark.parametrize("numbers", [TWO_BY_TWO, UNEVEN, [0, 1, 2, 1, 0]], ids=str)
def test_collectives(hosts, numbers):
    check_collectives(hosts, numbers)


def fit_like_one_process(rank, size, cluster, numbers, folder):
    state.set_launch(None)
    cluster.spread_jobs(numbers)
    fit_wide_model(len(numbers), folder)


@pytest.mark.parametrize("numbers", [TWO_BY_TWO, pytest.param(UNEVEN, marks=pytest.mark.exhaustive)], ids=str)
def test_a_fit_equals_one_process(cluster, numbers, tmp_path):
    with cluster.left_clean(), each_sending([cluster.hosts[number] for number in numbers], MEGABYTE):
        run_ranks(
            fit_like_one_process, 1, cluster, numbers, tmp_path, hosts=cluster.hosts, init=False, timeout=280
        )


@pytest.mark.parametrize("env", [{}, {"ROUNDEL_PORT_RANGE": "21000-21001"}], ids=["any-port", "same-ports"])
def test_ranks_find_the_one_interface_that_works(env):
    with bridged_hosts(2) as hosts:
        for number, host in enumerate(hosts, 1):
            host.ip(
                # One that swallows packets, and one with the same address everywhere, like Docker's.
                "link add dead0 index 1000 type veth peer name dead1",
                f"address add 10.66.0.{number}/24 dev dead0",
                "address add 172.17.0.1/16 dev dead1",
                "link set dead0 up",
                "link set dead1 up",
                f"neighbour add 10.66.0.{3 - number} lladdr 02:00:00:00:00:99 dev dead0 nud permanent",
                # Renumbered, so that the interface that works is listed last.
                "link add last0 index 2000 type bridge",
                "address flush dev eth0",
                "link set eth0 master last0",
                f"address add {host.address}/24 dev last0",
                "link set last0 up",
            )
        check_collectives(hosts, TWO_BY_TWO, **env)


def with_variables(rank, size):
    state.set_launch(None)
    os.environ["RANK"] = str(rank)
    return make_collectives(rank, size, steps=10)


def test_hosts_with_only_ipv6():
    with bridged_hosts(2, ipv6=True) as hosts:
        check_collectives(hosts, TWO_BY_TWO, ROUNDEL_INTERFACE="eth0")
        place = {
            "WORLD_SIZE": "2",
            "MASTER_ADDR": hosts[0].address,
            "MASTER_PORT": "29500",
            "ROUNDEL_SECRET": "s",
        }
        with each_sending(hosts, MEGABYTE):
            assert run_ranks(with_variables, 2, hosts=hosts, env=place, init=False) == transports([0, 1])


def test_a_host_whose_own_name_resolves_to_loopback(hosts, tmp_path):
    program = """
        import socket, numpy as np, roundel.numpy as hvd
        hvd.init()
        print(socket.gethostbyname(socket.gethostname()), hvd.allreduce(np.ones(1 << 20), op=hvd.Sum).min())
    """
    jobs = []
    for rank in (0, 1):
        names = tmp_path / f"hosts{rank}"
        names.write_text(f"127.0.1.1 node{rank}\n{hosts[1 - rank].address} node{1 - rank}\n")
        script = f'mount --bind "$0" /etc/hosts && hostname node{rank} && exec "$@"'
        command = hosts[rank].command(
            "unshare", "--mount", "--uts", "sh", "-c", script, names, *python(program)
        )
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
        jobs.append((command, place | {"ROUNDEL_SECRET": "s"}))
    with each_sending(hosts[:2], MEGABYTE):
        assert outputs(*jobs) == [["127.0.1.1 2.0"]] * 2


def ports_of_each_host(rank, size, cluster):
    def work():
        make_collectives(None, 4, steps=10)
        ports = [{port for port in found if isinstance(port, int)} for found in cluster.listeners()]
        hvd.barrier()
        return ports

    state.set_launch(None)
    cluster.spread_jobs(TWO_BY_TWO)
    return roundel.run(work, num_proc=4)[0]


def test_every_port_of_a_job_is_in_the_range(cluster):
    env = {"ROUNDEL_PORT_RANGE": "21000-21009"}
    with cluster.left_clean(), each_sending(cluster.hosts[:2], MEGABYTE):
        (ports,) = run_ranks(ports_of_each_host, 1, cluster, hosts=cluster.hosts, env=env, init=False)
    first, second, _ = (found - {cluster.sshd.port} for found in ports)
    assert (len(first), len(second)) == (3, 2)
    assert first | second <= set(range(21000, 21010))


def test_the_port_where_ranks_meet_is_in_the_range_and_left_free(hosts):
    def work(rank, size):
        from roundel._comm.launchers import detect

        os.environ["SLURM_PROCID"] = str(rank)
        state.set_launch(None)
        make_collectives(rank, size, steps=10)
        ports = {port for port in hosts[rank].listeners() if isinstance(port, int)}
        hvd.barrier()
        return detect().meeting_port, ports

    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": hosts[0].address}
    for chosen, expected in [({}, (21001, {21000})), ({"MASTER_PORT": "21000"}, (21000, {21001}))]:
        env = step | chosen | {"ROUNDEL_PORT_RANGE": "21000-21001", "ROUNDEL_SECRET": "s"}
        with each_sending(hosts[:2], MEGABYTE):
            assert run_ranks(work, 2, hosts=hosts, env=env, init=False) == [expected] * 2


@pytest.mark.parametrize("text", ["21000", "9-8", "0-5", "1-65536", "a-b"])
def test_a_bad_range_is_named(monkeypatch, text):
    monkeypatch.setenv("ROUNDEL_PORT_RANGE", text)
    with pytest.raises(ValueError, match=f"ROUNDEL_PORT_RANGE must be .*'{text}'"):
        roundel.run(print)


def test_a_range_that_is_too_narrow_is_named(monkeypatch):
    monkeypatch.setenv("ROUNDEL_PORT_RANGE", "19100-19101")
    with pytest.raises(
        roundel.WorkerError, match=r"no port from 19100 to 19101 is free \(ROUNDEL_PORT_RANGE\)"
    ):
        roundel.run(hvd.init, num_proc=2)
