"""The port that a job leaves free on rank 0's host, for the store of `torch.distributed`."""

import contextlib
import itertools
import os
import socket
from collections.abc import Iterator

_PORTS = range(20000, 29000)  # the kernel hands none of these out, so the job's own sockets leave them alone


@contextlib.contextmanager
def reserved_port(allowed: range) -> Iterator[int]:
    """Yield a free port that no other job is given meanwhile. It is one of `allowed`, if that has any left.

    The port itself stays unbound, so that any program can take it. What is held is a Unix socket's name.
    """
    first = int.from_bytes(os.urandom(4), "big") % len(_PORTS)
    # Ranks fill an allowed range from below.
    for port in itertools.chain(reversed(allowed), _PORTS[first:], _PORTS[:first]):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0roundel-port-{port}")
                _try_port(port)
            except OSError:
                continue
            yield port
            return
    raise OSError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free for MASTER_PORT")


def _try_port(port: int) -> None:
    both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both else socket.AF_INET) as probe:
        if both:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", port))
