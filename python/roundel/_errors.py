"""The exceptions that Roundel defines."""

import re


class HorovodInternalError(RuntimeError):
    """A collective could not be completed: a peer is gone, or the ranks disagree.

    `rank` is the rank whose death, silence or departure caused it, or None if no one rank did.
    """

    __module__ = "roundel"
    _disagreement = False  # whether the ranks asked for different things, which leaves the group usable

    def __init__(self, message: object = "", rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class InitError(HorovodInternalError, ValueError):
    """The group could not be formed. Horovod's programs expect a ValueError from `init`."""


class WorkerError(RuntimeError):
    """A worker failed, died or froze. The message starts with `rank N` and goes on with its traceback.

    `rank` is the rank that failed first.
    """

    __module__ = "roundel"
    _was_lost = False  # whether the worker died, froze or was cut off, so that another attempt may succeed

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def from_graph(error: BaseException) -> Exception | None:
    """Return the collective's error that TensorFlow or JAX has wrapped in one of its own, if it is that."""
    # JAX raises its runtime errors as plain ValueErrors too.
    is_theirs = type(error).__module__.startswith(("tensorflow.", "jax")) or type(error) is ValueError
    if not (
        found := is_theirs and re.search(r"roundel(\[(\d*)\])?:: (.*?)( \[Op:.*)?$", str(error), re.MULTILINE)
    ):
        return None
    return (
        HorovodInternalError(found[3], int(found[2]) if found[2] else None)
        if found[1]
        else ValueError(found[3])
    )


def lost_peer(error: BaseException | None) -> int | None:
    """Return the rank whose loss led to `error`, however the user's code has wrapped it."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(own := from_graph(error) or error, HorovodInternalError) and own.rank is not None:
            return own.rank
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
