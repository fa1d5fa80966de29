"""How much memory a shard may use."""

import os
import re
import resource
from numbers import Real
from pathlib import Path

import pyarrow as pa

from roundel._comm import cgroups, state
from roundel._core.data import trim_heap

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b?)\s*", re.IGNORECASE)
UNLIMITED = 1 << 62


def _parse_size(text: str) -> float | None:
    """A bare letter, as in Spark's and Docker's "4g", is a binary unit."""
    match = _SIZE.fullmatch(text.lower())
    if match is None:
        return None
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return float(number) * int(base ** (" kmgt".index(prefix or " ")))


def resolve_limit(memory_limit: int | str | None) -> int:
    """`memory_limit` in bytes."""
    name = "memory_limit"
    if memory_limit is None:
        name = "ROUNDEL_MEMORY_LIMIT"
        if not (memory_limit := os.environ.get(name, "").strip()):
            return default_limit()
    size = _parse_size(memory_limit) if isinstance(memory_limit, str) else memory_limit
    if isinstance(size, bool) or not isinstance(size, Real) or not size >= 1:
        raise ValueError(
            f"{name} must be a positive number of bytes or a size such as '2GB', not {memory_limit!r}"
        )
    return int(min(size, UNLIMITED))


def default_limit(root: Path = Path("/")) -> int:
    """Half of this rank's share of the memory that it may use. The other half is for the model."""
    memory = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cgroups.memory_limit(str(root))])
    jvm_heap = _parse_size(os.environ.get("SPARK_EXECUTOR_MEMORY", "")) or 0
    ranks = state.local_size() if state.is_initialized() else 1
    share = max(memory - jvm_heap, memory / 10) / ranks
    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    caps.append(int(_parse_size(os.environ.get("PYSPARK_EXECUTOR_MEMORY_MB", "") + "m") or 0))
    # YARN enforces an executor's size without any control group, and Python lives in its overhead.
    caps.append(int((_parse_size(os.environ.get("ROUNDEL_EXECUTOR_OVERHEAD", "")) or jvm_heap) / ranks))
    return int(min([share, *(cap for cap in caps if cap > 0)]) / 2)


def piece_bytes(limit: int) -> int:
    """How much data to read, convert or send at a time."""
    return min(max(limit // 32, 16 << 10), 16 << 20)


def release_unused() -> None:
    """Allocators keep freed memory, which would count against the process on top of what it takes next."""
    pa.default_memory_pool().release_unused()
    trim_heap()
