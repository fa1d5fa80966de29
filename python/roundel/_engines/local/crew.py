"""Running a task in fresh Python processes."""

import math
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from roundel._comm import settings
from roundel._comm.channel import Blob, Message
from roundel._engines.local.agent import PROGRAM
from roundel._engines.local.agent_handles import python_command
from roundel._engines.local.hosts import place_ranks
from roundel._engines.local.processes import Placement, ProcessCrew
from roundel._job.engine import Offer, Source, Workers
from roundel._job.output import Output
from roundel._job.task import Task


class TaskCrew(ProcessCrew):
    """Each rank gets the task, and its own of `parts`, once it has called the driver."""

    # A worker that has sent its result may run exit handlers and flush files, but not hold up the driver.
    _linger_seconds = 10.0

    def __init__(
        self, task: Task, placement: Placement, output: Output | None = None, parts: Sequence[object] = ()
    ) -> None:
        self._task, self._parts = _pieces(task), parts
        self._path = [os.path.abspath(entry) for entry in sys.path]
        command = python_command(placement.python, PROGRAM)
        super().__init__(command, placement, output or Output(placement.size), greet=self._greet)

    def stop(self, cause: BaseException | None) -> None:
        try:
            super().stop(cause)
        finally:  # the relay and a traceback refer to this object, which must not keep the rows
            self._task, self._parts = [], ()

    def _share_of(self, rank: int) -> tuple[object, list[str], bool]:
        """Return a rank's part, where it finds modules, and whether that is only after its Python's own."""
        return (
            self._parts[rank] if self._parts else None,
            self._path,
            self._placement.python != sys.executable,
        )

    def _greet(self, rank: int) -> Message:
        part, path, other_python = self._share_of(rank)
        return Message(
            "work",
            [*self._task, *_pieces(part)],
            task_blobs=len(self._task),
            path=path,
            other_python=other_python,
            argv=sys.argv,
        )


def offer_here(workers: Workers) -> Offer:
    """This machine has room for any number of processes, or else for one on each GPU."""
    most = (workers.use_gpu is not False and workers.count_gpus()) or math.inf
    return Offer(
        room=lambda running: max(most, workers.least) - running,
        hire=lambda task: TaskCrew(task, Placement(place_ranks(1))),
        timeout=settings.start_timeout(),
        loopback_only=True,
    )


def parts_of(source: Source, task: Task, split: Callable[[Source, Any], Sequence[Any]]) -> Sequence[Any]:
    """Return each rank's part, given how to `split` some columns of one frame."""
    from roundel._data.held_out import HELD_OUT, BothParts  # a job without data starts sooner without pyarrow

    assert task.shard is not None
    if source.held_out is None:
        return split(source, task.shard.columns)
    columns = [name for name in task.shard.columns or () if name != HELD_OUT]
    return list(map(BothParts, split(source, columns), split(source.held_out, columns)))


def _pieces(obj: object) -> list[Blob]:
    """Return a pickle and its buffers, which are sent from where they lie."""
    buffers: list[pickle.PickleBuffer] = []
    return [pickle.dumps(obj, 5, buffer_callback=buffers.append), *(each.raw() for each in buffers)]
