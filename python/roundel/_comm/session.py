"""What lives from `init` to `shutdown`."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from roundel import _core


@dataclasses.dataclass
class Shown:
    """What the user's code is told in place of the group's own numbers. See place.py."""

    rank: int
    size: int
    local_rank: int
    local_size: int


@dataclasses.dataclass
class Session:
    group: _core.Group
    shown: Shown | None = None
    dynamic_sets: bool = False
    listed_sets: list[Any] = dataclasses.field(default_factory=list)  # that `init` was given
    local_rank: int | None = None  # an elastic worker's, which stays
    is_late: bool = False  # whether an elastic job has had another group before
    timeline_allowed: bool = False
    joins: int = 0
    # How many things of each kind were made, so that ranks which make them alike name them alike.
    made: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    # What the ranks have agreed once, and must not ask each other again.
    settled: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    # What frameworks need done once the group has ended.
    cleanups: list[Callable[[], None]] = dataclasses.field(default_factory=list)


active: Session | None = None


def current() -> Session:
    if active is None:
        raise ValueError("Roundel has not been initialized; call init() first")
    return active


def is_initialized() -> bool:
    """Return whether `init` has been called, and `shutdown` has not since."""
    return active is not None


def rank() -> int:
    return current().group.rank


def size() -> int:
    return current().group.size


def local_rank() -> int:
    """Return this process's position among the ranks on its host."""
    active = current()
    return (active.shown or active.group).local_rank if active.local_rank is None else active.local_rank


def local_size() -> int:
    """Return the number of ranks on this host."""
    return (current().shown or current().group).local_size


def cross_rank() -> int:
    """Return this host's position among the hosts that have a process with this local rank."""
    return current().group.cross_rank


def cross_size() -> int:
    """Return the number of hosts that have a process with this local rank."""
    return current().group.cross_size


def is_homogeneous() -> bool:
    """Return whether every host has the same number of ranks."""
    return len(set(collections.Counter(current().group.hosts).values())) == 1


def transport(peer: int) -> str:
    """Return how this rank reaches `peer`: "shm", "tcp" or "self"."""
    return current().group.transport(peer)


backlogs: list[
    Callable[[], object]
] = []  # each waits for calls that a framework has yet to make for the program


def catch_up() -> None:
    """Keep a barrier, a join or the end from overtaking calls that the program has made before."""
    for wait in backlogs:
        wait()
