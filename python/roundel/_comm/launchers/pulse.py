"""A worker's heartbeats to its driver.

Ranks watch each other, but only between init() and shutdown(), and one of them must be awake and in a call to
say what it saw. The pulse covers the rest. It has a connection and a native thread of its own, so that
neither a large message nor code that holds the GIL can delay it.
"""

import contextlib

from roundel import _core
from roundel._comm import settings
from roundel._comm.channel import Channel, Message, keep_alive
from roundel._errors import HorovodInternalError

_DIAL_SECONDS = 3.0
_LONGEST_INTERVAL = 0.5
_EXTRA_BEATS = 5  # past the timeout, so that a peer, which can say more, is heard first


def start_pulse(driver: str, secret: str, rank: int, survives_cut: bool = False) -> Channel | None:
    """Beat until the channel is closed. A driver that cannot be reached does without.

    `survives_cut` says that the job does not need this route to the driver, so only a freeze counts.
    """
    timeout = settings.timeout()
    try:
        channel = Channel.dial(driver, secret.encode(), _DIAL_SECONDS)
    except HorovodInternalError:
        return None
    channel.send(Message("pulse", rank=rank, timeout=timeout, survives_cut=survives_cut))
    assert channel.tls is not None
    _core.start_pulse(channel.socket.fileno(), channel.tls, _interval(timeout))
    return channel


def falls_silent(channel: Channel, first: Message) -> bool:
    """On the driver: listen until the beats stop. Return False if that is because the connection ended."""
    timeout = first["timeout"]
    interval, missed = _interval(timeout), 0
    with contextlib.suppress(OSError, ValueError):  # the latter if another thread has closed the socket
        if first["survives_cut"]:
            keep_alive(channel.socket, timeout / 2)  # a frozen process's kernel still answers
        channel.socket.settimeout(interval)
        # Waits are counted and no clock is read, so that a job that was suspended as a whole carries on.
        while (missed - _EXTRA_BEATS) * interval < timeout:
            try:
                if not channel.read_into(memoryview(bytearray(4096))):
                    return False
                missed = 0
            except TimeoutError as error:
                if error.errno is not None:  # the kernel has given the connection up
                    return False
                missed += 1
        return True
    return False


def _interval(timeout: float) -> float:
    return min(_LONGEST_INTERVAL, timeout / 4)
