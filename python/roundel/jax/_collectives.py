"""The collectives. Each takes a pytree of arrays, and sends all its leaves in one call."""

from typing import TypeVar

import jax

from roundel._comm.calls import Call, Kind
from roundel._comm.collectives import broadcast_call, reducescatter_call
from roundel._comm.compression import Compression, Compressor, compressed
from roundel._comm.ops import Average, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel._graphs.jax import as_array, collective

T = TypeVar("T")


def allreduce(
    tree: T,
    op: int = Average,
    *,
    name: str | None = None,
    compression: Compressor = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Return `postscale_factor * op(prescale_factor * leaf)` over the set's members, for each leaf.

    Calls pair up in the order made, or else by `name`, with which a jitted function starts sooner.
    """
    op, scales = choose_op(op, None, process_set), (prescale_factor, postscale_factor)
    return _over(tree, Call(Kind.ALLREDUCE, (), name, process_set, False, op, *scales), compression)


def allgather(tree: T, *, name: str | None = None, process_set: ProcessSet = global_process_set) -> T:
    """Join the members' arrays along the first dimension. Outside `jit` and `grad`, it may differ."""
    return _over(tree, Call(Kind.ALLGATHER, (), name, process_set))


def broadcast(
    tree: T, root_rank: int, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Return the root's values, such as its parameters and its optimizer's state."""
    return _over(tree, broadcast_call([], root_rank, name, process_set, in_place=False))


def reducescatter(
    tree: T, op: int = Average, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Reduce with Sum or Average, and return this member's share of each leaf's rows."""
    return _over(tree, reducescatter_call([], name, op, process_set, 1.0, 1.0))


def alltoall(tree: T, *, name: str | None = None, process_set: ProcessSet = global_process_set) -> T:
    """Cut each leaf's rows into equal parts, send part j to member j, and join the parts that arrive."""
    leaves, structure = jax.tree.flatten(tree)
    names = [name and f"{name}.{i}" for i in range(len(leaves))]
    sent = (Call(Kind.ALLTOALL, [leaf], its, process_set) for leaf, its in zip(leaves, names, strict=True))
    result: T = jax.tree.unflatten(structure, [collective(call)[0] for call in sent])
    return result


def _over(tree: T, call: Call, compression: Compressor = Compression.none) -> T:
    leaves, structure = jax.tree.flatten(tree)
    leaves = list(map(as_array, leaves))
    sent = [jax.random.key_data(each) if _is_key(each) else each for each in leaves]
    received = zip(compressed(call._replace(tensors=sent), compression, collective), leaves, strict=True)
    leaves = [
        jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if _is_key(old) else new
        for new, old in received
    ]
    result: T = jax.tree.unflatten(structure, leaves)
    return result


def _is_key(array: jax.Array) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))
