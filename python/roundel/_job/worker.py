"""A worker's life, which is the same on every engine: join the group, build the shard, call, and report."""

import contextlib
import os
import time
from typing import Any, NamedTuple

from roundel import _core
from roundel._comm import state
from roundel._comm.launch import Launch
from roundel._job import events
from roundel._job.failure import Failure, InputError
from roundel._job.link import Link
from roundel._job.task import ShardOptions, Task
from roundel._pickling import Pickled


class StartTimes(NamedTuple):
    """The seconds that this worker took to reach the task's function."""

    start_up: float = 0.0  # joining the group and importing what the function needs
    hand_off: float = 0.0  # receiving and balancing the rows


start_times = StartTimes()
_owns_process = False


def keep_freed_memory() -> None:
    """Spare each step the page faults of its tensors, unless the process or its allocator is another's."""
    is_tuned = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if _owns_process and not is_tuned and "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        _core.data.keep_freed_memory()


class Seat:
    """What an engine gives one rank. The defaults suit a process that is the job's own."""

    launch: Launch
    link: Link | None
    owns_process = True  # whether it ends with the job
    sends_result = True  # over the link, and not by a route of the engine's

    def surroundings(self) -> contextlib.AbstractContextManager[None]:
        """Set the process up for the call, and put it back afterwards."""
        return contextlib.nullcontext()

    def prepare(self) -> None:
        """Called before any of the user's code. A task that has a shard has formed its group by then."""

    def rows(self) -> Any:
        """Return this rank's, as anything that a `Shard` takes."""

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return fn(*args, **kwargs)

    def finish(self) -> None:
        """Wait for every rank's call to have returned."""
        if lost := state.finish():
            raise lost
        state.set_launch(None)


def work(task: Task, seat: Seat) -> Pickled:
    """Be one rank. Its result or its failure goes to the driver, if there is a link, and to the engine.

    A rank that fails stays in its group, so that the failure is reported before any peer notices.
    """
    link = seat.link
    try:
        with seat.surroundings():
            events.set_link(link)
            result = _perform(task, seat)
    except BaseException as error:
        if link is not None:
            link.fail(Failure.from_exception(seat.launch.rank, error))
        raise
    else:
        if link is not None:
            link.succeed(result.blobs() if seat.sends_result else ())
        return result
    finally:
        events.set_link(None)
        if link is not None:
            link.close()


def _perform(task: Task, seat: Seat) -> Pickled:
    global start_times, _owns_process
    began, _owns_process = time.perf_counter(), seat.owns_process
    state.set_launch(seat.launch)
    if task.shard is not None:
        state.init()
    seat.prepare()
    fn, args, kwargs = task.call.open()
    if task.shard is not None:
        started = time.perf_counter()
        args = (_make_shard(seat.rows(), task.shard), *args)
        start_times = StartTimes(started - began, time.perf_counter() - started)
    result = type(task.call)(seat.call(fn, args, kwargs))
    seat.finish()
    return result


def _make_shard(rows: Any, options: ShardOptions) -> Any:
    from roundel._data.shard import Shard  # NumPy and pyarrow would slow the start of a job without data

    try:
        return Shard(rows, balance=bool(options.balance), memory_limit=options.memory_limit)
    except ValueError as error:
        raise InputError(str(error)) from error
