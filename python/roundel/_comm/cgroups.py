"""The limits of this process's control group and of those above it, under cgroups 1 and 2."""

import contextlib
import math
import os
from collections.abc import Iterator


def memory_limit(root: str = "/") -> float:
    limits = _numbers(root, "memory", ["memory.limit_in_bytes"], "memory.max")
    return min((size for (size,) in limits), default=math.inf)


def cpu_quota(root: str = "/") -> float:
    """Return the cores that the quota pays for."""
    quotas = _numbers(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    return min((time / period for time, period in quotas if time > 0), default=math.inf)


def _numbers(root: str, controller: str, in_version_1: list[str], in_version_2: str) -> Iterator[list[int]]:
    with contextlib.suppress(OSError):
        for line in _read(root, "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            steps, names = [*filter(None, group.split("/"))], in_version_1 if controllers else [in_version_2]
            for depth in range(len(steps) + 1):
                folder = os.path.join(root, "sys/fs/cgroup", controllers, *steps[:depth])
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield [int(word) for name in names for word in _read(folder, name).split()]


def _read(folder: str, name: str) -> str:
    with open(os.path.join(folder, name)) as file:
        return file.read()
