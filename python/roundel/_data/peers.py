"""Work that all ranks do in step, so that a failure on one is raised on all and none is left waiting."""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from roundel._comm import state
from roundel._comm.objects import allgather_object
from roundel._errors import HorovodInternalError, WorkerError

T = TypeVar("T")

# Each `yield` gives a value to all ranks, and receives the values of all ranks in rank order.
Steps = Generator[Any, list[Any], T]


class _Failure(NamedTuple):
    kind: type[Exception]
    errno: int | None
    message: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        if isinstance(error, OSError) and error.errno is not None:
            return cls(OSError, error.errno, str(error).removeprefix(f"[Errno {error.errno}] "))
        for kind in (FileNotFoundError, OSError, TypeError, ValueError, MemoryError, WorkerError):
            if isinstance(error, kind):
                return cls(kind, None, str(error))
        return cls(RuntimeError, None, f"{type(error).__name__}: {error}")

    def error(self, suffix: str) -> Exception:
        message = self.message + suffix
        return self.kind(message) if self.errno is None else self.kind(self.errno, message)


class Peers(NamedTuple):
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Peers":
        return cls(state.rank(), state.size()) if state.is_initialized() else cls()

    def run(self, steps: Steps[T]) -> T:
        """Drive `steps`, which must yield equally often on every rank unless it raises."""
        answers: Any = None
        while True:
            try:
                said = steps.send(answers)
            except StopIteration as stop:
                self._share(None)
                result: T = stop.value
                return result
            except Exception as error:
                if self.size > 1 and not isinstance(error, HorovodInternalError):
                    self._share(_Failure.of(error))
                raise
            answers = self._share(said)

    def _share(self, said: object) -> list[Any]:
        answers = allgather_object(said) if self.size > 1 else [said]
        if len(answers) != self.size:
            raise RuntimeError(f"every rank must build a Shard, but only {len(answers)} of {self.size} did")
        for rank, answer in enumerate(answers):
            if isinstance(answer, _Failure):
                everywhere = all(isinstance(other, _Failure) and other == answer for other in answers)
                error = answer.error("" if everywhere else f" (on rank {rank})")
                if everywhere or rank == self.rank:
                    raise error
                # The cause tells a driver which rank failed first.
                raise error from HorovodInternalError(f"rank {rank} failed", rank)
        return answers
