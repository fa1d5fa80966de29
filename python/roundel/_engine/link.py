"""A worker's connection to its driver."""

import functools
import os
import sys
import threading
from collections.abc import Sequence

from roundel._channel import Blob, Channel, Message
from roundel._engine.failure import Failure
from roundel._runtime.launchers.pulse import start_pulse


class Link:
    """Carries output, events and the outcome to the driver. Losing it is no error: sends then say False."""

    def __init__(self, address: str, secret: str, timeout: float, **hello: int) -> None:
        """Connect, or raise HorovodInternalError. `hello` holds the rank, and whatever the engine adds."""
        self.channel = Channel.dial(address, secret.encode(), timeout)
        self._ended = threading.Event()
        self._released = False
        self.result_arrived = False
        self._start_pulse = functools.partial(start_pulse, address, secret, hello["rank"])
        self._pulse: Channel | None = None
        self.send(Message("hello", (), **hello))

    @property
    def connected(self) -> bool:
        return not self._ended.is_set()

    def send(self, message: Message) -> bool:
        return self.connected and self.channel.send(message)

    def watch(self) -> None:
        """From now on, end this worker when the driver says that the job is over."""
        threading.Thread(target=self._watch, name="roundel-link", daemon=True).start()

    def start_pulse(self, survives_cut: bool = False) -> None:
        """From now on, let the driver notice a freeze. Call it once the job's ROUNDEL_TIMEOUT is set."""
        self._pulse = self._start_pulse(survives_cut)

    def succeed(self, result: Sequence[Blob], timeout: float | None) -> bool:
        """Report success, and wait for the driver to have dealt with all that was sent."""
        self._released = True
        sent = self.send(Message("done", result))
        if sent:
            self._ended.wait(timeout)
        return sent

    def fail(self, failure: Failure, timeout: float) -> None:
        """Report a failure and wait to be stopped, so that no peer fails for want of this rank meanwhile."""
        if self.send(failure.message()):
            self._ended.wait(timeout)

    def close(self) -> None:
        self._released = True
        self.channel.close()
        if self._pulse is not None:
            self._pulse.close()

    def _watch(self) -> None:
        while (message := self.channel.receive()) is not None:
            if message.kind == "stop" and not self._released:
                os._exit(1)  # no exception can reach a function that is busy in native code
            self.result_arrived |= message.kind == "arrived"
        self._ended.set()
        if not self._released:
            lost = "roundel: the connection to the driver was lost; this worker goes on without it"
            print(lost, file=sys.stderr)
