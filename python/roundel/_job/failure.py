"""What went wrong on a rank, and which of several failures came first."""

import collections
import dataclasses
import time
import traceback
from collections.abc import Container

from roundel._comm.channel import Message
from roundel._errors import WorkerError, lost_peer

# How long a rank that its peers have lost is given to tell its own story.
BLAME_SECONDS = 1.0


class InputError(ValueError):
    """The job's data is at fault, alike on every rank, so the driver raises a plain ValueError."""


@dataclasses.dataclass(frozen=True)
class Failure:
    rank: int
    text: str  # follows "rank N " in the error's message
    blames: int | None = None  # the peer whose loss caused this failure
    bad_input: bool = False
    status: int = 1  # for a launcher to exit with
    raised: bool = False  # by the rank's own code, which would raise it again; otherwise a worker was lost

    @staticmethod
    def from_exception(rank: int, error: BaseException) -> "Failure":
        if isinstance(error, InputError):
            return Failure(rank, str(error), bad_input=True)
        summary = "".join(traceback.format_exception_only(error)).strip().splitlines()[0]
        details = "".join(traceback.format_exception(error)).rstrip()
        blames = lost_peer(error)
        return Failure(rank, f"failed: {summary}\n\n{details}", blames=blames, raised=blames is None)

    def passed_on(self) -> "Failure":
        """Return this as the failure of the peer that it blames, which has not been heard from."""
        if self.blames is None:
            return self
        return Failure(self.blames, f"stopped responding, so rank {self.rank} {self.text}")

    def message(self) -> Message:
        return Message("failed", failure=dataclasses.asdict(self))

    def error(self) -> Exception:
        """Return the exception for the driver to raise."""
        if self.bad_input:
            return ValueError(self.text)
        error = WorkerError(f"rank {self.rank} {self.text}", self.rank)
        error._was_lost = not self.raised
        return error


class Inquest:
    """Finds the first failure.

    One failure makes the other ranks fail too, and their reports may overtake its own. So a report that
    blames a peer is followed to that peer, which is given a moment to be heard from.
    """

    def __init__(self) -> None:
        self._failures: dict[int, Failure] = {}
        self._deadline = 0.0
        self._suspect: Failure | None = None

    def __bool__(self) -> bool:
        return bool(self._failures or self._suspect)

    def suspect(self, rank: int, text: str) -> None:
        """Record what is the verdict if no rank reports a failure in time."""
        if not self:
            self.allow(BLAME_SECONDS)
            self._suspect = Failure(rank, text)

    def take_ranks(self) -> list[int]:
        """Return those that have failed, and forget that."""
        ranks, self._failures, self._suspect = [*self._failures], {}, None
        return ranks

    def add(self, failure: Failure) -> None:
        """Record a failure. A rank's first report is the one that counts."""
        if not self._failures:
            self.allow(BLAME_SECONDS)
        self._failures.setdefault(failure.rank, failure)

    def allow(self, seconds: float) -> None:
        """Give a blamed rank at least this long from now to be heard from."""
        self._deadline = max(self._deadline, time.monotonic() + seconds)

    def is_overdue(self) -> bool:
        """Whether there is a failure, and the ranks have had their time to tell of it."""
        return bool(self) and time.monotonic() >= self._deadline

    def verdict(self, succeeded: Container[int]) -> Failure | None:
        """Return the first failure, or None if there is none or it is too early to tell."""
        if not self._failures:
            return self._suspect if self.is_overdue() else None
        failure = next(iter(self._failures.values()))
        followed = [failure.rank]
        while failure.blames in self._failures and failure.blames not in followed:
            failure = self._failures[failure.blames]
            followed.append(failure.rank)
        if failure.blames in (None, failure.rank) or failure.blames in succeeded:
            return failure
        if not self.is_overdue():
            return None
        if failure.blames in followed:
            return self._most_blamed(followed[followed.index(failure.blames) :])
        return failure.passed_on()

    def _most_blamed(self, circle: list[int]) -> Failure:
        """Ranks that are cut off from each other blame each other. In a tie rank 0 is believed."""
        votes = collections.Counter(failure.blames for failure in self._failures.values())
        rank = max(circle, key=lambda rank: (votes[rank], rank))
        return next(
            self._failures[other] for other in circle if self._failures[other].blames == rank
        ).passed_on()
