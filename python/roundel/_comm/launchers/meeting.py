"""How ranks find each other with no driver: during init(), rank 0 listens at a place that all know."""

import contextlib
import functools
import hmac
import ipaddress
import itertools
import os
import socket
import sys
import threading
import time
import warnings

from roundel import _core
from roundel._comm.channel import Channel, Message
from roundel._comm.launch import Launch
from roundel._comm.launchers.board import absence, ask_board
from roundel._comm.launchers.foreign import Place
from roundel._comm.launchers.secret import secret_path, user_secret
from roundel._comm.launchers.variables import are_own, first_set, integer
from roundel._comm.settings import port_range, start_timeout
from roundel._errors import HorovodInternalError

_DERIVED_PORTS = range(20000, 29000)  # below the ports that the kernel hands out, and torch's default
_LOOKUP_PAUSE_SECONDS = 0.5
_HINT_SECONDS = 10.0
_LOOPBACK_HINT = "; rank 0's MASTER_ADDR is on loopback, so ranks on other hosts cannot join"


def launch_at(place: Place) -> Launch:
    listen_at, dial_at = endpoints(place)
    secret = hmac.digest(user_secret(), place.identity, "sha256")
    if place.rank == 0:
        hint = _LOOPBACK_HINT if listen_at.startswith("@") and not place.one_host else ""
        share = functools.partial(_tell, listen_at, secret, place.size, hint)
    else:
        share = functools.partial(_ask, dial_at, secret, place.rank)
    one_host = listen_at.startswith("@")
    port = None if one_host else int(listen_at.rpartition(":")[2])
    return Launch(place.rank, place.size, secret, share, one_host, gathers=True, meeting_port=port)


def endpoints(place: Place) -> tuple[str, str]:
    """Return where rank 0 listens, and where the others connect."""
    given = os.environ.get("MASTER_ADDR", "").strip("[] ")
    host = (place.first_host or given if are_own() else given or place.first_host) or None
    if place.one_host or (host is not None and _is_loopback(host)):
        # A Unix socket's name has room for the job's identity, and takes no port from anyone.
        name = f"@roundel-{os.getuid()}-{place.identity.hex()[:32]}"
        return name, name
    if host is None:
        raise ValueError(
            f"this {place.launcher} job has ranks on several hosts, so MASTER_ADDR must name rank 0's host "
            "on every rank (with Open MPI: mpirun -x MASTER_ADDR=HOST ...)"
        )
    # Rank 0 may not own that address: it can be a service's, or resolve to loopback there.
    port = _port(place)
    everywhere = "[::]" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return f"{everywhere}:{port}", f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _port(place: Place) -> int:
    if first_set("ROUNDEL_MASTER_PORT"):
        return integer("ROUNDEL_MASTER_PORT", 1, 65535)
    if not first_set("MASTER_PORT") or are_own():
        allowed = port_range()
        ports = allowed[len(allowed) // 2 :] or _DERIVED_PORTS  # other jobs' ranks fill a range from below
        return ports[int.from_bytes(place.identity, "big") % len(ports)]
    port = integer("MASTER_PORT", 1, 65535)
    distributed = sys.modules.get("torch.distributed")
    if place.port_taken or (distributed and distributed.is_available() and distributed.is_initialized()):
        return port + 1 if port < 65535 else port - 1
    return port


def _tell(endpoint: str, secret: bytes, size: int, hint: str, address: str) -> str:
    timeout = start_timeout()
    try:
        gate = _core.Gate(secret, False, endpoint=endpoint)
    except (HorovodInternalError, OSError) as error:
        raise HorovodInternalError(
            f"rank 0 cannot listen at {endpoint} ({error}). If another job is using it, "
            "choose another MASTER_PORT, or across hosts set ROUNDEL_MASTER_PORT"
        ) from None
    timer = threading.Timer(timeout, gate.close)
    missing = set(range(1, size))
    lost: list[int] = []
    channels = []
    answer = Message("address", address=address)

    def watch(channel: Channel, rank: int) -> None:
        channel.receive()  # a rank says nothing more, so this returns when its connection ends
        lost.append(rank)
        gate.close()

    with contextlib.ExitStack() as watchers, contextlib.ExitStack() as stack:
        stack.callback(gate.close)
        stack.callback(timer.cancel)
        timer.start()
        if hint:
            early = threading.Timer(
                _HINT_SECONDS, lambda: print(f"roundel: waiting for ranks{hint}", file=sys.stderr)
            )
            stack.callback(early.cancel)
            early.start()
        while missing and answer.kind == "address":
            if (line := gate.accept()) is None:
                reason = absence(sorted(missing), timeout) + hint
                if lost:
                    reason = f"rank {lost[0]} died or gave up in init(), while the ranks were arriving"
                answer = Message("refusal", reason=reason, rank=lost[0] if lost else min(missing))
                break
            channels.append(channel := Channel(*line))
            stack.callback(channel.close)
            channel.socket.settimeout(timeout)
            if (question := channel.receive_first()) is not None:
                if (rank := question["rank"]) not in missing:
                    answer = Message("refusal", reason=f"two processes claim to be rank {rank}", rank=None)
                missing.discard(rank)
                channel.socket.settimeout(None)
                watcher = threading.Thread(target=watch, args=(channel, rank), daemon=True)
                watcher.start()
                watchers.callback(watcher.join)
        gate.close()  # first, so that a rank's next init(), or torch's store, cannot reach this one
        for channel in channels:
            channel.send(answer)
    if answer.kind == "refusal":
        raise HorovodInternalError(answer["reason"], answer["rank"])
    return address


def await_name(host: str, timeout: float) -> None:
    """Kubernetes publishes rank 0's name only once its pod is up, which may be after this one."""
    deadline = time.monotonic() + timeout
    for attempt in itertools.count():
        try:
            socket.getaddrinfo(os.fsencode(host), None)
            return
        except socket.gaierror as error:
            problem = f"rank 0's host {host!r} (MASTER_ADDR) cannot be resolved: {error.strerror}"
        if time.monotonic() > deadline:
            raise HorovodInternalError(problem)
        if attempt == 0:
            warnings.warn(f"{problem}; trying for {timeout:g} s", RuntimeWarning, stacklevel=1)
        time.sleep(_LOOKUP_PAUSE_SECONDS)


def _ask(endpoint: str, secret: bytes, rank: int, address: str) -> str:
    timeout = start_timeout()
    if not endpoint.startswith("@"):
        await_name(endpoint.rpartition(":")[0].strip("[]"), timeout)
    try:
        shared = ask_board(endpoint, secret, rank, address, timeout, timeout)
    except HorovodInternalError as error:
        if error.rank is not None:
            raise
        raise HorovodInternalError(
            f"rank {rank} could not join rank 0 at {endpoint}: {error}. All ranks need the same launcher "
            f"settings, and the same ROUNDEL_SECRET or {secret_path()}"
        ) from None
    if shared is None:
        raise HorovodInternalError("rank 0 went away during init()", 0)
    return shared
