"""`DistributedOptimizer`, with the arguments that Horovod has at `horovod.tensorflow`."""

from typing import Any

from roundel._comm.compression import Compression, Compressor
from roundel._comm.ops import Average
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel.keras import _optimizer


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """See `roundel.keras.DistributedOptimizer`. `use_locking` has no effect."""
    arguments = dict(locals())
    del arguments["use_locking"]
    return _optimizer.DistributedOptimizer(**arguments)
