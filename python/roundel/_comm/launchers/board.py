"""Passing rank 0's address to the other ranks, through a driver that all of them can reach.

Each init() of each rank makes one short connection. All are answered together, when the last rank has asked,
so an answer can never be left over from an earlier init().
"""

import time

from roundel._comm.channel import Channel, Message
from roundel._comm.settings import LONGEST_WAIT
from roundel._errors import HorovodInternalError

_ANSWER_SECONDS = 10.0  # beyond the start timeout, for a driver that is busy


def ask_board(
    board: str, secret: bytes, rank: int, address: str, dial_timeout: float, timeout: float
) -> str | None:
    """Offer `address` and return rank 0's, or None if the board has gone or has given up."""
    channel = Channel.dial(board, secret, dial_timeout)
    try:
        channel.socket.settimeout(min(timeout, LONGEST_WAIT) + _ANSWER_SECONDS)
        channel.send(Message("address", rank=rank, address=address, timeout=timeout))
        answer = channel.receive()
    finally:
        channel.close()
    if answer is not None and answer.kind == "refusal":
        raise HorovodInternalError(answer["reason"], answer["rank"])
    return None if answer is None else str(answer["address"])


class Board:
    """The answering side. One thread uses it."""

    def __init__(self, size: int) -> None:
        self._address = ""
        self.waiting_since: float | None = None
        self._size = size
        self._waiting: dict[int, Channel] = {}
        self._timeout = 0.0
        self._withdrawn: set[int] = set()
        self._given_up = False

    def ask(self, channel: Channel, question: Message) -> None:
        rank = question["rank"]
        if self._given_up:
            channel.close()
            return
        if rank in self._waiting:
            _answer(channel, Message("refusal", reason=f"two processes claim to be rank {rank}", rank=None))
            return
        if not self._waiting:
            self.waiting_since, self._timeout = time.monotonic(), question["timeout"]
        self._waiting[rank] = channel
        if rank == 0:
            self._address = question["address"]
        self._settle()

    def withdraw(self, rank: int) -> None:
        """Note that `rank` has ended, so that nobody waits for it."""
        self._withdrawn.add(rank)
        self._settle()

    def expire(self) -> None:
        """Refuse those who have waited too long."""
        if self.waiting_since is not None and time.monotonic() - self.waiting_since > self._timeout:
            missing = [rank for rank in range(self._size) if rank not in self._waiting]
            self._answer_all(Message("refusal", reason=absence(missing, self._timeout), rank=missing[0]))

    def give_up(self) -> None:
        """Send every rank, now and later, to its other way of learning the address."""
        self._given_up = True
        self._answer_all(None)

    def _settle(self) -> None:
        if len(self._waiting) == self._size:
            self._answer_all(Message("address", address=self._address))
        elif self._withdrawn:
            rank = min(self._withdrawn)
            reason = f"init() waits for every rank, but rank {rank} has ended without calling it"
            self._answer_all(Message("refusal", reason=reason, rank=rank))

    def _answer_all(self, answer: Message | None) -> None:
        for channel in self._waiting.values():
            _answer(channel, answer)
        self._waiting.clear()
        self.waiting_since = None


def absence(missing: list[int], timeout: float) -> str:
    ranks = ("rank " if len(missing) == 1 else "ranks ") + ", ".join(map(str, missing[:16]))
    more = f" and {len(missing) - 16} more" if len(missing) > 16 else ""
    return f"{ranks}{more} did not call init() within {timeout:g} s (the start timeout)"


def _answer(channel: Channel, answer: Message | None) -> None:
    if answer is not None:
        channel.send(answer)
    channel.close()
