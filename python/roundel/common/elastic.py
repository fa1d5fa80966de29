"""Horovod's elastic training: a function that is called again whenever the workers change, and its state."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from roundel._comm import member, session
from roundel._comm import state as runtime
from roundel._comm.objects import allgather_object
from roundel._errors import lost_peer
from roundel.common.exceptions import HostsUpdatedInterrupt

__all__ = ["ObjectState", "State", "run"]

T = TypeVar("T")


class State:
    """What outlasts a change of workers. A subclass supplies `save`, `restore` and `sync`."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have the survivors call these after each change, with their new rank and size, before `sync`."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        """Call `reset`, and then the callbacks in order."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Save the state, and then call `check_host_updates`. Collective."""
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` on every rank if workers are to be added or removed. Collective."""
        if (own := member.current()) and any(allgather_object(own.wants_change, "elastic.hosts")):
            raise HostsUpdatedInterrupt(False)

    def save(self) -> None:
        """Keep a copy in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the last copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the state of rank 0, and save it. Collective."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapt to a new rank and size."""


class ObjectState(State):
    """Keeps each keyword as an attribute. It is saved as a deep copy, and sent as a pickle."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        vars(self).update(kwargs)
        self._saved_state = copy.deepcopy(kwargs)

    def save(self) -> None:
        """Keep a copy in memory."""
        self._saved_state = copy.deepcopy(self._values())

    def restore(self) -> None:
        """Go back to the last copy."""
        vars(self).update(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        """Give every rank the state of rank 0, and save it. Collective."""
        vars(self).update(self._bcast_object(self._values()))
        self.save()

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate `func(state, ...)`, so that it starts again from the top whenever the workers change.

    The state is synchronized before each call, and after the loss of a worker is first restored to its last
    commit. Any other exception passes through. A new worker runs the whole program, so no collective may come
    before the call.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> T:
        own, made = member.current(), session.current().made.copy()
        cause: Exception | None = None
        while True:
            try:
                if cause is not None:
                    runtime.reset(cause)
                    session.current().made, cause = made.copy(), None  # as a new worker's is
                    state.on_reset()
                state.sync()
                if own is not None:
                    own.settle()
                return func(state, *args, **kwargs)
            except HostsUpdatedInterrupt as interrupt:
                if own is None:
                    raise
                cause = interrupt
            except member.Refused:
                raise
            except Exception as error:
                if own is None or lost_peer(error) is None:
                    raise
                cause = error
                state.restore()

    return wrapper
