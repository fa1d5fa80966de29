"""The collectives that move rows without changing them: allgather, broadcast and alltoall."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from roundel._comm import handles
from roundel._comm.calls import Call, Kind, Outcome, adapter_of, run
from roundel._comm.collectives._forms import blocking
from roundel._comm.process_sets import ProcessSet, global_process_set, root_of

T = TypeVar("T")


def allgather(tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set) -> T:
    """Return the members' tensors, joined along the first dimension in rank order. Only it may differ."""
    output: T = handles.only(blocking(Call(Kind.ALLGATHER, [tensor], name, process_set)))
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
    return handles.every(blocking(Call(Kind.ALLGATHER, [*tensors], name, process_set)))


def grouped_allgather_async(
    tensors: Iterable[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `grouped_allgather`, and return its handle."""
    return handles.start(Call(Kind.ALLGATHER, [*tensors], name, process_set), handles.every)


def broadcast(
    tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Return the root's values as a new tensor. `root_rank` is a global rank, even in a subset."""
    output: T = handles.only(blocking(broadcast_call([tensor], root_rank, name, process_set, in_place=False)))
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
    outcome = blocking(Call(Kind.ALLTOALL, [tensor], name, process_set, splits=_counts(splits)))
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
