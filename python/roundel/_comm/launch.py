"""What a process needs to know to find its group."""

import dataclasses
import os
from collections.abc import Callable, Sequence


@dataclasses.dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    secret: bytes = dataclasses.field(default=b"", repr=False)
    # Called once in each init(). Rank 0 passes its address; the others pass "" and return what rank 0 passed.
    share_address: Callable[[str], str] = str
    one_host: bool = True  # if so, nothing listens beyond loopback
    start_timeout: float | None = None
    interfaces: Sequence[str] = ()
    gathers: bool = False  # whether share_address returns only once every rank has called it
    meeting_port: int | None = None  # share_address listens there, so no rank may take it


def network_id() -> str:
    """Return what is equal for exactly those processes that can reach each other over loopback."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')}"
