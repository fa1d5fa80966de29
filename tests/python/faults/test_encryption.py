"""What someone on the path between two hosts can read, and what happens when they change it."""

import contextlib
import functools
import os
import re
import socket
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest

import roundel
import roundel.numpy as hvd
from roundel import _core
from roundel._comm.channel import Channel, Message
from support.hosts import bridged_hosts
from support.ranks import run_ranks

WEIGHTS, PICKLE, ROW = b"WEIGHTS:" * 8, "a pickle's text", "a row's text"
APPLICATION_DATA = 23  # the first byte of such a TLS record


class Relay:
    """Passes connections on and keeps what it saw. Once armed, it tampers with one piece of a chosen size."""

    def __init__(self):
        self.seen, self.tamper = bytearray(), None

    def serve(self, listener, connect):
        def accept():
            with contextlib.suppress(OSError):
                while True:
                    ends = listener.accept()[0], connect()
                    for pair in (ends, ends[::-1]):
                        threading.Thread(target=self._pass, args=pair, daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()

    def _pass(self, source, target):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 16):
                self.seen += piece
                if self.tamper and len(piece) > 2000 and piece[0] == APPLICATION_DATA:  # and so no heartbeat
                    piece, self.tamper = self.tamper(piece), None
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)


def flipped(at, piece):
    return piece[:at] + bytes([piece[at] ^ 0x20]) + piece[at + 1 :]


TAMPERING = {
    "altered": functools.partial(flipped, 500),
    "replayed": lambda piece: piece * 2,
    "lengthened": functools.partial(flipped, 3),
}


def init_through_a_relay(rank, hosts, folder):
    """This host takes its peer's address too, and passes on what arrives there through a Unix socket."""

    def connect():
        (line := socket.socket(socket.AF_UNIX)).connect(f"{folder}/{1 - rank}")
        return line

    peer, relay = hosts[1 - rank].address, Relay()
    subprocess.run(["ip", "address", "add", f"{peer}/32", "dev", "lo"], check=True)
    relay.serve(socket.create_server((peer, 20001 - rank)), connect)
    inner = socket.create_server(f"{folder}/{rank}", family=socket.AF_UNIX)
    Relay().serve(inner, lambda: socket.create_connection(("127.0.0.1", 20000 + rank)))
    os.environ["ROUNDEL_PORT_RANGE"] = f"{20000 + rank}-{20000 + rank}"
    hvd.init()
    return relay


@pytest.mark.parametrize("encrypt", ["", "0"], ids=["default", "ROUNDEL_ENCRYPT=0"])
def test_a_relay_sees_no_row_or_pickle_and_weights_only_if_asked(tmp_path, encrypt):
    def work(rank, size):
        relay = init_through_a_relay(rank, hosts, tmp_path)
        weights = np.frombuffer(WEIGHTS * 1000, np.float32)
        assert (hvd.allreduce(weights, op=hvd.Max) == weights).all()
        assert hvd.allgather_object(PICKLE) == [PICKLE] * 2
        assert hvd.broadcast_object(PICKLE) == PICKLE
        assert (
            roundel.Shard(pa.table({"text": [ROW] * 100 * rank}, pa.schema({"text": "string"}))).num_rows
            == 50
        )
        hvd.barrier()
        hvd.shutdown()
        return bytes(relay.seen)

    with bridged_hosts(2) as hosts:
        seen = b"".join(run_ranks(work, 2, hosts=hosts, env={"ROUNDEL_ENCRYPT": encrypt}, init=False))
    assert len(seen) > 2 * len(WEIGHTS) * 1000
    assert (WEIGHTS in seen, PICKLE.encode() in seen, ROW.encode() in seen) == (encrypt == "0", False, False)


@pytest.mark.parametrize("tampering", TAMPERING)
def test_tampering_with_a_collective_is_an_error(tmp_path, tampering):
    def work(rank, size):
        relay = init_through_a_relay(rank, hosts, tmp_path)
        relay.tamper = TAMPERING[tampering]
        with pytest.raises(hvd.HorovodInternalError) as raised:
            for step in range(100):
                assert (hvd.allreduce(np.full(1000, step), op=hvd.Sum) == 2 * step).all()
        return str(raised.value)

    with bridged_hosts(2) as hosts:
        said = run_ranks(work, 2, hosts=hosts, env={"ROUNDEL_TIMEOUT": "2"}, init=False)
    assert any("altered or replayed" in each for each in said), said


@pytest.mark.parametrize("tampering", [None, *TAMPERING])
def test_the_drivers_channel(tampering, monkeypatch, capsys):
    monkeypatch.setattr("roundel._comm.channel._RECORD_SECONDS", 1)
    gate, relay, blob = _core.Gate(b"secret", True), Relay(), PICKLE.encode() * 200
    port, accepted = int(gate.address.rpartition(":")[2]), []
    accepting = threading.Thread(target=lambda: accepted.append(Channel(*gate.accept())))
    with contextlib.closing(gate), socket.create_server(("127.0.0.1", 0)) as listener:
        accepting.start()
        relay.serve(listener, lambda: socket.create_connection(("127.0.0.1", port)))
        sender = Channel.dial("{}:{}".format(*listener.getsockname()), b"secret", 60)
        accepting.join()
    with contextlib.closing(sender), contextlib.closing(accepted[0]) as receiver:
        relay.tamper = TAMPERING.get(tampering)
        sender.socket.sendall(sender.tls.seal(b"".join(Message("result", [blob]).encode())))
        message = receiver.receive()
        if tampering == "replayed" and message:
            message = receiver.receive()
    assert (message and message.blobs) == (None if tampering else [blob])
    assert ("altered or replayed" in capsys.readouterr().err) == bool(tampering)
    assert PICKLE.encode() not in relay.seen


POLICY = "openssl_conf = all\n[all]\nssl_conf = ssl\n[ssl]\nsystem_default = tls\n[tls]\nGroups = {}\n"
LISTENER = """
from roundel import _core
from roundel._comm.channel import Channel, Message
gate = _core.Gate(b"secret", True)
print(gate.address, flush=True)
Channel(*gate.accept()).send(Message("welcome"))
"""
CALLER = """
import sys
from roundel._comm.channel import Channel
print(Channel.dial(sys.argv[1], b"secret", 60).receive().kind)
"""


@pytest.mark.parametrize(
    ("listener", "caller", "outcome"),
    [
        ("P-384", "X25519:P-384", "^welcome"),  # the listener must ask for another key share
        ("P-384", "X25519", "OpenSSL's settings .* allow no key exchange in common"),
    ],
)
def test_hosts_whose_openssl_prefers_other_key_exchanges(listener, caller, outcome, tmp_path):
    def start(groups, *program):
        (tmp_path / groups).write_text(POLICY.format(groups))
        env = os.environ | {"OPENSSL_CONF": str(tmp_path / groups)}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, "-c", *program], env=env, **output)

    with start(listener, LISTENER) as gate:
        try:
            said = start(caller, CALLER, gate.stdout.readline().strip()).communicate()[0]
        finally:
            gate.kill()
    assert re.search(outcome, said), said
