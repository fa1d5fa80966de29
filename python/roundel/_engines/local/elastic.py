"""An elastic program on hosts that a script lists, or on a fixed list of which some may fail."""

import dataclasses
import functools
import os
import subprocess
from collections.abc import Callable

from roundel._engines.local.hosts import Host, listed_slots, slots_in
from roundel._engines.local.processes import Placement
from roundel._job.elastic_program import ElasticProgram, Limits, Seat
from roundel._job.engine import Crew

_SCRIPT_SECONDS = 60.0


def discover_by(script: str, slots: int | None) -> dict[str, int]:
    """Run a shell command that prints a line `host` or `host:slots` for each."""
    try:
        done = subprocess.run(
            script, shell=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=_SCRIPT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"the discovery script took more than {_SCRIPT_SECONDS:g} s") from None
    if done.returncode != 0:
        complaint = done.stderr.decode(errors="replace").strip()
        raise ValueError(f"the discovery script exited with status {done.returncode}: {complaint}")
    return slots_in(done.stdout.decode("utf-8-sig", "replace"), slots)


def program_on_hosts(
    limits: Limits,
    placement: Placement,
    start: Callable[[Seat, Placement], Crew],
    script: str | None,
    slots: int | None,
    hosts: str | None,
    hostfile: str | os.PathLike[str] | None,
) -> ElasticProgram:
    """The hosts of `placement` are replaced by each worker's."""
    if script is not None and (hosts is not None or hostfile is not None):
        raise ValueError("give a discovery script, or else hosts or a host file")
    listed = {} if script is not None else listed_slots(limits.terms.first, hosts, hostfile)
    if script is None and len(listed) < 2:
        raise ValueError("an elastic job bans a host that fails, so it needs two hosts or a discovery script")
    return ElasticProgram(
        limits,
        listed.copy if script is None else functools.partial(discover_by, script, slots),
        lambda seat: start(seat, dataclasses.replace(placement, hosts=[Host(seat.host, range(1))])),
        loopback_only=bool(listed) and all(Host(name, range(0)).shares_loopback for name in listed),
        interfaces=placement.interfaces,
    )
