"""The driver's side of a job, on any engine: output, events, rank 0's address, results and failures."""

import pickle
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from roundel._comm.channel import Blob, Channel, Message
from roundel._comm.launchers.board import Board
from roundel._job.failure import Failure, Inquest
from roundel._job.output import Output
from roundel._job.relay import Inbox, Relay

OnEvent = Callable[[int, Any], object]

_TICK_SECONDS = 0.1


class Supervisor:
    """Acts on the inbox, on the caller's thread, so that callbacks and Ctrl-C behave as usual.

    Workers write to the inbox through the relay. An engine's own threads add what only they can know:
    "output", "exit", "failed", and "error" with an exception to raise.
    """

    def __init__(
        self,
        size: int,
        output: Output,
        *,
        loopback_only: bool,
        interfaces: Sequence[str] = (),
        greet: Callable[[int], Message] | None = None,
        exit_is_success: bool = False,
    ) -> None:
        """With `exit_is_success` the workers are plain commands, which have no result but their status."""
        self.size = size
        self.output = output
        self.inbox = Inbox()
        self.board = Board(size)
        self.inquest = Inquest()
        self.hellos: dict[int, Message] = {}
        self.links: dict[int, Channel] = {}  # the workers that are connected and not yet done
        self.results: dict[int, Sequence[Blob]] = {}
        self.agents: dict[int, Channel] = {}  # by its first rank, each host's that has called the relay
        self.failure: Failure | None = None  # the one that was raised
        self._lost_peers: dict[int, Message] = {}
        self._gone_since: dict[int, float] = {}
        self.on_event: OnEvent | None = None
        self.handlers: dict[str, Callable[[Message], None]] = {}  # for an engine's own kinds of message
        self.tolerates_losses = False  # if so, a rank that fails counts as done, with no result
        self._exit_is_success = exit_is_success
        self.relay = Relay(self.inbox, loopback_only, interfaces, greet)

    def wait(self, finished: Callable[[], bool], timeout: float = float("inf")) -> None:
        """Serve the job until `finished()` or the timeout. Raise its first failure, if it has one."""
        deadline = time.monotonic() + timeout
        while True:
            for rank in self.inquest.take_ranks() if self.tolerates_losses else ():
                self.results.setdefault(rank, ())
            if self.inquest.is_overdue():
                self._catch_up()
            if failure := self.inquest.verdict(succeeded=self.results):
                self.failure = failure
                raise failure.error()
            if not self.inquest and (finished() or time.monotonic() > deadline):
                return
            if message := self.inbox.get(_TICK_SECONDS):
                self._handle(message)
            self.board.expire()

    def drain(self, finished: Callable[[], bool], timeout: float) -> None:
        """Once the outcome is settled, go on showing output until `finished()` or the timeout."""
        deadline = time.monotonic() + timeout
        # A rank's failure can overtake what another sent before it, such as a checkpoint.
        wanted = ("hello", "unlinked", "output", "exit", *(("event",) if self.failure else ()))
        while time.monotonic() < deadline:
            over = finished()
            message = self.inbox.get(0 if over else _TICK_SECONDS)
            if (message is None and over) or (message is not None and message.kind == "dismissal"):
                return
            if message is not None and message.kind in wanted:
                self._handle(message)

    def mourn(self, seconds: float) -> bool:
        """Report the ranks that hung up without a result, once their engine has had so long to say why."""
        now, gone = time.monotonic(), self.hellos.keys() - self.links.keys() - self.results.keys()
        overdue = [rank for rank in gone if now - self._gone_since.setdefault(rank, now) > seconds]
        for rank in overdue:
            self.inquest.add(Failure(rank, "died, or was cut off from the driver"))
        return bool(overdue)

    def dismiss(self) -> None:
        """From any thread: make `wait` raise."""
        self.inbox.put(Message("dismissal"))

    def close(self) -> None:
        self.inbox.close()
        self.relay.close()
        self.output.flush()

    def _catch_up(self) -> None:
        """A blamed rank may have told its story in time, while a slow callback held this thread up."""
        for _ in range(self.inbox.backlog()):
            if message := self.inbox.get(0):
                self._handle(message)

    def _handle(self, message: Message) -> None:
        match message.kind:
            case "hello":
                self.hellos[message["rank"]] = message
                self.links[message["rank"]] = message["channel"]
            case "agent":
                self.agents[message["rank"]] = message["channel"]
            case "unlinked":
                self.links.pop(message["rank"], None)
            case "address":
                self.board.ask(message["channel"], message)
            case "output":
                self.output.write(message["rank"], message["stream"], message.blobs[0])
            case "event" if self.on_event is not None:
                self.on_event(message["rank"], pickle.loads(message.blobs[0]))
            case "question":
                answer = self.on_event and self.on_event(message["rank"], pickle.loads(message.blobs[0]))
                if link := self.links.get(message["rank"]):
                    link.send(Message("answer", is_true=bool(answer)))
            case "done":
                self._succeed(message["rank"], message.blobs)
            case "failed":
                self.inquest.add(Failure(**message["failure"]))
            case "report follows":
                self.inquest.allow(message["seconds"])
            case "silent" if not self.inquest and message["rank"] not in self.results:
                waited = f"no heartbeat came from it for {message['timeout']:g} s (ROUNDEL_TIMEOUT)"
                text = f"stopped responding to the driver. It is frozen or cut off: {waited}"
                self.inquest.add(Failure(message["rank"], text))
            case "lost peer":
                self._lost_peers[message["rank"]] = message  # no failure unless the rank's command fails
                message["channel"].close()
            case "exit":
                self._exit(message["rank"], message["status"])
            case "error":
                raise message["error"]
            case "dismissal":
                raise InterruptedError("the job has no more use for these workers")
            case "lost":  # as the rank's own fault, unless it tells of another within a moment
                self.inquest.suspect(message["rank"], message["how"])
            case kind if kind in self.handlers:
                self.handlers[kind](message)

    def _succeed(self, rank: int, result: Sequence[Blob]) -> None:
        self.results[rank] = result
        self.board.withdraw(rank)
        if link := self.links.pop(rank, None):
            link.close()  # the worker waits for this, so its exit cannot overtake its result

    def _exit(self, rank: int, status: int) -> None:
        self.output.flush(rank)
        if rank in self.results:
            return
        if status == 0 and self._exit_is_success:
            self._succeed(rank, ())
            return
        text, blames = f"died: {_describe_status(status)}", None
        if lost := self._lost_peers.get(rank):
            text, blames = f"failed: {lost['reason']}", lost["peer"]
        elif tail := self.output.tail(rank):
            text += f"\n\nThe end of its standard error:\n{tail}"
        self.inquest.add(Failure(rank, text, blames, status=status if status >= 0 else 128 - status))


def _describe_status(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = ", which is how the system ends a process when memory runs out" if name == "SIGKILL" else ""
    return f"it was killed by {name}{hint}"
