"""Joining and leaving the group."""

import atexit
import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterable, Iterator

from roundel import _core
from roundel._comm import handles, registration, session, timeline
from roundel._comm.calls import Call, Kind
from roundel._comm.launch import Launch
from roundel._comm.process_sets import ProcessSet, rank_list
from roundel._comm.session import (
    Session,
    Shown,
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    transport,
)
from roundel._comm.settings import Settings, flag
from roundel._errors import HorovodInternalError, InitError

__all__ = [
    "alone",
    "cross_rank",
    "cross_size",
    "finish",
    "form_group",
    "given_launch",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "reset",
    "set_launch",
    "shutdown",
    "size",
    "transport",
]

_lock = threading.RLock()
_launch: Launch | None = None


def set_launch(launch: Launch | None) -> None:
    """Make `init` use `launch`, or with None the environment again."""
    global _launch
    _launch = launch


def given_launch() -> Launch | None:
    return _launch


def init(comm: Iterable[int] | None = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job, waiting until every rank has arrived. With no launcher, this is a job of one rank.

    `comm` lists the launched ranks that make up this process's job. `process_sets` lists sets to register,
    or is "dynamic" to allow `add_process_set`. A repeated call only registers what is new.
    """
    dynamic = isinstance(process_sets, str)
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets must be "dynamic" or a list of ProcessSet, not {process_sets!r}')
    sets = [] if isinstance(process_sets, str) else registration.listed(process_sets or ())
    members = [] if comm is None else rank_list(comm, "comm")
    dynamic |= flag("HOROVOD_DYNAMIC_PROCESS_SETS")
    with _lock:
        if (
            session.active
            and session.active.group.failure() is None
            and session.active.group.world().broken()
        ):
            shutdown()  # a call failed because some rank shut down, and that rank may be in init() again
        is_new = session.active is None
        if is_new:
            session.active = _open_session(members)
            registration.register_world()
        try:
            session.current().dynamic_sets |= dynamic
            registration.register_listed(_fitting(sets) if session.current().is_late else sets)
            session.current().listed_sets += [
                each for each in sets if each not in session.current().listed_sets
            ]
            if is_new:
                timeline.start_from_environment()
        except BaseException:
            if is_new:
                shutdown()
            raise


def shutdown() -> None:
    """Leave the job. What other ranks still ask of this one raises `HorovodInternalError` there."""
    session.catch_up()
    with _lock:
        ending, session.active = session.active, None
        if ending is None:
            return
        registration.forget_all()
        ending.group.shutdown()
        handles.forget_all()
        for cleanup in reversed(ending.cleanups):
            cleanup()


def reset(cause: BaseException) -> None:
    """In an elastic job, go over to the next group. The sets given to `init` come along, if they fit."""
    with _lock:
        old = session.current()
        group = _next_group(cause)  # while the old one stays, so that no slower rank takes this one for lost
        shutdown()
        session.active = Session(group, None, old.dynamic_sets, old.listed_sets, old.local_rank, is_late=True)
        registration.register_world()
        registration.register_listed(_fitting(old.listed_sets))


def _fitting(sets: list[ProcessSet]) -> list[ProcessSet]:
    return [each for each in sets if each.ranks[-1] < size()]


def finish(leave: bool = True) -> HorovodInternalError | None:
    """Count as joined until every rank has finished, and shut down. Returns the loss of a rank, if any.

    Without `leave`, a group that is still whole is kept for further work.
    """
    if session.active is None:
        return None
    session.catch_up()
    group = session.active.group
    world = group.world()
    try:
        while not world.join(finished=True)[1]:
            pass
        session.active.joins += 1
    except HorovodInternalError:
        leave = True
        failure = group.failure()  # a rank that merely called shutdown() is no loss
        return failure if failure is not None and failure.rank is not None else None
    finally:
        if leave:
            shutdown()
    return None


@contextlib.contextmanager
def alone(shown: Shown) -> Iterator[None]:
    """Within this context the process is a job of one rank. Any group that it has waits."""
    outer = session.active
    registration.forget_all()
    session.active = Session(form_group(Launch()), shown)
    registration.register_world()
    try:
        yield
    finally:
        shutdown()
        session.active = outer
        if outer is not None:
            registration.register_world()


def form_group(launch: Launch) -> _core.Group:
    try:
        return _core.Group(launch, Settings.read(launch))
    except HorovodInternalError as error:
        raise InitError(str(error), error.rank) from None


def _open_session(members: list[int]) -> Session:
    from roundel._comm import member  # a process that calls no init() starts sooner without these
    from roundel._comm.launchers import detect

    if (own := member.current()) is not None:
        if members:
            raise ValueError("comm cannot be given in an elastic job, whose ranks change")
        return Session(_next_group(None), local_rank=own.local_rank, is_late=not own.has_state)
    launch = _launch or detect() or Launch()
    if len(set(members)) != len(members) or not all(0 <= each < launch.size for each in members):
        raise ValueError(f"comm needs distinct ranks from 0 to {launch.size - 1}, not {members}")
    launched = form_group(launch)
    if members in ([], list(range(launch.size))):
        return Session(launched)
    try:
        return Session(_form_part(launched.world(), launch, members))
    finally:
        launched.shutdown()


def _next_group(cause: BaseException | None) -> _core.Group:
    from roundel._comm import member

    own = member.current()
    assert own is not None
    while True:
        try:
            return form_group(own.meet(cause, admits=True, has_state=own.has_state))
        except InitError as error:
            if error.rank is None:
                raise
            cause = error


def _form_part(launched: _core.ProcessSet, launch: Launch, members: list[int]) -> _core.Group:
    if launch.rank not in members:
        warnings.warn(f"rank {launch.rank} is not in comm={members}, so it works alone", stacklevel=4)
        members = [launch.rank]

    def share(address: str) -> str:
        if not address:
            return bytes(launched.receive(members[0], 0).wait()[1]).decode()
        for member in members[1:]:
            launched.send(member, 0, address.encode())
        return address

    place = members.index(launch.rank)
    part = form_group(
        dataclasses.replace(launch, rank=place, size=len(members), share_address=share, gathers=False)
    )
    with contextlib.suppress(HorovodInternalError):  # rank 0 stays, to watch the parts that still form
        launched.run(Call(Kind.BARRIER), [], [], None)
    return part


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


atexit.register(shutdown)
os.register_at_fork(after_in_child=_unlock_in_child)
