"""Horovod's Keras API, for Keras 3 on its torch, TensorFlow and JAX backends."""

from roundel import _basics
from roundel._basics import *  # noqa: F403
from roundel._comm.collectives import barrier
from roundel._comm.objects import allgather_object, broadcast_object
from roundel.keras import callbacks, elastic
from roundel.keras._collectives import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    broadcast_variables,
    reducescatter,
)
from roundel.keras._optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from roundel.keras._probes import cuda_built, nccl_built, rocm_built

__all__ = [
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "cuda_built",
    "elastic",
    "load_model",
    "nccl_built",
    "reducescatter",
    "rocm_built",
]
__all__ += _basics.__all__
