"""The handles of asynchronous collectives."""

import itertools
from collections.abc import Callable
from typing import Any

from roundel._comm.calls import Call, Outcome, Submitted
from roundel._errors import HorovodInternalError

_numbers = itertools.count(1)
_in_flight: dict[int, tuple[Submitted, Callable[[Outcome], Any]]] = {}
_cut_short: set[int] = set()


def start(call: Call, shape_result: Callable[[Outcome], Any]) -> int:
    entry = Submitted(call), shape_result
    handle = next(_numbers)
    _in_flight[handle] = entry
    return handle


def poll(handle: int) -> bool:
    """Return whether `synchronize` would return at once."""
    if entry := _in_flight.get(handle):
        return entry[0].ready()
    if handle in _cut_short:
        return True
    raise ValueError(f"handle {handle!r} is unknown, or has been synchronized already")


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous collective and return its result, once; an unknown handle gives None."""
    if entry := _in_flight.pop(handle, None):
        submitted, shape_result = entry
        return shape_result(submitted.wait())
    if handle in _cut_short:
        _cut_short.discard(handle)
        raise HorovodInternalError("Roundel was shut down before this handle was synchronized")
    return None


def forget_all() -> None:
    """Let go of the tensors, since the process may live on, as Spark's workers do."""
    _cut_short.update(_in_flight)
    _in_flight.clear()


def only(outcome: Outcome) -> Any:
    return outcome.tensors[0]


def every(outcome: Outcome) -> tuple[Any, ...]:
    return tuple(outcome.tensors)
