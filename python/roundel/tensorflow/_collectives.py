"""Horovod's collectives for TensorFlow. `device_dense` and `device_sparse` have no effect."""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel._comm import objects, session
from roundel._comm.calls import Call, Kind
from roundel._comm.collectives import broadcast_call, reducescatter_call
from roundel._comm.compression import Compression, Compressor, compressed
from roundel._comm.ops import Average, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel._graphs.calls import Place
from roundel._graphs.tensorflow import by_node, in_order, place, reduce_slices


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Reduce a tensor or a variable. `IndexedSlices` give all ranks' rows, unmerged."""
    op, scales = choose_op(op, average, process_set), (prescale_factor, postscale_factor)
    call = Call(Kind.ALLREDUCE, [tensor], name, process_set, False, op, *scales)
    return reduce_mixed(call, compression, ignore_name_scope)[0]


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Reduce several tensors in one call. They may differ in dtype, and be dense or `IndexedSlices`."""
    op, scales = choose_op(op, average, process_set), (prescale_factor, postscale_factor)
    call = Call(Kind.ALLREDUCE, [*tensors], name, process_set, False, op, *scales)
    return reduce_mixed(call, compression, ignore_name_scope)


def reduce_mixed(call: Call, compression: Compressor, ignore_name_scope: bool = False) -> list[Any]:
    session.current()
    is_sparse = [isinstance(each, tf.IndexedSlices) for each in call.tensors]
    dense = [each for each, sparse in zip(call.tensors, is_sparse, strict=True) if not sparse]
    if slices := [each for each, sparse in zip(call.tensors, is_sparse, strict=True) if sparse]:
        if (call.prescale, call.postscale) != (1, 1):
            raise NotImplementedError("IndexedSlices cannot be reduced with a scale factor")
        slices = reduce_slices(slices, call, functools.partial(by_node, ignore_name_scope=ignore_name_scope))
    results = iter(_run(call._replace(tensors=dense), ignore_name_scope, compression)), iter(slices)
    return [next(results[sparse]) for sparse in is_sparse]


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the members' tensors, joined along the first dimension in rank order. Only it may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gather several tensors in one call."""
    return _run(Call(Kind.ALLGATHER, [*tensors], name, process_set), ignore_name_scope)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[j]` consecutive rows to member j, and return the rows received, in the senders' order.

    Without `splits` the parts are equal. With it, the result is a pair: the rows, and how many each sent.
    """
    counts = () if splits is None else tf.convert_to_tensor(splits, dtype_hint=tf.int32)
    if splits is not None and not counts.dtype.is_integer:  # type: ignore[union-attr]
        raise ValueError(f"splits must hold whole numbers, not {splits!r}")
    call = Call(Kind.ALLTOALL, [tf.convert_to_tensor(tensor)], name, process_set, splits=counts)
    (rows,), received = by_node(call, ignore_name_scope)
    return rows if splits is None else (rows, tf.cast(received, tf.int32))


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduce with Sum or Average, and return this member's share of the rows."""
    call = reducescatter_call([tensor], name, op, process_set, prescale_factor, postscale_factor)
    return _run(call, ignore_name_scope, compression)[0]


def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """Reduce and scatter several tensors in one call."""
    call = reducescatter_call([*tensors], None, op, process_set, prescale_factor, postscale_factor)
    return _run(call, False, compression)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's values. `root_rank` is a global rank, even in a subset."""
    return _run(broadcast_call([tensor], root_rank, name, process_set, in_place=False), ignore_name_scope)[0]


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrite a list of variables with the root's values, and return those."""
    variables = list(variables)
    values = list(map(tf.stop_gradient, map(tf.convert_to_tensor, variables)))
    call = broadcast_call(values, root_rank, name or "HorovodBroadcastInplace", process_set, in_place=False)
    values = _run(call, False)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return values


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Give the variables the root's values. They are matched by position. `inplace` has no effect."""
    broadcast_(variables, root_rank, None, process_set)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's object on every member. It is no operation of a graph."""
    _require_eager("broadcast_object", session)
    return objects.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(
    obj: Any, session: None = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every member's object, in rank order. It is no operation of a graph."""
    _require_eager("allgather_object", session)
    return objects.allgather_among(process_set, obj, name)


def join() -> Any:
    """Wait until every rank has joined, and return the rank that did so last, as an int32 tensor."""
    return tf.cast(in_order(Call(Kind.JOIN)).splits[0], tf.int32)


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Return the size of a set as a tensor. A graph reads it as it runs, so it outlives an elastic reset."""
    return place(Place.SIZE, process_set_id, name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Return 1 if this rank is a member and 0 if not, as a tensor. Before `init`, a subset gives -1."""
    return place(Place.INCLUDED, process_set_id, name)


def rank_op(name: str | None = None) -> Any:
    """Return `rank()` as a tensor that a graph reads as it runs."""
    return place(Place.RANK, 0, name)


def local_rank_op(name: str | None = None) -> Any:
    """Return `local_rank()` as a tensor that a graph reads as it runs."""
    return place(Place.LOCAL_RANK, 0, name)


def local_size_op(name: str | None = None) -> Any:
    """Return `local_size()` as a tensor that a graph reads as it runs."""
    return place(Place.LOCAL_SIZE, 0, name)


def _run(call: Call, ignore_name_scope: bool, compression: Compressor = Compression.none) -> list[Any]:
    if not call.tensors:
        return []
    call = call._replace(tensors=list(map(tf.convert_to_tensor, call.tensors)))
    return compressed(call, compression, lambda sent: by_node(sent, ignore_name_scope).tensors)


def _require_eager(function: str, given_session: object) -> None:
    if given_session is not None or not tf.executing_eagerly():
        raise RuntimeError(f"{function} works only eagerly: call it outside tf.function, and with no session")
