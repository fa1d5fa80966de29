"""Forming a core group through the program's own store.

A store can outlive a group, and under torchrun even a crash, so any key may be left over. Rank 0 therefore
calls the roll under a fresh name, and answers each rank under a ticket that the rank has just drawn.
"""

import dataclasses
import hmac
import json
import secrets
import time
from collections.abc import Callable, Iterator

from torch._C._distributed_c10d import Store

from roundel import _core
from roundel._comm import state
from roundel._comm.launch import Launch, network_id
from roundel._comm.launchers.own import Job
from roundel._comm.launchers.secret import user_secret
from roundel._comm.settings import Settings
from roundel._errors import HorovodInternalError, InitError

_ROLL = "roundel/roll"


def form_group(store: Store, rank: int, size: int, timeout: float) -> _core.Group:
    """`timeout` bounds the wait for the other ranks, now and in each collective."""
    settings = Settings.read(Launch(start_timeout=timeout))
    settings = dataclasses.replace(settings, stall_limit=min(settings.stall_limit or timeout, timeout))
    if size == 1:
        return _core.Group(Launch(), settings)
    key = _secret()
    roll, one_host, share = _lead(store, size, timeout) if rank == 0 else _follow(store, rank, timeout)
    launch = Launch(rank, size, hmac.digest(key, roll.encode(), "sha256"), share, one_host)
    try:
        return _core.Group(launch, settings)
    except HorovodInternalError as error:
        raise InitError(str(error), error.rank) from None


def _secret() -> bytes:
    """Roundel's own launchers give a job its secret, so their hosts need share no home folder."""
    if launch := state.given_launch():
        return launch.secret or user_secret()
    job = Job.from_environment()
    return job.secret.encode() if job else user_secret()


def _lead(store: Store, size: int, timeout: float) -> tuple[str, bool, Callable[[str], str]]:
    roll = secrets.token_hex(16)
    store.set(_ROLL, roll)
    missing = list(range(1, size))
    for _ in _attempts(timeout):
        while missing and store.check([f"{_ROLL}/{roll}/{missing[-1]}"]):
            missing.pop()
        if not missing:
            break
    if missing := [rank for rank in missing if not store.check([f"{_ROLL}/{roll}/{rank}"])]:
        raise _absence(missing, timeout)
    replies = [json.loads(store.get(f"{_ROLL}/{roll}/{rank}")) for rank in range(1, size)]
    one_host = {reply["network"] for reply in replies} == {network_id()}

    def share(address: str) -> str:
        for reply in replies:
            store.set(reply["ticket"], json.dumps({"roll": roll, "one_host": one_host, "address": address}))
        return address

    return roll, one_host, share


def _follow(store: Store, rank: int, timeout: float) -> tuple[str, bool, Callable[[str], str]]:
    ticket = f"roundel/ticket/{secrets.token_hex(16)}"
    answered = None
    for _ in _attempts(timeout):
        if store.check([ticket]):
            break
        if store.check([_ROLL]) and (roll := store.get(_ROLL).decode()) != answered:
            store.set(f"{_ROLL}/{roll}/{rank}", json.dumps({"ticket": ticket, "network": network_id()}))
            answered = roll
    else:
        raise _absence([] if answered else [0], timeout)
    plan = json.loads(store.get(ticket))
    return plan["roll"], plan["one_host"], lambda _: plan["address"]


def _attempts(timeout: float) -> Iterator[None]:
    """A store's own wait takes only keys that are known beforehand, and may ignore Ctrl-C."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        yield
        time.sleep(min(0.001 + waited / 10, 0.1))


def _absence(ranks: list[int], timeout: float) -> InitError:
    who = ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks)) if ranks else "some rank"
    return InitError(f"{who} did not join the process group within {timeout:g} s", min(ranks, default=None))
