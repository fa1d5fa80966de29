"""How many cores this process may use."""

import os


def usable_cores(cgroup: str = "/sys/fs/cgroup") -> int:
    """Count the cores that the scheduler allows, and no more than a container's quota pays for."""
    cores = len(os.sched_getaffinity(0))
    quota = _words(f"{cgroup}/cpu.max") or (
        _words(f"{cgroup}/cpu/cpu.cfs_quota_us") + _words(f"{cgroup}/cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2 and quota[0].isdigit():  # no limit is "max" in version 2, and -1 in version 1
        cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(cores, 1)


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []
