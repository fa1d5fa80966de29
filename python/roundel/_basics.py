"""What `roundel.keras`, `roundel.tensorflow` and `roundel.jax` all export: the job, its sets and the ops."""

from roundel._comm.collectives import Adasum, Average, Compression, Max, Min, Product, Sum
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

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "rank",
    "remove_process_set",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
