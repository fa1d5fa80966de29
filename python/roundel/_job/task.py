"""The work of a job."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from roundel._pickling import Pickled


@dataclasses.dataclass(frozen=True)
class ShardOptions:
    columns: Sequence[str] | None = None
    balance: bool | None = True  # None if the task evens out the ranks itself, from whatever start
    memory_limit: int | str | None = None

    def __post_init__(self) -> None:
        from roundel._data.memory import resolve_limit

        resolve_limit(self.memory_limit)  # a bad one is refused before any worker starts


@dataclasses.dataclass(frozen=True)
class Task:
    """A call that every rank makes. With `shard`, its first argument is the rank's Shard."""

    # Pickled apart from the rest, so that a module missing on a worker is reported as that rank's failure.
    call: Pickled
    shard: ShardOptions | None = None

    @staticmethod
    def of(
        fn: Callable[..., Any],
        args: Iterable[Any] | None = (),
        kwargs: Mapping[str, Any] | None = None,
        shard: ShardOptions | None = None,
        pickled: type[Pickled] = Pickled,
    ) -> "Task":
        if not callable(fn):
            raise TypeError(f"the function to run must be callable, not {type(fn).__name__}")
        call = (fn, () if args is None else tuple(args), dict(kwargs or {}))
        try:
            return Task(pickled(call), shard)
        except Exception as error:
            raise TypeError(f"the function or its arguments cannot be pickled: {error}") from error
