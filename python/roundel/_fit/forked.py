"""Calling the user's code on the driver, in a fork, so that nothing that it changes or breaks remains."""

import os
import select
import signal
import warnings
from collections.abc import Callable

_LONGEST_ANSWER = 4096


def ask_fork(function: Callable[[], str | None], seconds: float) -> str | None:
    """Return the function's text, or None if it has none, fails, or takes longer."""
    ours, theirs = os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # a lock that a thread holds costs only time
            child = os.fork()
        if child == 0:
            try:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                os.write(theirs, (function() or "").encode()[:_LONGEST_ANSWER] + b"\n")
            finally:
                os.kill(os.getpid(), signal.SIGKILL)  # with no exit handler, and nothing flushed twice
        os.close(theirs)
        theirs = -1
        try:
            (poll := select.poll()).register(ours, select.POLLIN)
            answer = os.read(ours, _LONGEST_ANSWER) if poll.poll(seconds * 1000) else b""
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        return answer.decode(errors="replace").strip() or None
    except OSError:  # there is no memory to fork in
        return None
    finally:
        for descriptor in {ours, theirs} - {-1}:
            os.close(descriptor)
