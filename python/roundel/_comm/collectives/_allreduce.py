"""Allreduce, in all its forms."""

from collections.abc import Iterable
from typing import Any, TypeVar

from roundel._comm import handles
from roundel._comm.calls import Call, Kind, adapters, run
from roundel._comm.collectives._forms import compressed
from roundel._comm.compression import Compression, Compressor, NoneCompressor
from roundel._comm.ops import Average, Sum, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set, natives, refuse

T = TypeVar("T")


def allreduce(
    tensor: T,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Return `postscale_factor * op(prescale_factor * tensor)` over the set's members, as a new tensor.

    `op` defaults to Average. Calls pair up across ranks by `name`, or without one in the order made.
    """
    # A small allreduce takes about a microsecond, so the usual case makes no call that it can spare.
    if average is not None or op not in (Average, Sum):
        op = Average if op is None and average is None else choose_op(op, average, process_set)
    native = natives.get(process_set.process_set_id) or refuse(process_set)
    if compression is NoneCompressor and not getattr(tensor, "requires_grad", False):
        output: T = adapters[type(tensor)].empty_like(tensor)
        if native.allreduce(tensor, output, name, op, prescale_factor, postscale_factor):
            return output
    call = Call(Kind.ALLREDUCE, [tensor], name, process_set, False, op, prescale_factor, postscale_factor)
    output = compressed(call, compression)[0]
    return output


def allreduce_(
    tensor: T,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Like `allreduce`, but in place."""
    if average is not None or op not in (Average, Sum):
        op = Average if op is None and average is None else choose_op(op, average, process_set)
    native = natives.get(process_set.process_set_id) or refuse(process_set)
    if not native.allreduce(tensor, tensor, name, op, prescale_factor, postscale_factor):
        run(Call(Kind.ALLREDUCE, [tensor], name, process_set, True, op, prescale_factor, postscale_factor))
    return tensor


def allreduce_async(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce`, and return its handle. The tensor must stay untouched until it completes."""
    op = choose_op(op, average, process_set)
    call = Call(Kind.ALLREDUCE, [tensor], name, process_set, False, op, prescale_factor, postscale_factor)
    return handles.start(call, handles.only)


def allreduce_async_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce_`, and return its handle."""
    op = choose_op(op, average, process_set)
    call = Call(Kind.ALLREDUCE, [tensor], name, process_set, True, op, prescale_factor, postscale_factor)
    return handles.start(call, handles.only)


def grouped_allreduce(
    tensors: Iterable[T],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Reduce several tensors in one call, matched by position."""
    op = choose_op(op, average, process_set)
    call = Call(Kind.ALLREDUCE, [*tensors], name, process_set, False, op, prescale_factor, postscale_factor)
    return compressed(call, compression)


def grouped_allreduce_(
    tensors: Iterable[T],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[T, ...]:
    """Like `grouped_allreduce`, but in place."""
    op = choose_op(op, average, process_set)
    call = Call(Kind.ALLREDUCE, [*tensors], name, process_set, True, op, prescale_factor, postscale_factor)
    return handles.every(run(call))


def grouped_allreduce_async(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce`, and return its handle."""
    op = choose_op(op, average, process_set)
    call = Call(Kind.ALLREDUCE, [*tensors], name, process_set, False, op, prescale_factor, postscale_factor)
    return handles.start(call, handles.every)


def grouped_allreduce_async_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce_`, and return its handle."""
    op = choose_op(op, average, process_set)
    call = Call(Kind.ALLREDUCE, [*tensors], name, process_set, True, op, prescale_factor, postscale_factor)
    return handles.start(call, handles.every)
