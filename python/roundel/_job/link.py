"""A worker's connection to its driver."""

import functools
import os
import queue
import socket
import sys
import threading
from collections.abc import Sequence

from roundel._comm.channel import Blob, Channel, Message
from roundel._comm.launchers.pulse import start_pulse
from roundel._job.failure import Failure

_SECONDS = 30.0  # to connect, and to be stopped after a failure
OPTIONAL_DIAL_SECONDS = 3.0
_OPTIONAL_REPLY_SECONDS = 10.0
_STALLED_MILLISECONDS = 60_000


class Link:
    """Carries output, events and the outcome to the driver. Losing it is no error: sends then say False."""

    def __init__(self, address: str, secret: str, is_optional: bool = False, **hello: int) -> None:
        """Connect, or raise HorovodInternalError. `hello` holds the rank, and whatever the engine adds.

        A link `is_optional` if the engine has a route of its own for the outcome, so no wait on it is long.
        """
        self.channel = Channel.dial(
            address, secret.encode(), OPTIONAL_DIAL_SECONDS if is_optional else _SECONDS
        )
        if is_optional:
            self.channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MILLISECONDS)
        self._patience = _OPTIONAL_REPLY_SECONDS if is_optional else None
        self._ended = threading.Event()
        self._answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._released = False
        self.result_arrived = False
        self._start_pulse = functools.partial(start_pulse, address, secret, hello["rank"], is_optional)
        self._pulse: Channel | None = None
        self.send(Message("hello", (), **hello))

    @property
    def connected(self) -> bool:
        return not self._ended.is_set()

    def send(self, message: Message) -> bool:
        return self.connected and self.channel.send(message)

    def ask(self, message: Message) -> Message | None:
        """Return the driver's answer, or None once it is out of reach."""
        return self._answers.get() if self.send(message) else None

    def watch(self) -> None:
        """From now on, end this worker when the driver says that the job is over."""
        threading.Thread(target=self._watch, name="roundel-link", daemon=True).start()

    def start_pulse(self) -> None:
        """From now on, let the driver notice a freeze. Call it once the job's ROUNDEL_TIMEOUT is set."""
        self._pulse = self._start_pulse()

    def succeed(self, result: Sequence[Blob]) -> None:
        """Report success, and wait for the driver to have dealt with all that was sent."""
        self._released = True
        if self.send(Message("done", result)):
            self._ended.wait(self._patience)

    def fail(self, failure: Failure) -> None:
        """Report a failure and wait to be stopped, so that no peer fails for want of this rank meanwhile."""
        if self.send(failure.message()):
            self._ended.wait(self._patience or _SECONDS)

    def close(self) -> None:
        self._released = True
        self.channel.close()
        if self._pulse is not None:
            self._pulse.close()

    def _watch(self) -> None:
        while (message := self.channel.receive()) is not None:
            if message.kind == "stop" and not self._released:
                os._exit(1)  # no exception can reach a function that is busy in native code
            if message.kind == "answer":
                self._answers.put(message)
            self.result_arrived |= message.kind == "arrived"
        self._ended.set()
        self._answers.put(None)
        if not self._released:
            lost = "roundel: the connection to the driver was lost; this worker goes on without it"
            print(lost, file=sys.stderr)
