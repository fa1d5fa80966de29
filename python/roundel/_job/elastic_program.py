"""The driver of a program that uses Horovod's elastic API. Each slot of each host has a crew of one."""

import collections
import contextlib
import functools
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from roundel._comm import settings, state
from roundel._comm.channel import Message
from roundel._comm.member import Dismissed, Ticket, membership
from roundel._errors import WorkerError
from roundel._job import checks
from roundel._job.engine import Crew
from roundel._job.environment import rank_variables
from roundel._job.fleet import Fleet
from roundel._job.roster import Roster, Terms

_DISCOVERY_SECONDS = 1.0
_LONGEST_BAN = 3600


class HostDiscovery:
    """The base of what lists the hosts of an elastic job."""

    __module__ = "roundel.runner.elastic.discovery"

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Return each host's slots. It is called once a second."""
        raise NotImplementedError


class Limits(NamedTuple):
    terms: Terms
    most: float
    ban: Callable[[int], float]  # the seconds for which a host's k-th failure keeps it out

    @staticmethod
    def of(
        first: int | None,
        least: int | None,
        most: int | None,
        timeout: float | None = None,
        reset_limit: int | None = None,
        cooldown: Sequence[float] | None = None,
    ) -> "Limits":
        """Check them. Without `first` a job starts with the `least`, and without that never has fewer."""
        least = checks.check_count("the least number of workers", first if least is None else least)
        first = least if first is None else checks.check_count("the number of workers", first)
        if not least <= first <= (math.inf if most is None else checks.check_count("the most workers", most)):
            raise ValueError(
                f"the number of workers, {first}, must be from the least, {least}, to the most, {most}"
            )
        if reset_limit is not None and (not isinstance(reset_limit, int) or reset_limit < 0):
            raise ValueError(f"the reset limit must be a whole number, not {reset_limit!r}")
        if cooldown is not None and not (
            len(cooldown) == 2 and 1 <= cooldown[0] <= cooldown[1] <= _LONGEST_BAN
        ):
            raise ValueError(
                f"the cooldown range must be two numbers from 1 to {_LONGEST_BAN}, not {cooldown!r}"
            )
        if timeout is None:
            timeout = settings.start_timeout("HOROVOD_ELASTIC_TIMEOUT")
        terms = Terms(
            first,
            least,
            checks.check_positive("the elastic timeout", timeout),
            "the elastic timeout",
            reset_limit,
        )

        def ban(times: int) -> float:
            return (
                min(cooldown[0] * (2 ** min(times, 16) + random.random()), cooldown[1])
                if cooldown
                else math.inf
            )

        return Limits(terms, most or math.inf, ban)


class Seat(NamedTuple):
    host: str
    local_rank: int
    ticket: Ticket
    variables: dict[str, str]  # of its place when it starts

    @property
    def rank(self) -> int:
        return int(self.variables["RANK"])


