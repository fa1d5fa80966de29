"""Strangers at a job's own ports, and jobs that share a host."""

import concurrent.futures
import contextlib
import json
import os
import random
import socket
import ssl
import struct

import numpy as np
import psutil
import pytest

import roundel
import roundel.numpy as hvd
from roundel import _core
from roundel._comm import state
from roundel._comm.channel import Channel
from support.ranks import run_ranks
from support.watching import announce, announced, wait_until

GREETING = struct.Struct("<8sQQ32s")
SILENT_CALLERS = 140  # more than a listener keeps
LONGEST_ALERT = 32


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(4096):
            received += piece
    return received


def call(stack, address):
    connection = stack.enter_context(socket.socket(socket.AF_UNIX if address[0] == "\0" else socket.AF_INET))
    connection.settimeout(60)
    connection.connect(address)
    return connection, connection.recv(GREETING.size)


def reply_to(address, speak):
    """Return all that the listener sends after its greeting. It must hang up."""
    with contextlib.ExitStack() as stack:
        connection, greeting = call(stack, address)
        with contextlib.suppress(ConnectionError):
            connection.sendall(speak(greeting))
        return read_to_end(connection)


def ordinary_hello(_):
    """The first message of a TLS client that has no key."""
    context, said = ssl.create_default_context(), ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), said, server_hostname="localhost").do_handshake()
    return said.read()


def pester(stack, address):
    """Misbehave in every way, and leave silent connections open until `stack` ends."""
    for speak in (
        ordinary_hello,
        lambda greeting: greeting * 2,
        lambda greeting: random.Random(0).randbytes(100_000),
        lambda greeting: b"\xff" * 4096,  # the largest length, however it is read
        lambda greeting: b"\x16\x03\x01\x40\x00\x01\x00\xff\xff" + bytes(10_000),  # a hello without end
    ):
        assert len(reply_to(address, speak)) <= LONGEST_ALERT
    first, _ = call(stack, address)
    first.sendall(b"\x16\x03\x01\x01\x00the start of a hello")
    for _ in range(SILENT_CALLERS):
        call(stack, address)
    assert read_to_end(first) == b""


def addresses_of(pid):
    process = psutil.Process(pid)
    ports = [tuple(c.laddr) for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    names = {c.laddr for c in process.net_connections("unix") if c.laddr.startswith("@roundel")}
    return [*ports, *("\0" + name[1:] for name in names)]


def reduce_amid_strangers(folder):
    rank = int(os.environ["HOROVOD_RANK"])
    if rank == 0:
        (folder / "secret").write_bytes(state.given_launch().secret)
    else:
        wait_until((folder / "start").exists)
    announce(folder)
    hvd.init(process_sets="dynamic")
    (folder / f"rank{rank}").touch()
    while not hvd.allreduce(np.array([int((folder / "stop").exists())]), op=hvd.Max)[0]:
        assert (hvd.allreduce(np.full(1000, rank + 1), op=hvd.Sum) == 3).all()
    hvd.shutdown()
    hvd.init()  # past the strangers at the driver's port
    return hvd.allgather_object(rank)


def intrude(_, size, rank, secret, address):
    state.set_launch(state.Launch(rank, 3, secret, lambda _: address))
    with pytest.raises(hvd.HorovodInternalError, match=f"to be rank {rank}"):
        hvd.init()


@pytest.mark.parametrize("transport", ["tcp", pytest.param("shm", marks=pytest.mark.exhaustive)])
def test_strangers_neither_stall_nor_end_a_job(tmp_path, monkeypatch, transport):
    monkeypatch.setenv("ROUNDEL_TRANSPORT", transport)
    others = set(addresses_of(os.getpid()))
    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback((tmp_path / "stop").touch)
        stack.callback((tmp_path / "start").touch)
        job = pool.submit(roundel.run, reduce_amid_strangers, (tmp_path,), num_proc=2)
        (leader,) = announced(tmp_path, 1)
        secret = (tmp_path / "secret").read_bytes()
        wait_until(lambda: len(addresses_of(leader)) == 2)
        (driver,) = set(addresses_of(os.getpid())) - others
        for address in (driver, *addresses_of(leader)):  # while the group is forming
            pester(stack, address)

        (tmp_path / "start").touch()
        wait_until(lambda: job.done() or len([*tmp_path.glob("rank?")]) == 2)
        (follower,) = set(announced(tmp_path, 2)) - {leader}
        for address in addresses_of(follower):
            pester(stack, address)

        # Even with the secret, a caller that is no part of the job is only dropped.
        for first_words in (
            b"\xff" * 8,
            b"\x02\0\0\0{}",
            b"\x13\0\0\0" + json.dumps(["", [2**30], {}]).encode(),
        ):
            with contextlib.closing(Channel.dial("{}:{}".format(*driver), secret, 60)) as channel:
                channel.socket.sendall(channel.tls.seal(first_words + b"  "))
                assert channel.receive() is None
        for rank in (1, 2):
            run_ranks(intrude, 1, rank, secret, "{}:{}".format(*addresses_of(leader)[0]), init=False)

        for pid in (leader, follower, psutil.Process(leader).ppid()):
            assert secret.decode() not in " ".join(psutil.Process(pid).cmdline())
        (tmp_path / "stop").touch()
        assert job.result(120) == [[0, 1], [0, 1]]


def test_two_jobs_on_one_host_and_one_range_of_ports_never_mix(tmp_path, monkeypatch):
    def work(number):
        announce(tmp_path)
        announced(tmp_path, 4)
        totals = set()
        for _ in range(20):  # each time the ports are freed, and taken by whoever comes first
            hvd.init()
            totals.add(hvd.allreduce(np.array([number]), op=hvd.Sum).item())
            hvd.shutdown()
        return totals

    monkeypatch.setenv("ROUNDEL_PORT_RANGE", "19000-19019")
    monkeypatch.setenv("ROUNDEL_TRANSPORT", "tcp")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = pool.map(lambda number: roundel.run(work, (number,), num_proc=2), (1, 10))
        assert list(jobs) == [[{2}, {2}], [{20}, {20}]]


def test_a_rank_that_is_sent_to_another_job_is_told_so():
    def work(rank, size):
        state.set_launch(state.Launch(1, 2, b"this job's", lambda _: gate_address))
        with pytest.raises(hvd.HorovodInternalError, match="has another secret: it belongs to another job"):
            hvd.init()

    gate = _core.Gate(b"that job's", True)
    gate_address = gate.address
    with concurrent.futures.ThreadPoolExecutor() as pool:
        admitted = pool.submit(gate.accept)
        with contextlib.closing(gate):
            run_ranks(work, 1, init=False)
        assert admitted.result() is None


def test_another_protocol_version_is_refused_by_name():
    def work(rank, size):
        state.set_launch(state.Launch(1, 2, b"secret", lambda _: f"127.0.0.1:{port}"))
        with pytest.raises(hvd.HorovodInternalError, match=r"protocol version 999 and this .* version \d+;"):
            hvd.init()

    def greet():
        with server.accept()[0] as connection:
            connection.sendall(GREETING.pack(b"ROUNDEL\n", 999, 1, bytes(32)))
            return read_to_end(connection)

    with socket.create_server(("127.0.0.1", 0)) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        server.settimeout(120)
        port = server.getsockname()[1]
        heard = pool.submit(greet)
        run_ranks(work, 1, init=False)
        assert heard.result() == b""
