"""Reducescatter, in all its forms."""

from collections.abc import Iterable
from typing import Any, TypeVar

from roundel._comm import handles
from roundel._comm.calls import Call, Kind
from roundel._comm.collectives._forms import compressed
from roundel._comm.compression import Compression, Compressor
from roundel._comm.ops import Average, Sum
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel._errors import HorovodInternalError

T = TypeVar("T")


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
    output: T = compressed(
        _call([tensor], name, op, process_set, prescale_factor, postscale_factor), compression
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
        _call([tensor], name, op, process_set, prescale_factor, postscale_factor), handles.only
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
    return compressed(
        _call([*tensors], name, op, process_set, prescale_factor, postscale_factor), compression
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
        _call([*tensors], name, op, process_set, prescale_factor, postscale_factor), handles.every
    )


def _call(
    tensors: list[Any], name: str | None, op: int, process_set: ProcessSet, prescale: float, postscale: float
) -> Call:
    if op not in (Average, Sum):
        raise HorovodInternalError(f"reducescatter takes only op=Sum or op=Average, not op={op!r}")
    return Call(Kind.REDUCESCATTER, tensors, name, process_set, False, op, prescale, postscale)
