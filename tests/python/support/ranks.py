"""Running a function on several ranks, each a fresh process forked from one that has already imported torch.

    @on_ranks(2, 3)
    def test_sum(rank, size): ...

runs its body on every rank of a group of two, and of three. `run_ranks` returns the ranks' results.
"""

import atexit
import contextlib
import functools
import inspect
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
import pytest

from roundel import _pickling
from support import forked_workers


class Died:
    """The result of a rank that ended without one."""


@functools.cache
def _zygote(preload):
    mine, theirs = socket.socketpair()
    script = Path(__file__).with_name("zygote.py")
    if preload[:1] in (("tensorflow",), ("jax",)):  # in the place of torch
        command = [sys.executable, "-P", script, str(theirs.fileno()), *preload]
    else:
        command = [forked_workers.python(), "-P", script, str(theirs.fileno()), "roundel.torch", *preload]
    process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    theirs.close()
    atexit.register(process.wait)
    atexit.register(mine.close)
    return mine


def run_ranks(fn, size, *args, env=None, hosts=None, init=True, may_die=(), timeout=120, preload=()):
    """Return `fn(rank, size, *args)` from each rank, or fail with the tracebacks of those that raised.

    `hosts` has a `support.hosts.Host` for each rank. The ranks in `may_die` are not waited for, but killed
    at the end; their result is `Died` unless they had one by then. The modules in `preload` are imported
    once, before any fork.
    """
    if (module := sys.modules.get(fn.__module__)) and "test_" in fn.__module__:
        cloudpickle.register_pickle_by_value(module)
    job = {
        "call": _pickling.dumps((fn, args)),
        "size": size,
        "secret": secrets.token_bytes(16),
        "init": init,
    }
    with contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(size):
            pipes.append(_fork(stack, _zygote(preload)))
            host = hosts[rank].pid if hosts else None
            pipes[-1].send({**job, "rank": rank, "host": host, "env": {**os.environ, **(env or {})}})
        return _collect(pipes, may_die, time.monotonic() + timeout)


def on_ranks(*sizes, **options):
    """Make a test that takes `rank` and `size` first run on each rank. `options` go to `run_ranks`."""

    def decorate(body):
        def test(size, **others):
            run_ranks(functools.update_wrapper(functools.partial(body, **others), body), size, **options)

        parameters = list(inspect.signature(body).parameters.values())
        functools.update_wrapper(test, body)
        test.__signature__ = inspect.Signature(parameters[1:])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def _fork(stack, zygote):
    mine, theirs = socket.socketpair()
    socket.send_fds(zygote, [b"f"], [theirs.fileno(), 1, 2])  # pytest swaps 1 and 2 to capture output
    theirs.close()
    (process,) = socket.recv_fds(zygote, 1, 1)[1]
    stack.callback(_end, process)
    return stack.enter_context(Connection(mine.detach()))


def _end(process):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(process, signal.SIGKILL)
    wait([process])
    os.close(process)


def _collect(pipes, may_die, deadline):
    results, failures = [Died] * len(pipes), []
    running = dict(zip(pipes, range(len(pipes)), strict=True))
    while set(running.values()) - set(may_die):
        ready = wait(list(running), deadline - time.monotonic())
        if not ready:
            failures.append(f"ranks {sorted(running.values())} did not finish")
            break
        for pipe in ready:
            try:
                kind, value = pipe.recv()
            except (EOFError, ConnectionError):
                kind, value = "died", None
            if kind == "address":
                for other in pipes[1:]:
                    with contextlib.suppress(OSError):
                        other.send(value)
                continue
            rank = running.pop(pipe)
            if kind == "result":
                results[rank] = cloudpickle.loads(value)
            elif kind == "error" or rank not in may_die:
                failures.append(f"rank {rank}: {value or 'died'}")
                deadline = min(deadline, time.monotonic() + 3)
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return results
