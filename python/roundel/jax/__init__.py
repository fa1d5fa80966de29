"""Collectives for JAX, on pytrees and under `jit` and `grad`, and a distributed Optax optimizer."""

from roundel import _basics
from roundel._basics import *  # noqa: F403
from roundel._comm.collectives import barrier, join
from roundel._comm.objects import allgather_object, broadcast_object
from roundel.jax._collectives import allgather, allreduce, alltoall, broadcast, reducescatter
from roundel.jax._optimizer import DistributedOptimizer

__all__ = [
    "DistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "join",
    "reducescatter",
]
__all__ += _basics.__all__
