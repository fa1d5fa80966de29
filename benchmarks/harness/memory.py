"""This process's memory, as the kernel counts it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")


def status_bytes(field: str, pid: int | str = "self") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def with_peak(work: Callable[[], Result]) -> tuple[Result, int]:
    """Return the result of `work`, and how far the resident size rose above that at its start."""
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = status_bytes("VmRSS")
    return work(), max(0, status_bytes("VmHWM") - before)
