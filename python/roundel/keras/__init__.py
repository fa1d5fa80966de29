"""Horovod's Keras API, for Keras 3 on its torch and TensorFlow backends."""

from roundel._comm.collectives import Adasum, Average, Compression, Max, Min, Product, Sum, barrier
from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.place import rank, size
from roundel._comm.probes import (
    ccl_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
)
from roundel._comm.registration import add_process_set, remove_process_set
from roundel._comm.session import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
)
from roundel._comm.state import init, shutdown
from roundel._comm.timeline import start_timeline, stop_timeline
from roundel._errors import HorovodInternalError
from roundel.common.process_sets import ProcessSet, global_process_set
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
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "Max",
    "Min",
    "PartialDistributedOptimizer",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "reducescatter",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
