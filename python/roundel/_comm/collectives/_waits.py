"""The collectives that carry no data."""

from roundel._comm import session
from roundel._comm.calls import Call, Kind
from roundel._comm.process_sets import ProcessSet, global_process_set, native_of


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every member has called it."""
    native_of(process_set).run(Call(Kind.BARRIER), [], [], None)


def join(device: int = -1) -> int:
    """Wait until every rank has joined, and return the rank that did so last.

    Meanwhile this rank takes part in the others' collectives without changing their results; Average still
    divides by the full size. It does so from host memory, whatever `device` is.
    """
    last, _ = native_of(global_process_set).join(finished=False)
    session.current().joins += 1
    return last
