"""The engine that runs a function in fresh Python processes."""

import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from roundel._channel import Blob, Message
from roundel._engine.output import Output
from roundel._engine.processes import Placement, ProcessJob, python_command
from roundel._engine.supervisor import OnEvent
from roundel._engine.task import Task

# A worker that has sent its result may still run exit handlers and flush files, but not hold up the driver.
_LINGER_SECONDS = 10.0


def run_task(
    task: Task,
    placement: Placement,
    output: Output,
    parts: Sequence[object] = (),
    on_event: OnEvent | None = None,
) -> list[Any]:
    """Run `task` on every rank, each with its own of `parts`, and return the results by rank."""
    pickled_task = pickle.dumps(task)
    path = [os.path.abspath(entry) for entry in sys.path]

    def greet(rank: int) -> Message:
        blobs = [pickled_task, *(_pickle_in_place(parts[rank]) if parts else ())]
        other_python = placement.python != sys.executable
        return Message("work", blobs, path=path, other_python=other_python, argv=sys.argv)

    job = ProcessJob(placement, output, greet=greet, on_event=on_event)
    job.run(python_command(placement.python, "roundel._engine.worker"), _LINGER_SECONDS)
    return [pickle.loads(job.supervisor.results.pop(rank)[0]) for rank in range(placement.size)]


def _pickle_in_place(part: object) -> list[Blob]:
    """Return the pickle, then its buffers, which are sent from where they lie."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(part, protocol=5, buffer_callback=buffers.append)
    return [pickled, *(buffer.raw() for buffer in buffers)]
