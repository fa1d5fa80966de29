"""A worker's side of an elastic job. A group is never repaired: the driver names the next one."""

import contextlib
import json
import os
import queue
import signal
import threading
from collections.abc import Iterator
from typing import NamedTuple

from roundel._comm import settings
from roundel._comm.channel import Channel, Message, keep_alive
from roundel._comm.launch import Launch, network_id
from roundel._comm.launchers.board import ask_board
from roundel._comm.launchers.own import DIAL_SECONDS
from roundel._comm.launchers.pulse import start_pulse
from roundel._errors import HorovodInternalError, lost_peer

TICKET = "ROUNDEL_ELASTIC_TICKET"  # the variable in which a command gets its own


class Ticket(NamedTuple):
    address: str  # the driver's
    secret: str
    interfaces: list[str]
    seat: int  # a number that no other worker of the job has had
    supplies: bool = False  # whether it only brings rows


class Dismissed(SystemExit):
    """The job has no more use for this worker."""


class Refused(RuntimeError):
    """The driver forms no further group."""


class Member:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.is_leaving = False
        self.has_met = False
        self.local_rank: int | None = None  # if it is the same in every group
        self.has_state = False  # whether a Horovod program was in the first group, or has synchronized
        self._is_called = False  # by the driver, to a new group
        self._seats: list[int] = []  # by rank, in the latest group
        self._answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._channel = Channel.dial(ticket.address, ticket.secret.encode(), DIAL_SECONDS)
        keep_alive(self._channel.socket, 2 * settings.timeout())
        self.send(Message("hello", rank=ticket.seat, network=network_id()))
        self._pulse = start_pulse(ticket.address, ticket.secret, ticket.seat)
        threading.Thread(target=self._listen, name="roundel-member", daemon=True).start()

    @property
    def wants_change(self) -> bool:
        return self._is_called or self.is_leaving

    def send(self, message: Message) -> bool:
        return self._channel.send(message)

    def ask(self, message: Message) -> Message:
        """Return the driver's answer. A worker that it has given up, or cannot hear, is dismissed."""
        if not self.send(message) or (answer := self._answers.get()) is None:
            raise Dismissed
        return answer

    def meet(
        self, error: BaseException | None, *, admits: bool, has_state: bool, lacks_rows: bool = False
    ) -> Launch:
        """Wait for a place in the next group, which has newcomers only if every member `admits` them."""
        rank = lost_peer(error)
        blames = self._seats[rank] if rank is not None and rank < len(self._seats) else None
        wishes = {
            "admits": admits,
            "has_state": has_state,
            "lacks_rows": lacks_rows,
            "leaves": self.is_leaving,
        }
        answer = self.ask(Message("meet", (), blames=blames, **wishes))
        if answer.kind == "refusal":
            raise Refused(answer["reason"]) from error
        self._seats, self.has_met = answer["seats"], True
        self.has_state |= answer["is_first"]
        ticket, own, timeout = self.ticket, self._seats.index(self.ticket.seat), settings.timeout()

        def share(address: str) -> str:
            shared = ask_board(ticket.address, ticket.secret.encode(), own, address, DIAL_SECONDS, timeout)
            if shared is None:
                raise HorovodInternalError("the connection to the driver was lost while a group was formed")
            return shared

        size, secret = len(self._seats), answer["secret"].encode()
        return Launch(own, size, secret, share, answer["one_host"], timeout, ticket.interfaces, gathers=True)

    def settle(self) -> None:
        """Say that this worker has all that it needs to work in the latest group."""
        self.has_state = True
        self.send(Message("settled"))

    @contextlib.contextmanager
    def leaving_on_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_leaving", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)

    def close(self) -> None:
        for channel in filter(None, (self._channel, self._pulse)):
            channel.close()

    def _listen(self) -> None:
        while (message := self._channel.receive()) is not None:
            if message.kind in ("change", "generation"):
                self._is_called = message.kind == "change"
            if message.kind == "leave":
                self.is_leaving = True
            if message.kind not in ("change", "arrived", "leave"):
                self._answers.put(message)
        self._is_called = True
        self._channel.close()
        self._answers.put(None)


_member: Member | None = None


def current() -> Member | None:
    """Return this process's membership, if its job is elastic."""
    global _member
    if _member is None and TICKET in os.environ:  # no process that this one starts is to take it
        _member = Member(Ticket(*json.loads(os.environ.pop(TICKET))))
    return _member


@contextlib.contextmanager
def membership(ticket: Ticket) -> Iterator[Member]:
    global _member
    with contextlib.closing(Member(ticket)) as _member:
        try:
            yield _member
        finally:
            _member = None
