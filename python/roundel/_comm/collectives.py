"""Horovod's collectives. The same functions take torch tensors and NumPy arrays."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from roundel import _core
from roundel._comm import handles, session
from roundel._comm.calls import Call, Kind, Outcome, adapter_of, adapters, run
from roundel._comm.compression import Compression, Compressor, NoneCompressor, compressed
from roundel._comm.handles import poll, synchronize
from roundel._comm.ops import Adasum, Average, Max, Min, Product, Sum, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set, native_of, natives, refuse, root_of
from roundel._errors import HorovodInternalError

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "synchronize",
]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _with_shortcut(function: F) -> F:
    return cast(F, functools.update_wrapper(_core.allreduce_shortcut(function, natives), function))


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
    output = _compressed(call, compression)[0]
    return output


@_with_shortcut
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
    return _compressed(call, compression)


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


def allgather(tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set) -> T:
    """Return the members' tensors, joined along the first dimension in rank order. Only it may differ."""
    output: T = handles.only(_blocking(Call(Kind.ALLGATHER, [tensor], name, process_set)))
    return output


def allgather_async(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start an `allgather`, and return its handle."""
    return handles.start(Call(Kind.ALLGATHER, [tensor], name, process_set), handles.only)


def grouped_allgather(
    tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[T, ...]:
    """Gather several tensors in one call, matched by position."""
    return handles.every(_blocking(Call(Kind.ALLGATHER, [*tensors], name, process_set)))


def grouped_allgather_async(
    tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `grouped_allgather`, and return its handle."""
    return handles.start(Call(Kind.ALLGATHER, [*tensors], name, process_set), handles.every)


def broadcast(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Return the root's values as a new tensor. `root_rank` is a global rank, even in a subset."""
    output: T = handles.only(
        _blocking(broadcast_call([tensor], root_rank, name, process_set, in_place=False))
    )
    return output


def broadcast_(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Like `broadcast`, but in place."""
    run(broadcast_call([tensor], root_rank, name, process_set, in_place=True))
    return tensor


def broadcast_async(
    tensor: Any, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `broadcast`, and return its handle."""
    return handles.start(broadcast_call([tensor], root_rank, name, process_set, in_place=False), handles.only)


def broadcast_async_(
    tensor: Any, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `broadcast_`, and return its handle."""
    return handles.start(broadcast_call([tensor], root_rank, name, process_set, in_place=True), handles.only)


def alltoall(
    tensor: Any, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Send `splits[j]` consecutive rows to member j, and return the rows received, in the senders' order.

    Without `splits` the parts are equal. With it, the result is a pair: the rows, and how many each sent.
    """
    outcome = _blocking(Call(Kind.ALLTOALL, [tensor], name, process_set, splits=_counts(splits)))
    return handles.only(outcome) if splits is None else _with_splits(splits, outcome)


def alltoall_async(
    tensor: Any, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start an `alltoall`, and return its handle, whose result is always the pair."""
    return handles.start(
        Call(Kind.ALLTOALL, [tensor], name, process_set, splits=_counts(splits)),
        functools.partial(_with_splits, splits),
    )


def broadcast_call(
    tensors: list[Any], root_rank: int, name: str | None, process_set: ProcessSet, in_place: bool
) -> Call:
    return Call(Kind.BROADCAST, tensors, name, process_set, in_place, root=root_of(root_rank))


def _counts(splits: Any) -> list[int]:
    if splits is None:
        return []
    if not isinstance(splits, list | tuple) and hasattr(splits, "dtype"):
        # Horovod refuses other tensors, but NumPy's usual integer is int64.
        allowed = ("int32", "torch.int32", "int64")
        if str(splits.dtype) not in allowed or splits.ndim != 1:
            raise ValueError(
                f"splits must be a list or a 1-d int32 tensor, not {splits.ndim}-d with dtype {splits.dtype}"
            )
        splits = splits.tolist()
    try:
        counts = [operator.index(count) for count in splits]
    except TypeError:
        raise ValueError(f"splits must hold whole numbers, not {splits!r}") from None
    if not counts:
        raise ValueError("splits is empty, but needs one entry for each rank")
    return counts


def _with_splits(given: Any, outcome: Outcome) -> tuple[Any, Any]:
    return outcome.tensors[0], adapter_of(outcome.tensors).int32_vector(outcome.splits, beside=given)


def reducescatter(
    tensor: T,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> T:
    """Reduce with Sum or Average, and return this member's share of the rows.

    Shares are consecutive and in rank order. Where the rows do not divide, the first members get one more.
    """
    output: T = _compressed(
        reducescatter_call([tensor], name, op, process_set, prescale_factor, postscale_factor), compression
    )[0]
    return output


def reducescatter_async(
    tensor: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `reducescatter`, and return its handle."""
    return handles.start(
        reducescatter_call([tensor], name, op, process_set, prescale_factor, postscale_factor), handles.only
    )


def grouped_reducescatter(
    tensors: Iterable[T],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[T]:
    """Reduce and scatter several tensors in one call, matched by position."""
    return _compressed(
        reducescatter_call([*tensors], name, op, process_set, prescale_factor, postscale_factor), compression
    )


def grouped_reducescatter_async(
    tensors: Iterable[Any],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `grouped_reducescatter`, and return its handle."""
    return handles.start(
        reducescatter_call([*tensors], name, op, process_set, prescale_factor, postscale_factor),
        handles.every,
    )


def reducescatter_call(
    tensors: list[Any], name: str | None, op: int, process_set: ProcessSet, prescale: float, postscale: float
) -> Call:
    if op not in (Average, Sum):
        raise HorovodInternalError(f"reducescatter takes only op=Sum or op=Average, not op={op!r}")
    return Call(Kind.REDUCESCATTER, tensors, name, process_set, False, op, prescale, postscale)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every member has called it."""
    session.catch_up()
    native_of(process_set).run(Call(Kind.BARRIER), [], [], None)


def join(device: int = -1) -> int:
    """Wait until every rank has joined, and return the rank that did so last.

    Meanwhile this rank takes part in the others' collectives without changing their results; Average still
    divides by the full size. It does so from host memory, whatever `device` is.
    """
    session.catch_up()
    last, _ = native_of(global_process_set).join(finished=False)
    session.current().joins += 1
    return last


def _blocking(call: Call) -> Outcome:
    native_of(call.process_set)
    return adapter_of(call.tensors).run_differentiably(call)


def _compressed(call: Call, compression: Compressor) -> list[Any]:
    return compressed(call, compression, lambda sent: _blocking(sent).tensors)
