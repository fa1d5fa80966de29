"""Horovod's TensorFlow API."""

# TensorFlow is imported on first use, since `roundel.tensorflow.keras` works on Keras's other backends too.
from typing import TYPE_CHECKING

from roundel import _basics
from roundel._basics import *  # noqa: F403
from roundel._lazy import lazy_exports

if TYPE_CHECKING:
    from roundel.tensorflow import elastic as elastic
    from roundel.tensorflow._collectives import *  # noqa: F403
    from roundel.tensorflow._layers import *  # noqa: F403
    from roundel.tensorflow._probes import *  # noqa: F403
    from roundel.tensorflow._tape import *  # noqa: F403
    from roundel.tensorflow._wrapper import *  # noqa: F403

_SOURCES = {
    "allgather": "roundel.tensorflow._collectives",
    "allgather_object": "roundel.tensorflow._collectives",
    "allreduce": "roundel.tensorflow._collectives",
    "alltoall": "roundel.tensorflow._collectives",
    "broadcast": "roundel.tensorflow._collectives",
    "broadcast_": "roundel.tensorflow._collectives",
    "broadcast_object": "roundel.tensorflow._collectives",
    "broadcast_variables": "roundel.tensorflow._collectives",
    "grouped_allgather": "roundel.tensorflow._collectives",
    "grouped_allreduce": "roundel.tensorflow._collectives",
    "grouped_reducescatter": "roundel.tensorflow._collectives",
    "join": "roundel.tensorflow._collectives",
    "local_rank_op": "roundel.tensorflow._collectives",
    "local_size_op": "roundel.tensorflow._collectives",
    "process_set_included_op": "roundel.tensorflow._collectives",
    "rank_op": "roundel.tensorflow._collectives",
    "reducescatter": "roundel.tensorflow._collectives",
    "size_op": "roundel.tensorflow._collectives",
    "SyncBatchNormalization": "roundel.tensorflow._layers",
    "cuda_built": "roundel.tensorflow._probes",
    "nccl_built": "roundel.tensorflow._probes",
    "rocm_built": "roundel.tensorflow._probes",
    "DistributedGradientTape": "roundel.tensorflow._tape",
    "PartialDistributedGradientTape": "roundel.tensorflow._tape",
    "DistributedOptimizer": "roundel.tensorflow._wrapper",
    "elastic": "roundel.tensorflow.elastic",
}

__getattr__, __dir__ = lazy_exports(__name__, _SOURCES)
__all__ = [*_basics.__all__, *_SOURCES]  # noqa: PLE0604
