"""The order of one group's collectives, and the threads that run them.

Handing a small collective to another thread costs far more than the collective. So whoever waits for one runs
it, and a background thread steps in only if nobody has after a moment. Until then no thread is even woken.
"""

import collections
import math
import threading
from typing import Protocol

from roundel import _core
from roundel._errors import HorovodInternalError

GRACE_SECONDS = 0.001


class Job(Protocol):
    done: bool

    def execute(self) -> None:
        """Run the collective, keeping any error for whoever waits."""

    def announce(self) -> None:
        """Tell those who asked. That runs the program's callbacks, which may wait for further collectives."""


class Queue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._jobs: collections.deque[Job] = collections.deque()
        self._busy = False
        self._closed = False
        self._alarm = _core.Alarm()
        self._delay = math.inf  # what the alarm was set to
        self._threads: list[threading.Thread] = []
        self._idle_threads = 0

    def add(self, job: Job, delay: float) -> None:
        """Have the job start in the background after `delay` seconds, unless `finish` comes first."""
        with self._lock:
            if self._closed:
                raise HorovodInternalError("this process group has been destroyed")
            self._jobs.append(job)
            self._summon(delay)

    def hurry(self) -> None:
        with self._lock:
            self._summon(0)

    def finish(self, job: Job) -> None:
        """Run the job, and those before it, on this thread if no other has begun."""
        while not job.done:
            with self._lock:
                while self._busy and not job.done:
                    self._changed.wait()
                if job.done:
                    return
                oldest = self._take()
            self._run(oldest)

    def watch(self, job: Job, timeout: float | None) -> bool:
        """Leave the job to the background, and return whether it ended in time."""
        with self._lock:
            self._summon(0)
            return self._changed.wait_for(lambda: job.done, timeout)

    def drain(self) -> None:
        while self._work_off():
            with self._lock:
                self._changed.wait_for(lambda: not self._busy)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.drain()
        self._alarm.set(0)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _summon(self, delay: float) -> None:
        if self._busy or not self._jobs or delay >= self._delay or self._closed:
            return
        if not self._idle_threads:  # the others are in callbacks, which may be waiting for this very job
            self._idle_threads = 1
            self._threads.append(threading.Thread(target=self._serve, name="roundel-backend", daemon=True))
            self._threads[-1].start()
        self._delay = delay
        self._alarm.set(delay)

    def _take(self) -> Job:
        self._busy = True
        if self._delay != math.inf:
            self._delay = math.inf
            self._alarm.cancel()
        return self._jobs.popleft()

    def _run(self, job: Job) -> None:
        try:
            job.execute()
        finally:
            with self._lock:
                job.done = True
                self._busy = False
                self._changed.notify_all()
                self._summon(GRACE_SECONDS)
            job.announce()

    def _work_off(self) -> bool:
        """Run jobs until none is left, or another thread has taken over. Return whether one has."""
        while True:
            with self._lock:
                if self._busy or not self._jobs:
                    return self._busy
                oldest = self._take()
            self._run(oldest)

    def _serve(self) -> None:
        _core.mark_background_thread()
        while not self._closed:
            self._alarm.wait()
            with self._lock:
                self._idle_threads -= 1
                self._delay = math.inf
            self._work_off()
            with self._lock:
                self._idle_threads += 1
        self._alarm.set(0)  # for the next thread
