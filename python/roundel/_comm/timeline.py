"""A trace of rank 0's collectives, which Perfetto opens."""

import os

from roundel._comm import session
from roundel._comm.settings import flag


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Have rank 0 write a Chrome trace. HOROVOD_TIMELINE must be set, to DYNAMIC or to a first file."""
    current = session.current()
    if not (current.timeline_allowed or os.environ.get("HOROVOD_TIMELINE")):
        raise ValueError("start_timeline needs the environment variable HOROVOD_TIMELINE=DYNAMIC")
    if current.group.rank == 0:
        current.group.start_timeline(os.fsencode(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """Finish the trace, if one is being written."""
    session.current().group.stop_timeline()


def start_from_environment() -> None:
    path = os.environ.get("HOROVOD_TIMELINE", "")
    session.current().timeline_allowed = bool(path)
    if path and path != "DYNAMIC":
        start_timeline(path, flag("HOROVOD_TIMELINE_MARK_CYCLES"))
