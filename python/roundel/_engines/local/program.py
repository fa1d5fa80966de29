"""The program that a worker runs when Roundel starts the process itself."""

import contextlib
import faulthandler
import pickle
import sys
from collections.abc import Iterator

from roundel._comm.channel import Blob
from roundel._comm.launchers import own
from roundel._job import worker
from roundel._job.link import Link


class _Seat(worker.Seat):
    def __init__(self, job: own.Job, link: Link, part: list[Blob]) -> None:
        self.launch, self.link, self._part = job.launch(), link, part

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()

    def rows(self) -> object:
        pickled, *buffers = self._part
        self._part.clear()  # the shard alone decides how long the rows are kept
        return pickle.loads(pickled, buffers=buffers)


def main() -> None:
    faulthandler.enable()  # a crash in native code then leaves a traceback for the driver to show
    job = own.Job.take_from_environment()
    link = Link(job.address, job.secret, rank=job.rank)
    link.start_pulse()
    if (work := link.channel.receive()) is None:
        sys.exit("roundel: the driver went away before it had sent the work")
    link.watch()
    sys.path[:] = [*sys.path, *work["path"]] if work["other_python"] else work["path"]
    sys.argv[:] = work["argv"]
    (task, *buffers), part = work.blobs[: work["task_blobs"]], list(work.blobs[work["task_blobs"] :])
    del work
    worker.work(pickle.loads(task, buffers=buffers), _Seat(job, link, part))
    if not link.result_arrived:
        sys.exit("roundel: the result could not be sent to the driver")
