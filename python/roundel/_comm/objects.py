"""Collectives on Python objects."""

import itertools
import pickle
import struct
from typing import Any, TypeVar

from roundel import _core
from roundel._comm import session
from roundel._comm.calls import Call, Kind
from roundel._comm.process_sets import ProcessSet, global_process_set, native_of, root_of
from roundel._errors import HorovodInternalError

T = TypeVar("T")

_LENGTH = struct.Struct("q")


class _Unpicklable(str):
    """Sent in place of an object, so that the other ranks raise too instead of waiting."""


def broadcast_object(
    obj: T, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Return the root's object on every member. What the others pass is ignored."""
    return broadcast_over(native_of(process_set), obj, root_rank, session.rank() == root_rank, name)


def broadcast_over(
    native: _core.ProcessSet, obj: T, root_rank: int, is_root: bool, name: str | None = None
) -> T:
    call = Call(Kind.BROADCAST, name=name, root=root_of(root_rank))
    pickled, error = _pickle(obj) if is_root else (b"", None)
    length = bytearray(_LENGTH.pack(len(pickled)))
    native.run(call, [length], [length], None)
    data = bytearray(pickled if is_root else _LENGTH.unpack(length)[0])
    native.run(call, [data], [data], None)
    if error is not None:
        raise error
    result: T = obj if is_root else _unpickle(data)
    return result


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    """Return every rank's object, in rank order. A rank that has joined adds none."""
    return allgather_among(global_process_set, obj, name)


def allgather_among(process_set: ProcessSet, obj: T, name: str | None) -> list[T]:
    return _allgather(*_pickle(obj), name, process_set)


def allgather_plain(obj: T, name: str) -> list[T]:
    """The same, several times as fast, for what plain `pickle` is sure to take."""
    return _allgather(pickle.dumps(obj), None, name, global_process_set)


def _allgather(
    pickled: bytes, error: Exception | None, name: str | None, process_set: ProcessSet
) -> list[Any]:
    outcome = native_of(process_set).run(Call(Kind.ALLGATHER, name=name), [pickled], [], None)
    assert outcome is not None
    if error is not None:
        raise error
    ((data, _),), sizes = outcome
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_unpickle(data[start:end]) for start, end in bounds if end > start]


def _pickle(obj: object) -> tuple[bytes, Exception | None]:
    from roundel import _pickling

    try:
        return _pickling.dumps(obj), None
    except Exception as error:
        return pickle.dumps(
            _Unpicklable(f"rank {session.rank()} could not pickle its object: {error}")
        ), error


def _unpickle(data: bytearray | memoryview) -> Any:
    obj = pickle.loads(data)
    if isinstance(obj, _Unpicklable):
        raise HorovodInternalError(str(obj))
    return obj
