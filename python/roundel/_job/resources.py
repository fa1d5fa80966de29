"""The cores and the GPU that a worker may use."""

import os
from collections.abc import Mapping, Sequence

from roundel._comm import cgroups

ASSIGNED = "ROUNDEL_ASSIGNED_GPU"  # where an engine puts the address of the GPU that it reserved for a worker
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def usable_cores(root: str = "/") -> int:
    """Count the cores that the scheduler allows, and no more than a container's quota pays for."""
    return max(int(min(len(os.sched_getaffinity(0)), cgroups.cpu_quota(root))), 1)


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
