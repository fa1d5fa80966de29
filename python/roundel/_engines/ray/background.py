"""Calls that the driver does not wait for.

A rank's own `ObjectRef` could only say that its actor was killed, when the cause was another rank's failure.
So the caller gets references from a clerk: an actor that takes no CPU, and passes on either the rank's result
or the driver's verdict.
"""

import asyncio
import contextlib
import threading
from typing import Any

import ray
from ray.exceptions import RayError

from roundel._engines.ray.crew import RayCrew
from roundel._engines.ray.pickling import RayPickled
from roundel._engines.ray.team import Team
from roundel._errors import WorkerError

_UNLIMITED = 1 << 20


class _Opened:
    """Turns into the pickled object where it is unpickled, so the clerk need not import what they need."""

    def __init__(self, pickled: RayPickled) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return RayPickled.open, (self._pickled,)


class _Clerk:
    def __init__(self) -> None:
        self._verdict: Exception | None = None
        self._judged = asyncio.Event()

    async def result(self, unresolved: list[Any]) -> _Opened:
        with contextlib.suppress(RayError):
            if isinstance(answer := await unresolved[0], RayPickled):
                return _Opened(answer)
        await self._judged.wait()
        assert self._verdict is not None
        raise self._verdict.with_traceback(None)

    async def judge(self, verdict: list[Exception]) -> None:
        self._verdict = self._verdict or verdict[0]
        self._judged.set()


_Actor: Any = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")(_Clerk)


class Background:
    """One team's calls."""

    def __init__(self, team: Team) -> None:
        # Each waiting call takes one of the actor's places, and the verdict must always find one.
        self._clerk = _Actor.options(max_concurrency=_UNLIMITED).remote()
        self._threads: list[threading.Thread] = []
        team.last_rites.append(self._close)

    @property
    def busy(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def serve(self, crew: RayCrew) -> list[Any]:
        """Return a reference to each rank's result."""
        if (clerk := self._clerk) is None:  # an earlier call has failed this moment
            crew.attend()
        results = [clerk.result.remote([ref]) for ref in crew.refs]
        thread = threading.Thread(target=_wait, args=(crew,), name="roundel-call", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return results

    def join(self, timeout: float | None = None) -> None:
        for thread in self._threads:
            thread.join(timeout)

    def _close(self, cause: BaseException | None) -> None:
        """With no handle left, the clerk ends as soon as its references have their values."""
        clerk, self._clerk = self._clerk, None
        if not isinstance(cause, WorkerError):
            why = "" if cause is None else f", because of {cause!r}"
            cause = RuntimeError(f"the RayExecutor was shut down before the call had ended{why}")
        clerk.judge.remote([cause])


def _wait(crew: RayCrew) -> None:
    with contextlib.suppress(BaseException):  # the team keeps it, for the clerk and for the next call
        crew.attend()
