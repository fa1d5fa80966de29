"""Horovod's collectives on NumPy arrays. No deep-learning framework is needed."""

from roundel._comm import arrays as _arrays  # noqa: F401 - it tells the core how to read them
from roundel._comm import collectives as _collectives
from roundel._comm.collectives import *  # noqa: F403
from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.place import rank, size
from roundel._comm.registration import add_process_set, remove_process_set
from roundel._comm.session import cross_rank, cross_size, is_initialized, local_rank, local_size
from roundel._comm.state import init, shutdown
from roundel._comm.timeline import start_timeline, stop_timeline
from roundel._errors import HorovodInternalError
from roundel.common.process_sets import ProcessSet, global_process_set

__all__ = [
    "HorovodInternalError",
    "ProcessSet",
    "add_process_set",
    "allgather_object",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "remove_process_set",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
__all__ += _collectives.__all__
