"""The work of a job, and how a worker does it, on any engine."""

import dataclasses
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from roundel import _pickling
from roundel._engine import arrival, events
from roundel._engine.failure import InputError
from roundel._engine.link import Link
from roundel._runtime import state
from roundel._runtime.launch import Launch


@dataclasses.dataclass(frozen=True)
class ShardOptions:
    balance: bool = True
    memory_limit: int | str | None = None

    def __post_init__(self) -> None:
        from roundel._data.memory import resolve_limit

        resolve_limit(self.memory_limit)  # a bad one is refused before any worker starts


@dataclasses.dataclass(frozen=True)
class Task:
    """A call that every rank makes. With `shard`, its first argument is the rank's Shard."""

    # Pickled apart from the rest, so that a module missing on a worker is reported as that rank's failure.
    call: bytes = dataclasses.field(repr=False)
    shard: ShardOptions | None = None

    @staticmethod
    def of(
        fn: Callable[..., Any],
        args: Iterable[Any] | None = (),
        kwargs: Mapping[str, Any] | None = None,
        shard: ShardOptions | None = None,
        dumps: Callable[[object], bytes] = _pickling.dumps,
    ) -> "Task":
        if not callable(fn):
            raise TypeError(f"the function to run must be callable, not {type(fn).__name__}")
        call = (fn, () if args is None else tuple(args), dict(kwargs or {}))
        try:
            return Task(dumps(call), shard)
        except Exception as error:
            raise TypeError(f"the function or its arguments cannot be pickled: {error}") from error

    def perform(
        self,
        launch: Launch,
        link: Link | None,
        open_data: Callable[[], Any],
        prepare: Callable[[], None] = lambda: None,
    ) -> bytes:
        """Make the call as one rank, and return its pickled result once every rank has one.

        `prepare` is called before any of the user's code, and with a shard in the initialised group.
        On failure the rank stays in its group, so that the failure is reported before any peer notices.
        """
        began = time.perf_counter()
        state.set_launch(launch)
        events.set_link(link)
        if self.shard is not None:
            state.init()
        prepare()
        fn, args, kwargs = pickle.loads(self.call)
        if self.shard is not None:
            started = time.perf_counter()
            args = (_make_shard(open_data(), self.shard), *args)
            arrival.latest = arrival.Arrival(started - began, time.perf_counter() - started)
        result: bytes = _pickling.dumps(fn(*args, **kwargs))
        if lost := state.finish():
            raise lost
        state.set_launch(None)
        events.set_link(None)
        return result


def _make_shard(data: Any, options: ShardOptions) -> Any:
    from roundel._data.shard import Shard  # NumPy and pyarrow would slow the start of a job without data

    try:
        return Shard(data, balance=options.balance, memory_limit=options.memory_limit)
    except ValueError as error:
        raise InputError(str(error)) from error
