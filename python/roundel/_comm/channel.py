"""Messages between a driver and its workers: JSON fields, followed by any number of raw blobs.

Nothing here unpickles, and nothing large is imported, so that a process can start quickly.
"""

import contextlib
import json
import math
import mmap
import os
import select
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from roundel._core import Tls, dial
from roundel._errors import HorovodInternalError

Blob = bytes | bytearray | memoryview

MAPPED_BYTES = 128 << 10  # a blob of this size has pages of its own, which can be given back one by one

_LENGTH = struct.Struct("<I")
_FIRST_MESSAGE_BYTES = 1 << 20
_PROBES = 3
_SEALED_BYTES = 256 << 10  # at a time
_RECORD_SECONDS = 30  # for the rest of a TLS record, whose length may have been altered


class Message:
    """A kind, fields that JSON can hold, and blobs."""

    def __init__(self, kind: str, blobs: Sequence[Blob] = (), **fields: Any) -> None:
        self.kind = kind
        self.blobs = blobs
        self.fields = fields

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def encode(self) -> Iterator[Blob]:
        """Yield the pieces to write, in order."""
        header = json.dumps([self.kind, [len(blob) for blob in self.blobs], self.fields]).encode()
        yield _LENGTH.pack(len(header)) + header
        yield from self.blobs

    @staticmethod
    def read(read_into: Callable[[memoryview], int], limit: float = math.inf) -> "Message | None":
        """Read one message of at most `limit` bytes, or return None if the stream ends before it does."""

        def read_exactly(size: int) -> Blob:
            nonlocal limit
            if size > limit:
                raise ValueError(f"a message claims to have {size} bytes more")
            limit -= size
            data = (
                bytearray(size) if size < MAPPED_BYTES else memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
            )
            rest = memoryview(data)
            while rest:
                count = read_into(rest)
                if count == 0:
                    raise EOFError
                rest = rest[count:]
            return data

        try:
            (length,) = _LENGTH.unpack(read_exactly(_LENGTH.size))
            kind, sizes, fields = json.loads(bytes(read_exactly(length)))
            return Message(kind, [read_exactly(size) for size in sizes], **fields)
        except EOFError:
            return None


class Channel:
    """A connected socket that carries messages. Any thread may send or close; one may receive.

    A broken connection is an ordinary outcome here, so it is returned and not raised.
    """

    def __init__(self, fd: int, tls: Tls | None = None) -> None:
        """Only a Unix socket, which stays on its host, has no `tls`."""
        self.tls = tls
        self._unread = memoryview(b"")
        self.socket = socket.socket(fileno=fd)
        self.socket.setblocking(True)
        self._sending = threading.Lock()
        self._owner = os.getpid()
        _channels.add(self)

    @staticmethod
    def dial(address: str, secret: bytes, timeout: float) -> "Channel":
        """Connect to a `_core.Gate`, or raise `HorovodInternalError`."""
        return Channel(*dial(address, secret, timeout))

    def send(self, message: Message) -> bool:
        """Return whether the whole message was handed to the connection."""
        if os.getpid() != self._owner:  # a fork may have copied the lock while it was held
            return False
        with self._sending:
            try:
                for piece in message.encode():
                    for sealed in self._sealed(piece):
                        self.socket.sendall(sealed, socket.MSG_NOSIGNAL)
            except (OSError, HorovodInternalError):
                return False
        return True

    def receive(self) -> Message | None:
        """Return the next message, or None once the connection has ended."""
        try:
            return Message.read(self.read_into)
        except OSError:
            return None

    def receive_first(self) -> Message | None:
        """Return the message that says who is calling, or None if it is missing, oversized or malformed."""
        try:
            return Message.read(self.read_into, _FIRST_MESSAGE_BYTES)
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def read_into(self, view: memoryview) -> int:
        """As `socket.recv_into`. Bytes that were altered on their way end the connection."""
        if self.tls is None:
            return self.socket.recv_into(view)
        while not self._unread:
            if self.tls.is_within_record and not self._is_readable_soon():
                raise self._altered()
            if not (sealed := self.socket.recv(_SEALED_BYTES)):
                return 0
            try:
                self._unread = memoryview(self.tls.open(sealed))
            except HorovodInternalError:
                raise self._altered() from None
        size = min(len(view), len(self._unread))
        view[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def _sealed(self, piece: Blob) -> Iterator[Blob]:
        if self.tls is None:
            yield piece
            return
        for start in range(0, len(piece), _SEALED_BYTES):
            yield self.tls.seal(bytes(memoryview(piece)[start : start + _SEALED_BYTES]))

    def _is_readable_soon(self) -> bool:
        """Waits are counted and no clock is read, so that a job that was suspended as a whole carries on."""
        if (fd := self.socket.fileno()) < 0 or self.socket.gettimeout() is not None:
            return True  # `recv` does not wait for ever either
        (poll := select.poll()).register(fd, select.POLLIN)
        return any(poll.poll(1000) for _ in range(_RECORD_SECONDS))

    def _altered(self) -> OSError:
        print("roundel: a connection was ended, since its bytes were altered or replayed", file=sys.stderr)
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        return ConnectionAbortedError()

    def close(self) -> None:
        """End the connection, waking any thread that is blocked on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        with self._sending:
            self.socket.close()


def keep_alive(connection: socket.socket, timeout: float) -> None:
    """Make the kernel break an idle TCP connection once the other host is silent for about `timeout` s."""
    interval = int(min(max(timeout / (_PROBES + 1), 1), 3600))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _forget_channels() -> None:
    # A forked child that kept its copies would hide its parent's death from the other ends.
    for channel in list(_channels):
        channel.socket.close()


os.register_at_fork(after_in_child=_forget_channels)
