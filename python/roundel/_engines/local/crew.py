"""Running a task in fresh Python processes."""

import os
import pickle
import sys
from collections.abc import Sequence

from roundel._comm.channel import Message
from roundel._engines.local.processes import Placement, ProcessCrew, python_command
from roundel._job.output import Output
from roundel._job.task import Task

PROGRAM = "roundel._engines.local.program"


class TaskCrew(ProcessCrew):
    """Each rank gets the task, and its own of `parts`, once it has called the driver."""

    # A worker that has sent its result may run exit handlers and flush files, but not hold up the driver.
    _linger_seconds = 10.0

    def __init__(
        self, task: Task, placement: Placement, output: Output | None = None, parts: Sequence[object] = ()
    ) -> None:
        self._task, self._parts = pickle.dumps(task), parts
        self._path = [os.path.abspath(entry) for entry in sys.path]
        command = python_command(placement.python, PROGRAM)
        super().__init__(command, placement, output or Output(placement.size), greet=self._greet)

    def stop(self, cause: BaseException | None) -> None:
        try:
            super().stop(cause)
        finally:  # the relay and a traceback refer to this object, which must not keep the rows
            self._parts = ()

    def _share_of(self, rank: int) -> tuple[object, list[str], bool]:
        """Return a rank's part, where it finds modules, and whether that is only after its Python's own."""
        return (
            self._parts[rank] if self._parts else None,
            self._path,
            self._placement.python != sys.executable,
        )

    def _greet(self, rank: int) -> Message:
        part, path, other_python = self._share_of(rank)
        buffers: list[pickle.PickleBuffer] = []  # these are sent from where they lie
        blobs = [self._task, pickle.dumps(part, 5, buffer_callback=buffers.append)]
        return Message(
            "work",
            [*blobs, *(each.raw() for each in buffers)],
            path=path,
            other_python=other_python,
            argv=sys.argv,
        )
