"""The driver's end of its connections: everything that they bring ends up in one inbox."""

import collections
import secrets
import threading
from collections.abc import Callable, Sequence

from roundel import _core
from roundel._comm import settings
from roundel._comm.channel import Channel, Message
from roundel._comm.launchers.pulse import falls_silent

_INBOX_BYTES = 32 << 20
_MESSAGE_BYTES = 1024  # what a message counts for, besides its blobs


class Inbox:
    """A queue bounded in bytes, so that chatty workers cannot fill the driver's memory."""

    def __init__(self) -> None:
        self._messages: collections.deque[tuple[Message, int]] = collections.deque()
        self._bytes = 0
        self._closed = False
        self._changed = threading.Condition()

    def put(self, message: Message) -> None:
        size = _MESSAGE_BYTES + sum(map(len, message.blobs))
        with self._changed:
            self._changed.wait_for(lambda: self._bytes < _INBOX_BYTES or self._closed)
            if not self._closed:
                self._messages.append((message, size))
                self._bytes += size
                self._changed.notify_all()

    def get(self, timeout: float) -> Message | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._messages, timeout):
                return None
            message, size = self._messages.popleft()
            self._bytes -= size
            self._changed.notify_all()
            return message

    def is_empty(self) -> bool:
        return not self._messages

    def backlog(self) -> int:
        return len(self._messages)

    def close(self) -> None:
        """Drop what is here and whatever follows."""
        with self._changed:
            self._closed = True
            self._messages.clear()
            self._changed.notify_all()


class Relay:
    """Accepts the connections that prove the job's secret.

    The first message of each goes to the inbox with the connection as its `channel`. If that is a worker's
    "hello", so does all that follows, marked with its rank, and at last an "unlinked". A "pulse" brings
    nothing, unless it falls "silent".
    """

    def __init__(
        self,
        inbox: Inbox,
        loopback_only: bool,
        interfaces: Sequence[str] = (),
        greet: Callable[[int], Message] | None = None,
    ) -> None:
        """`greet` makes the answer to a rank's "hello", on that connection's own thread."""
        self.secret = secrets.token_hex(32)
        self._inbox = inbox
        self._greet = greet
        names = [] if loopback_only else settings.interfaces(interfaces)
        gate = _core.Gate(self.secret.encode(), loopback_only, names, ports=[*settings.port_range()])
        self._gate: _core.Gate | None = gate
        self.address: str = gate.address
        self._channels: list[Channel] = []
        self._acceptor = threading.Thread(target=self._accept, args=[gate], name="roundel-relay", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """It lets go of its descriptors, since a traceback may keep this object for long."""
        gate, self._gate = self._gate, None
        if gate is not None:
            gate.close()
            self._acceptor.join()
        for channel in self._channels:
            channel.close()

    def _accept(self, gate: _core.Gate) -> None:
        while (line := gate.accept()) is not None:
            channel = Channel(*line)
            self._channels = [*(old for old in self._channels if old.socket.fileno() >= 0), channel]
            threading.Thread(target=self._serve, args=(channel,), name="roundel-relay", daemon=True).start()

    def _serve(self, channel: Channel) -> None:
        try:
            if (first := channel.receive_first()) is None:
                channel.close()
                return
            if first.kind == "pulse":
                if falls_silent(channel, first):
                    self._inbox.put(Message("silent", **first.fields))
                channel.close()
                return
            self._inbox.put(Message(first.kind, **first.fields, channel=channel))
            if first.kind == "hello":
                self._follow(first["rank"], channel)
        except Exception as error:
            self._inbox.put(Message("error", error=error))

    def _follow(self, rank: int, channel: Channel) -> None:
        if self._greet is not None:
            channel.send(self._greet(rank))
        while (message := channel.receive()) is not None:
            if message.kind == "done":
                channel.send(Message("arrived"))
            message.fields["rank"] = rank
            self._inbox.put(message)
        self._inbox.put(Message("unlinked", rank=rank))
