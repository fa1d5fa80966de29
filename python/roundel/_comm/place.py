"""The rank and the size that a program is told.

Under `virtual_workers` each process trains as a job of one, while the user's code sees the virtual workers.
"""

from roundel._comm import session


def rank() -> int:
    """Return this process's number in the job, from 0."""
    active = session.current()
    return active.group.rank if active.shown is None else active.shown.rank


def size() -> int:
    """Return the number of ranks in the job."""
    active = session.current()
    return active.group.size if active.shown is None else active.shown.size
