"""Which of its host's GPUs a worker trains on."""

import os
from collections.abc import Mapping, Sequence

ASSIGNED = "ROUNDEL_ASSIGNED_GPU"  # where an engine puts the address of the GPU that it reserved for a worker
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def reservation() -> dict[str, str]:
    """Return the variables that say which GPU is this worker's."""
    return {name: os.environ[name] for name in (ASSIGNED, _VISIBLE) if name in os.environ}


def gpu_index(
    count: int,
    local_rank: int,
    environment: Mapping[str, str] = os.environ,
    peers: Sequence[Mapping[str, str]] = (),
) -> int:
    """Return the worker's place among the `count` GPUs that its framework sees.

    An address names a visible GPU, or else is its place. All `peers` that see the same ones must go one way.
    """
    assigned = environment.get(ASSIGNED)
    if assigned and environment.get("HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX") != "1":
        visible = [name.strip() for name in environment.get(_VISIBLE, "").split(",")]
        alike = (peer for peer in peers if peer.get(_VISIBLE) == environment.get(_VISIBLE))
        if {assigned, *(peer.get(ASSIGNED, assigned) for peer in alike)} <= set(visible[:count]):
            return visible.index(assigned)
        if assigned.isdecimal() and int(assigned) < count:
            return int(assigned)
    return local_rank % count
