"""Registering process sets, which all ranks do together."""

import itertools
from collections.abc import Iterable

from roundel._comm import session
from roundel._comm.objects import allgather_object
from roundel._comm.process_sets import ProcessSet, global_process_set, natives, publish, registered


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set, or a list of ranks, and return the set. Every rank makes the same call."""
    _require_dynamic("add_process_set")
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    _agree("add_process_set", added.ranks)
    if (existing := _id_of(added.ranks)) is not None:
        raise ValueError(f"a process set of ranks {added.ranks} exists already, with id {existing}")
    _check(added, session.size())
    _register(added)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Remove a set, and return whether there was one to remove. Every rank makes the same call."""
    _require_dynamic("remove_process_set")
    number = process_set.process_set_id
    if number == 0 or number not in registered:
        return False
    _agree("remove_process_set", process_set.ranks)
    for stand_in in (process_set, *registered.pop(number)):
        stand_in.process_set_id = None
    if native := natives.pop(number, None):
        session.current().group.close(native)
    publish()
    return True


def listed(process_sets: Iterable[ProcessSet]) -> list[ProcessSet]:
    """Return the sets given to `init`, having checked what can be checked before the ranks meet."""
    sets = [each for each in process_sets if each is not global_process_set]
    for position, each in enumerate(sets):
        if not isinstance(each, ProcessSet):
            raise ValueError(f'process_sets must be "dynamic" or a list of ProcessSet, but holds {each!r}')
        if any(each.ranks == earlier.ranks for earlier in sets[:position]):
            raise ValueError(f"process_sets has two sets of ranks {each.ranks}")
    return sets


def register_listed(sets: list[ProcessSet]) -> None:
    """A set with the ranks of a registered one becomes another name for it, so `init` can be repeated."""
    if any(_id_of(each.ranks) is None for each in sets):
        _agree("init", [each.ranks for each in sets])
    for each in sets:
        _check(each, session.size())
    for each in sets:
        each.process_set_id = _id_of(each.ranks)
        if each.process_set_id is None:
            _register(each)
        else:
            registered[each.process_set_id].append(each)


def register_world() -> None:
    global_process_set.ranks = list(range(session.size()))
    registered[0] = [global_process_set]
    natives[0] = session.current().group.world()
    publish()


def forget_all() -> None:
    for each in itertools.chain(*registered.values()):
        each.process_set_id = 0 if each is global_process_set else None
    registered.clear()
    natives.clear()
    publish()


def _register(process_set: ProcessSet) -> None:
    number = next(number for number in itertools.count(1) if number not in registered)
    if session.rank() in process_set.ranks:
        natives[number] = session.current().group.open(process_set.ranks)
    registered[number] = [process_set]
    process_set.process_set_id = number
    publish()


def _id_of(ranks: list[int]) -> int | None:
    return next((number for number, sets in registered.items() if sets[0].ranks == ranks), None)


def _check(process_set: ProcessSet, size: int) -> None:
    ranks = process_set.ranks
    if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
        raise ValueError(f"a process set needs distinct ranks from 0 to {size - 1}, not {ranks}")


def _require_dynamic(function: str) -> None:
    if not session.current().dynamic_sets:
        raise ValueError(
            f'{function} needs dynamic process sets: call init(process_sets="dynamic") '
            "or set HOROVOD_DYNAMIC_PROCESS_SETS=1"
        )


def _agree(function: str, value: object) -> None:
    calls = allgather_object(f"{function}({value})", name="roundel.process_sets")
    if len(calls) != session.size():
        raise ValueError(f"every rank must call {function}, but only {len(calls)} of {session.size()} did")
    if len(set(calls)) > 1:
        each = "; ".join(f"rank {rank}: {call}" for rank, call in enumerate(calls))
        raise ValueError(f"ranks disagree on a process set ({each})")
