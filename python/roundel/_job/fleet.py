"""The crews of an elastic job, each of which is started and attended on a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterable

from roundel._comm.channel import Message
from roundel._job.engine import Crew
from roundel._job.relay import Inbox

_STOP_SECONDS = 30.0
_RECALL_SECONDS = 1.0


class Fleet:
    """A crew is known by its first seat. The inbox gets "ended", with its `results` or its `error`."""

    def __init__(self, inbox: Inbox) -> None:
        self.crews: dict[int, Crew] = {}
        self._inbox = inbox
        self._threads: dict[int, threading.Thread] = {}
        self._stopped: set[int] = set()
        self._next_recall = 0.0

    def start(self, seat: int, make: Callable[[], Crew], shown_as: int) -> None:
        """The output of its first rank is marked as that of rank `shown_as`."""
        thread = threading.Thread(
            target=self._attend, args=(seat, make, shown_as), name="roundel-crew", daemon=True
        )
        self._threads = {key: each for key, each in self._threads.items() if each.is_alive()} | {seat: thread}
        thread.start()

    def stop(self, seat: int) -> None:
        self._stopped.add(seat)
        if crew := self.crews.get(seat):
            crew.supervisor.dismiss()

    def recalled(self) -> list[int]:
        """Return the seats that the engine wants back. It is asked once a second."""
        if (now := time.monotonic()) < self._next_recall:
            return []
        self._next_recall = now + _RECALL_SECONDS
        return [seat + rank for seat, crew in [*self.crews.items()] for rank in crew.recalled()]

    def await_ends(self, seats: Iterable[int], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in filter(None, map(self._threads.get, seats)):
            thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        for seat in self._threads:
            self.stop(seat)
        self.await_ends(self._threads, _STOP_SECONDS)

    def _attend(self, seat: int, make: Callable[[], Crew], shown_as: int) -> None:
        results, error, status = None, None, 0
        try:
            crew = self.crews[seat] = make()
            crew.supervisor.output.first = shown_as
            if seat in self._stopped:
                crew.supervisor.dismiss()
            results = crew.attend(lambda _, event: self._inbox.put(Message("said", event=event))).results()
        except BaseException as failure:
            error, known = failure, seat in self.crews and self.crews[seat].supervisor.failure
            status = known.status if known else 1
        self.crews.pop(seat, None)
        self._inbox.put(Message("ended", seat=seat, results=results, error=error, status=status))
