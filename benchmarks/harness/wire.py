"""A wire with a delay between two test hosts. It runs on their switch: python wire.py SECONDS PORT PORT.

Not every kernel has `netem`, so this program carries the frames. That takes some of the cores' time.
"""

import collections
import select
import socket
import sys
import time

_ALL_PROTOCOLS = 3
_SOL_PACKET, _WITH_OFFLOADS, _IGNORE_OUTGOING = 263, 15, 23
_FORCE_RECEIVE_BUFFER = 33


def _tap(port: str) -> socket.socket:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
    tap.setsockopt(_SOL_PACKET, _WITH_OFFLOADS, 1)  # so that 64 KiB pass at once, with no checksum
    tap.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
    tap.setsockopt(socket.SOL_SOCKET, _FORCE_RECEIVE_BUFFER, 64 << 20)
    tap.bind((port, 0))
    return tap


def main(delay: float, ports: list[str]) -> None:
    first, second = map(_tap, ports)
    other = {first: second, second: first}
    on_the_way = collections.deque[tuple[float, socket.socket, bytes]]()
    print("ready", flush=True)
    while True:
        wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for tap in select.select(list(other), [], [], wait)[0]:
            on_the_way.append((time.monotonic() + delay, other[tap], tap.recv(66 << 10)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, tap, frame = on_the_way.popleft()
            tap.send(frame)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
