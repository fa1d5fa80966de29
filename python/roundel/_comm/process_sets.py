"""Subsets of the ranks, and the core's handle for each."""

import operator
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex

from roundel import _core
from roundel._comm import place, session
from roundel._errors import HorovodInternalError


class ProcessSet:
    """Ranks that run collectives among themselves, once `init` or `add_process_set` has registered them.

    `ranks` lists their global ranks, and `process_set_id` is None until then.
    """

    # Export it from there: cloudpickle copies a class whose module has not been imported.
    __module__ = "roundel.common.process_sets"
    mpi_comm = None
    """Always None."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        self.ranks = sorted(rank_list(ranks_or_comm, "a process set"))
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """Return the number of members, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self._members())

    def rank(self) -> int | None:
        """Return this process's position among the members, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            refuse(self)
        return self._members().index(session.rank())

    def included(self) -> bool | None:
        """Return whether this process is a member, or None if the set is not registered."""
        return None if self.process_set_id is None else session.rank() in self._members()

    def _members(self) -> list[int]:
        session.current()
        if self.process_set_id not in registered:
            refuse(self)
        return registered[self.process_set_id][0].ranks

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A function that is sent to the workers must find their global set, not a copy of the driver's.
        return "global_process_set" if self is global_process_set else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"


def rank_list(ranks: Iterable[int], role: str) -> list[int]:
    if hasattr(ranks, "Get_rank"):
        raise ValueError(f"Roundel does not use MPI: give {role} as a list of ranks, not as a communicator")
    try:
        return [operator.index(rank) for rank in ranks]
    except TypeError:
        raise ValueError(f"{role} must be a list of ranks, not {ranks!r}") from None


def root_of(root_rank: int) -> int:
    try:
        root = operator.index(root_rank)
    except TypeError:
        root = -1
    if not 0 <= root < 2**31:
        raise ValueError(f"root_rank must be a rank, not {root_rank!r}")
    return root


global_process_set = ProcessSet([])
"""The set of all ranks."""
global_process_set.process_set_id = 0

# By id: the objects that stand for each set, and the core's handle for those that this rank belongs to.
registered: dict[int | None, list[ProcessSet]] = {}
natives: dict[int | None, _core.ProcessSet] = {}


class Refusal:
    """Stands in for the core's handle of a set whose collectives cannot be called at present."""

    def __init__(self, kind: type[Exception], reason: str) -> None:
        self._kind, self.reason = kind, reason

    def __getattr__(self, name: str) -> NoReturn:
        raise self._kind(self.reason)


_has_graphs = False


def start_publishing() -> None:
    global _has_graphs
    _has_graphs = True
    publish()


def publish() -> None:
    """Tell the operations in graphs, if there are any, of the sets and of this rank's place."""
    if not _has_graphs:
        return
    if not registered:
        return _core.publish_to_graphs({}, {}, {}, 0, [])
    handles: dict[Any, Any] = natives
    return _core.publish_to_graphs(
        {number or 0: sets[0].ranks for number, sets in registered.items()},
        {number: each for number, each in handles.items() if not isinstance(each, Refusal)},
        {number: each.reason for number, each in handles.items() if isinstance(each, Refusal)},
        session.rank(),
        [place.rank(), session.local_rank(), session.local_size(), place.size()],
    )


def native_of(process_set: ProcessSet) -> _core.ProcessSet:
    return natives.get(process_set.process_set_id) or refuse(process_set)


def refuse(process_set: ProcessSet) -> NoReturn:
    """Say why this rank cannot call the set's collectives."""
    if not session.is_initialized():
        raise HorovodInternalError("Roundel has not been initialized; call init() first")
    if process_set.process_set_id in registered:
        raise ValueError(f"rank {session.rank()} is not a member of {process_set}")
    raise ValueError(f"{process_set} is not registered: it was removed, or never given to init() or added")
