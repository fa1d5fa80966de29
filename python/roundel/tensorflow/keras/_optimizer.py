"""`DistributedOptimizer`, whose later arguments Horovod orders differently here."""

from typing import Any

from roundel._comm.compression import Compression, Compressor
from roundel._comm.ops import Average
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel.keras import _optimizer


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """See `roundel.keras.DistributedOptimizer`."""
    return _optimizer.DistributedOptimizer(**locals())
