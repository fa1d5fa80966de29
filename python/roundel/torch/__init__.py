"""Horovod's PyTorch API."""

# mypy does not follow `__all__ +=`, so what `mpi_ops` passes on is also imported from its source.
from roundel._comm.collectives import *  # noqa: F403
from roundel.numpy import *  # noqa: F403
from roundel.torch import compression as compression
from roundel.torch import elastic, mpi_ops
from roundel.torch.functions import broadcast_optimizer_state, broadcast_parameters
from roundel.torch.mpi_ops import *  # noqa: F403
from roundel.torch.optimizer import DistributedOptimizer
from roundel.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "DistributedOptimizer",
    "SyncBatchNorm",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
]
__all__ += mpi_ops.__all__