def as_member(seat: Seat, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """On a worker."""
    os.environ.update(seat.variables)
    with membership(seat.ticket) as member, contextlib.suppress(Dismissed):
        member.local_rank = seat.local_rank
        try:
            return fn(*args, **kwargs)
        finally:
            state.shutdown()


class ElasticProgram:
    def __init__(
        self,
        limits: Limits,
        discover: Callable[[], Mapping[str, int]],
        start: Callable[[Seat], Crew],
        loopback_only: bool = False,
        interfaces: Sequence[str] = (),
        starts_at_once: bool = True,
    ) -> None:
        """`discover` gives each host's slots. If a worker `starts_at_once`, a change waits for it."""
        self._limits, self._discover, self._start, self._starts_at_once = (
            limits,
            discover,
            start,
            starts_at_once,
        )
        self._hosts = dict(discover())
        self._roster = Roster(limits.terms, loopback_only, interfaces, self._fail)
        self._fleet = Fleet(self._roster.inbox)
        self._seats: list[Seat] = []
        self._running: dict[int, Seat] = {}  # those that count: not stopped, and not on their way out
        self._retired: set[int] = set()  # their slots have gone, so their failures do not count
        self._failures = collections.Counter[str]()
        self._banned_until: dict[str, float] = {}
        self._results: dict[int, Any] = {}
        self._over = threading.Event()

    def run(self, on_event: Callable[[Any], object] = lambda event: None) -> list[Any]:
        """Return the results of the last group, by rank."""
        roster = self._roster
        threading.Thread(target=self._watch_hosts, name="roundel-discovery", daemon=True).start()
        try:
            while not self._results or self._running or roster.live:
                if not self._results:
                    self._place()
                message = roster.serve()
                if message is not None and message.kind == "hosts":
                    self._hosts = message["slots"]
                elif message is not None and message.kind == "said":
                    on_event(message["event"])
                elif message is not None and message.kind == "ended":
                    self._end(message["seat"], message["results"], message["error"], message["status"])
            ignored = self._retired - self._results.keys()
            last = [seat for seat in roster.members if seat not in ignored] or sorted(self._results)
            if not self._results.keys() >= set(last):
                raise WorkerError(f"not every worker of the last group has succeeded{roster.last_loss}")
            return [self._results[seat] for seat in last]
        except TimeoutError as error:
            raise WorkerError(str(error)) from None
        finally:
            self._over.set()
            roster.close()
            self._fleet.close()

    def _watch_hosts(self) -> None:
        said = ""
        while not self._over.wait(_DISCOVERY_SECONDS):
            try:
                self._roster.inbox.put(Message("hosts", slots=dict(self._discover())))
            except Exception as error:
                if said != (said := f"roundel: the hosts stay as they were, since discovery failed: {error}"):
                    print(said, file=sys.stderr)

    def _place(self) -> None:
        roster, now = self._roster, time.monotonic()
        if self._failures and not self._running and not roster.generation:
            raise WorkerError(f"every worker has failed{roster.last_loss}")
        recalled = self._fleet.recalled()
        for number, seat in [*self._running.items()]:
            if number in recalled or seat.local_rank >= self._hosts.get(seat.host, 0):
                del self._running[number]
                self._retired.add(number)
                roster.retire(number)
        taken = [(seat.host, seat.local_rank) for seat in self._running.values()]
        hosts = [host for host in self._hosts if self._banned_until.get(host, 0) <= now]
        free = [(host, i) for host in hosts for i in range(self._hosts[host]) if (host, i) not in taken]
        free = free[: int(min(self._limits.most - len(taken), len(free)))]
        if not free or (not roster.generation and len(taken) + len(free) < self._limits.terms.first):
            return
        places = rank_variables([host for host, _ in (*taken, *free)])[len(taken) :]
        for (host, local_rank), variables in zip(free, places, strict=True):
            variables |= {
                "HOROVOD_ELASTIC": "1",
                "HOROVOD_LOCAL_RANK": str(local_rank),
                "LOCAL_RANK": str(local_rank),
            }
            number = len(self._seats)
            self._seats.append(seat := Seat(host, local_rank, roster.ticket(number), variables))
            self._running[number] = seat
            if self._starts_at_once:
                roster.expect_soon(number)
            self._fleet.start(number, functools.partial(self._start, seat), seat.rank)

    def _end(self, number: int, results: list[Any] | None, error: BaseException | None, status: int) -> None:
        roster = self._roster
        if number not in self._running and (results is None or number not in roster.live):
            roster.drop(number)
            return
        if isinstance(
            error, TimeoutError
        ):  # the engine has no room for it yet, which is no fault of its host
            self._starts_at_once = False
            self._stop(number)
            return
        if results is None:
            if isinstance(error, ValueError | TypeError) and not roster.generation:  # a bad setting
                raise error
            self._fail(number, f"ended with code {status}: {str(error).removeprefix('rank 0 ')}")
            return
        if roster.generation and number not in roster.live:
            self._fail(number, "ended without joining the job")
            return
        self._running.pop(number, None)
        self._results[number] = results[0]
        roster.refuse("a worker has finished, so the job forms no further group")
        roster.drop(number)
        for newcomer in self._running.keys() - set(roster.live) if roster.generation else ():
            self._stop(newcomer)

    def _fail(self, number: int, how: str) -> None:
        """Ban its host, and stop the workers there."""
        seat, roster = self._seats[number], self._roster
        if number not in self._running:
            self._stop(number)
            return
        print(f"roundel: {seat.host}[{seat.local_rank}] {how}", file=sys.stderr)
        first_line = how.splitlines()[0].rstrip(":")
        roster.last_loss = (
            roster.last_loss or f"; the first to fail was {seat.host}[{seat.local_rank}], which {first_line}"
        )
        self._failures[seat.host] += 1
        self._banned_until[seat.host] = time.monotonic() + self._limits.ban(self._failures[seat.host])
        for other in [other for other, each in self._running.items() if each.host == seat.host]:
            self._stop(other)

    def _stop(self, number: int) -> None:
        self._running.pop(number, None)
        self._roster.drop(number)
        self._fleet.stop(number)
