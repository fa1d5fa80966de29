"""The group, its probes and its collectives, at the path where Horovod has them. No MPI is involved."""

import inspect as _inspect

from roundel import numpy as _numpy
from roundel._comm import collectives as _collectives
from roundel._comm.collectives import *  # noqa: F403 - mypy does not see them through roundel.numpy
from roundel._comm.probes import (
    ccl_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
)
from roundel._comm.session import is_homogeneous
from roundel.numpy import *  # noqa: F403
from roundel.torch import _adapter  # noqa: F401 - it tells the core how to read tensors
from roundel.torch._compiling import uncompiled as _uncompiled
from roundel.torch._probes import cuda_built, nccl_built, rocm_built
from roundel.torch._sparse import sparse_allreduce_async

__all__ = [
    "ccl_built",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "is_homogeneous",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rocm_built",
    "sparse_allreduce_async",
]
__all__ += _numpy.__all__

for _name in (*_collectives.__all__, "allgather_object", "broadcast_object"):
    if _inspect.isfunction(_member := _inspect.unwrap(getattr(_numpy, _name))):
        _uncompiled(_member)
