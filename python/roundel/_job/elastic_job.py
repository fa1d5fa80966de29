"""Running a function on a frame while workers come and go.

The first crew is an ordinary one, with the rows. Each later worker is a crew of its own. Events, failures and
the result go to the roster, so a crew only starts its workers and shows their output.
"""

import dataclasses
import functools
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from roundel._comm import state
from roundel._comm.channel import Message
from roundel._comm.member import Dismissed, Ticket, membership
from roundel._errors import WorkerError
from roundel._job import events
from roundel._job.engine import Offer, Source, Workers
from roundel._job.failure import Failure
from roundel._job.fleet import Fleet
from roundel._job.roster import Roster, Terms
from roundel._job.supervisor import OnEvent
from roundel._job.task import ShardOptions, Task
from roundel._pickling import Pickled

_STARTS = 3  # of the first crew, if it loses a worker before they have met
_HIRING_SECONDS, _LONGEST_PAUSE = 0.5, 60.0
_LEAVING_SECONDS = 2.0


def serve(ticket: Ticket, fn: Callable[..., Any], *shard: Any) -> None:
    """On a worker. `fn` returns the job's result on one, and on the others raises `Dismissed`."""
    ticket = ticket._replace(seat=ticket.seat + (state.rank() if shard else 0))
    if not shard:  # its crew has called it rank 0
        os.environ["HOROVOD_RANK"] = os.environ["RANK"] = str(ticket.seat)
    with membership(ticket) as member:
        events.set_link(member)
        try:
            member.ask(Message("done", Pickled(fn(*shard)).blobs()))
        except Dismissed:
            member.send(Message("left"))
        except BaseException as error:
            if member.has_met:  # until then, its crew knows best who failed first
                member.send(Failure.from_exception(ticket.seat, error).message())
            raise


class ElasticJob:
    def __init__(
        self, fn: Callable[..., Any], source: Source, workers: Workers, offer: Offer, shard: ShardOptions
    ) -> None:
        assert workers.most is not None
        self._fn, self._source, self._workers, self._offer, self._shard = fn, source, workers, offer, shard
        terms = Terms(workers.least, workers.least, offer.timeout, "start_timeout")
        self._roster = Roster(terms, offer.loopback_only, offer.interfaces, self._lose)
        self._fleet = Fleet(self._roster.inbox)
        self._seats = 0  # that have been given out
        self._first = range(0)  # the first crew's
        self._running: set[int] = set()
        self._supplier: int | None = None
        self._starts, self._most = 0, workers.most
        self._next_hire, self._pause = 0.0, _HIRING_SECONDS

    def run(self, on_event: OnEvent) -> Any:
        roster = self._roster
        try:
            self._start()
            while (message := roster.serve()) is None or message.kind != "done":
                if message is not None:
                    self._handle(message, on_event)
                if roster.generation:
                    self._hire()
                    for seat in self._fleet.recalled():
                        roster.tell(seat, Message("leave"))
            present = [*roster.hellos]
            for seat in present:
                roster.drop(seat)
            self._fleet.await_ends([self._first.start, *present], _LEAVING_SECONDS)
            return Pickled.of_blobs(message.blobs).open()
        finally:
            roster.close()
            self._fleet.close()

    def _start(self) -> None:
        count = self._workers.bounded(self._offer.room(0))
        self._first, self._seats = range(self._seats, self._seats + count), self._seats + count
        self._running, self._starts = set(self._first), self._starts + 1
        crew = self._with_rows(self._first.start, count, False)()
        self._roster.expect(self._first)
        self._fleet.start(self._first.start, lambda: crew, 0)

    def _with_rows(self, seat: int, count: int, supplies: bool) -> Callable[[], Any]:
        task, workers = (
            self._task(seat, self._shard, supplies),
            dataclasses.replace(self._workers, count=count),
        )
        return functools.partial(self._source.engine.start, task, self._source, workers)

    def _task(self, seat: int, shard: ShardOptions | None, supplies: bool = False) -> Task:
        call = functools.partial(serve, self._roster.ticket(seat, supplies), self._fn)
        return Task.of(call, shard=shard, pickled=self._source.engine.pickled)

    def _handle(self, message: Message, on_event: OnEvent) -> None:
        match message.kind:
            case "event" | "question":
                answer = on_event(message["rank"], pickle.loads(message.blobs[0]))
                if message.kind == "question":
                    self._roster.tell(message["rank"], Message("answer", is_true=bool(answer)))
            case "failed":
                raise Failure(**message["failure"]).error()
            case "left":
                self._lose(message["rank"], "has left")
            case "unlinked":
                self._lose(message["rank"], "died")
            case "ended":
                self._end(message["seat"], message["error"])

    def _end(self, seat: int, error: BaseException | None) -> None:
        is_lost = isinstance(error, WorkerError) and error._was_lost
        if not self._roster.generation:
            if seat != self._first.start:
                return
            if error is not None and not (is_lost and self._starts < _STARTS):
                raise error
            _say(f"{str(error).splitlines()[0].rstrip(':')}. Starting again")
            for each in self._first:
                self._roster.drop(each)
            self._start()
        elif error is not None and seat in self._running and seat not in self._roster.hellos:
            if seat == self._supplier and not (is_lost or isinstance(error, TimeoutError)):
                raise error
            if not isinstance(error, TimeoutError):  # which says only that the engine had no room
                _say(f"a further worker could not be started: {str(error).splitlines()[0]}")
            self._lose(seat, "could not be started")

    def _lose(self, seat: int, how: str) -> None:
        roster = self._roster
        if not roster.generation:  # some rows have no second copy yet, so the crew starts again
            if crew := self._fleet.crews.get(self._first.start):
                crew.supervisor.inbox.put(Message("lost", rank=seat - self._first.start, how=how))
            roster.due.add(seat)
            return
        if seat == self._supplier:
            self._supplier = None
        elif seat in roster.live:
            roster.last_loss = f"; the last to go was worker {seat}, which {how}"
            _say(f"worker {seat} {how}")
        if seat in self._running and seat not in self._first and seat not in roster.settled:
            self._next_hire, self._pause = (
                time.monotonic() + self._pause,
                min(2 * self._pause, _LONGEST_PAUSE),
            )
        self._running.discard(seat)
        roster.drop(seat)
        if seat not in self._first and how != "has left":
            self._fleet.stop(seat)

    def _hire(self) -> None:
        roster = self._roster
        if crew := self._fleet.crews.get(self._first.start):
            crew.supervisor.tolerates_losses = True
        if roster.lacks_rows:
            for seat in self._running - {*roster.members, self._supplier}:  # they may hold the room for it
                self._running.discard(seat)
                roster.drop(seat)
                self._fleet.stop(seat)
            if self._supplier is None and roster.is_waiting:
                self._supplier = self._add(lambda seat: self._with_rows(seat, 1, True))
        elif (now := time.monotonic()) >= self._next_hire and len(self._running) < self._most:
            self._next_hire = now + _HIRING_SECONDS
            for _ in range(int(min(self._offer.room(len(self._running)), self._most - len(self._running)))):
                self._add(lambda seat: functools.partial(self._offer.hire, self._task(seat, None)))

    def _add(self, maker: Callable[[int], Callable[[], Any]]) -> int:
        seat, self._seats = self._seats, self._seats + 1
        self._running.add(seat)
        self._fleet.start(seat, maker(seat), seat)
        return seat


def _say(text: str) -> None:
    tqdm.write(f"roundel: {text}", sys.stderr)
