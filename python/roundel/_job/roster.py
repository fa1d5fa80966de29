"""The driver's side of an elastic job: who is in each generation of its group."""

import collections
import math
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from roundel._comm.channel import Message
from roundel._comm.launchers.board import Board
from roundel._comm.member import Ticket
from roundel._errors import WorkerError
from roundel._job.relay import Inbox, Relay

_TICK_SECONDS = 0.1
_DUE_SECONDS = 60.0


class Terms(NamedTuple):
    """On which an elastic job goes on."""

    first: int  # the workers that it starts with, at least
    least: int
    timeout: float  # for them to be there
    timeout_name: str
    reset_limit: int | None = None
    start_timeout: float | None = None  # in place of `timeout`, for the first


class Roster:
    """A generation is named once every member of the last has asked for it or is lost. One thread uses it."""

    def __init__(
        self,
        terms: Terms,
        loopback_only: bool,
        interfaces: Sequence[str],
        on_loss: Callable[[int, str], None],
    ) -> None:
        """`on_loss` is told of a seat that has frozen, or that its peers cannot reach."""
        self.inbox = Inbox()
        self.generation = 0
        self.members: list[int] = []  # their seats, by rank
        self.due: set[int] = set()  # newcomers that a generation waits for
        self.hellos: dict[int, Message] = {}  # of those that are connected
        self.settled: set[int] = set()  # those that have got to work
        self.last_loss = ""
        self._terms, self._interfaces, self._on_loss = terms, list(interfaces), on_loss
        self._relay = Relay(self.inbox, loopback_only, interfaces)
        self._board = Board(0)
        self._asking: dict[int, Message] = {}
        self._suppliers: set[int] = set()
        self._retiring: set[int] = set()
        self._gone: set[int] = set()
        self._refusal: str | None = None
        self._due_until = math.inf
        self._has_called = False  # this generation, to the next
        self._short_since: float | None = time.monotonic()

    @property
    def live(self) -> list[int]:
        return [seat for seat in self.members if seat not in self._gone]

    @property
    def lacks_rows(self) -> bool:
        return any(question["lacks_rows"] for question in self._asking.values())

    @property
    def is_waiting(self) -> bool:
        """Whether every member has asked for the next generation."""
        return all(seat in self._asking for seat in self.live)

    def expect(self, seats: Iterable[int]) -> None:
        """Have the first generation wait for these, whose crew has a deadline of its own."""
        self.due, self._short_since = set(seats), math.inf

    def expect_soon(self, seat: int) -> None:
        """Have the next generation wait a while for a newcomer, so that those of one start join together."""
        self.due.add(seat)
        self._due_until = time.monotonic() + min(_DUE_SECONDS, self._terms.timeout / 2)

    def ticket(self, seat: int, supplies: bool = False) -> Ticket:
        self._suppliers |= {seat} if supplies else set()
        return Ticket(self._relay.address, self._relay.secret, self._interfaces, seat, supplies)

    def serve(self) -> Message | None:
        """Wait a moment for a message, and return it unless it is the roster's own business."""
        self._board.expire()
        self._settle()
        if (message := self.inbox.get(_TICK_SECONDS)) is None:
            return None
        seat = message.fields.get("rank")
        if message.kind == "address":
            self._board.ask(message["channel"], message)
        elif message.kind == "error":
            raise message["error"]
        elif seat in self._gone:
            if message.kind == "hello":
                message["channel"].close()
        elif message.kind == "hello":
            self.hellos[message["rank"]] = message
        elif message.kind == "meet":
            self._asking[message["rank"]] = message
            self.due.discard(message["rank"])
        elif message.kind == "settled":
            self.settled.add(message["rank"])
            if len(self.settled.intersection(self.live)) >= self._terms.least:
                self._short_since = None
        elif message.kind == "silent":
            waited = f"no heartbeat came from it for {message['timeout']:g} s (ROUNDEL_TIMEOUT)"
            self._on_loss(message["rank"], f"is frozen or cut off: {waited}")
        else:
            return message
        return None

    def tell(self, seat: int, message: Message) -> None:
        if hello := self.hellos.get(seat):
            hello["channel"].send(message)

    def drop(self, seat: int) -> None:
        """Have no more to do with a worker. If it is alive, it is dismissed."""
        if seat in self.live:
            self._board.withdraw(self.members.index(seat))
        self._gone.add(seat)
        self.due.discard(seat)
        self._asking.pop(seat, None)
        if hello := self.hellos.pop(seat, None):
            hello["channel"].close()

    def retire(self, seat: int) -> None:
        """Drop a worker at the next change."""
        self._retiring.add(seat)
        if seat not in self.live:
            self.drop(seat)

    def refuse(self, reason: str) -> None:
        """Name no further generation."""
        self._refusal = reason

    def close(self) -> None:
        self.inbox.close()
        self._relay.close()

    def _settle(self) -> None:
        if self._refusal is not None:
            for seat in [*self._asking]:
                del self._asking[seat]
                if seat in self.live:
                    self.tell(seat, Message("refusal", reason=self._refusal))
                else:
                    self.drop(seat)
            return
        if time.monotonic() > self._due_until:
            self.due.clear()
        live, asking = self.live, self._asking
        waiting = sorted(asking.keys() - {*live} - self._suppliers)
        if not self.is_waiting:
            is_wanted = (
                (waiting and not self.due) or self._retiring & {*live} or len(live) < len(self.members)
            )
            if (is_wanted or len(live) < self._terms.least) and not self._has_called:
                self._has_called = True
                for seat in live:
                    self.tell(seat, Message("change"))
            return
        blames = collections.Counter(
            asking[seat]["blames"] for seat in live if asking[seat]["blames"] in live
        )
        if blames and live == self.members:  # those that cannot reach each other blame each other
            self._on_loss(max(blames, key=lambda seat: (blames[seat], seat)), "was cut off from its peers")
            return
        for seat in self._retiring & {*live}:
            self.drop(seat)
        self._choose([seat for seat in live if seat not in self._retiring], waiting)

    def _choose(self, seats: list[int], waiting: list[int]) -> None:
        asking, terms = self._asking, self._terms
        if self.generation and not any(asking[seat]["has_state"] for seat in seats):
            error = WorkerError(f"every worker that had the job's state is gone{self.last_loss}")
            error._was_lost = True
            raise error
        suppliers = sorted(asking.keys() & self._suppliers - {*seats})
        admits = all(asking[seat]["admits"] for seat in seats)
        is_urgent = self.lacks_rows or any(asking[seat]["leaves"] for seat in seats)
        seats, least = seats + (waiting if admits else []), terms.least if self.generation else terms.first
        if self.lacks_rows and not suppliers:
            self._wait("no worker came to read the frame again, for rows of which no copy was left")
        elif (admits or not self.generation) and not is_urgent and (self.due or len(seats) < least):
            self._wait(
                f"the job needs {max(least, len(seats) + len(self.due))} worker(s), and has {len(seats)}"
            )
        else:
            self._name(seats + suppliers)

    def _wait(self, lack: str) -> None:
        self._short_since, terms = self._short_since or time.monotonic(), self._terms
        seconds, name = terms.timeout, terms.timeout_name
        if terms.start_timeout and not self.generation:
            seconds, name = terms.start_timeout, "start_timeout"
        if time.monotonic() - self._short_since > seconds:
            raise TimeoutError(f"{lack} after {seconds:g} s ({name}){self.last_loss}")

    def _name(self, seats: list[int]) -> None:
        """A host's ranks are consecutive. Those that have the state come first, and then the older."""
        if (limit := self._terms.reset_limit) is not None and self.generation > limit:
            raise WorkerError(f"the job would pass its reset limit of {limit}{self.last_loss}")
        seats.sort(key=lambda seat: not self._asking[seat]["has_state"])
        networks = [self.hellos[seat]["network"] for seat in seats]
        self.members = sorted(seats, key=lambda seat: networks.index(self.hellos[seat]["network"]))
        if not self.generation:  # later, a lack ends only once newcomers have lived to take up the work
            self._short_since = None
        self.generation += 1
        self._board, self._has_called = Board(len(seats)), False
        answer = Message(
            "generation",
            seats=self.members,
            is_first=self.generation == 1,
            secret=secrets.token_hex(32),
            one_host=len({*networks}) == 1,
        )
        for seat in seats:
            del self._asking[seat]
            self.tell(seat, answer)
