"""How many cores this process may use."""

import os

from roundel._comm import cgroups


def usable_cores(root: str = "/") -> int:
    """Count the cores that the scheduler allows, and no more than a container's quota pays for."""
    return max(int(min(len(os.sched_getaffinity(0)), cgroups.cpu_quota(root))), 1)
