"""The driver's end of each host's agent."""

import contextlib
import socket
import subprocess
import tempfile
import threading

from roundel._comm.channel import Channel, Message
from roundel._engines.local import agent
from roundel._engines.local.hosts import Host
from roundel._engines.local.ssh import advice_on
from roundel._job.failure import Failure
from roundel._job.relay import Inbox

_EXIT_SECONDS = 1.0


class AgentProcess:
    """An agent, or the ssh that leads to one, with a channel to its standard input and output."""

    def __init__(self, command: list[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by end()
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours.detach())
        with theirs:
            theirs.setblocking(True)
            # In its own session, so that Ctrl-C reaches only the driver, which then stops the job in order.
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )

    def await_greeting(self) -> bool:
        with contextlib.suppress(OSError), self.channel.socket.makefile("rb", buffering=0) as lines:
            return any(line.endswith(agent.GREETING) for line in lines)
        return False

    def complaint(self) -> str:
        """Return what it has said on its standard error."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace").strip()

    def end(self, is_patient: bool = True) -> None:
        """An agent whose input has ended stops its ranks, and needs a moment for that."""
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(is_patient * (agent.GRACE_SECONDS + _EXIT_SECONDS))
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self._errors.close()


class AgentHandle:
    """Asks an agent its `question`, and puts all that it says in the inbox."""

    def __init__(self, host: Host, channel: Channel, question: Message, inbox: Inbox) -> None:
        self.host = host
        self.answer: Message | None = None  # to the question, which comes before any rank starts
        self.started = False
        self.ended = False
        self._channel, self._inbox = channel, inbox
        self._reader = threading.Thread(target=self._read, args=(question,), name="roundel-host", daemon=True)
        self._reader.start()

    def start(self, order: Message) -> None:
        self._channel.send(order)

    def stop(self, grace: float) -> None:
        if self.started:
            self._channel.send(Message("stop", grace=grace))
        else:
            self._abandon()

    def close(self) -> None:
        self._channel.close()
        self._reader.join()

    def _abandon(self) -> None:
        self._channel.close()

    def _await_greeting(self) -> bool:
        return True

    def _complaint(self) -> str:
        return ""

    def _read(self, question: Message) -> None:
        running, complaint = list(self.host.ranks), ""
        if self._await_greeting() and self._channel.send(question):
            while (message := self._channel.receive()) is not None:
                if message.kind == "ready":
                    self.answer = message
                elif message.kind == "complaint":  # from whatever carries the agent's messages
                    complaint = message["text"]
                else:
                    self.started = True
                if message.kind == "exit":
                    running.remove(message["rank"])
                self._inbox.put(message)
        if running:
            what = "was lost with" if self.started else "could not be started on"
            reason = complaint or self._complaint() or "the connection ended"
            self._inbox.put(Failure(running[0], f"{what} the host {self.host.name}: {reason}").message())
        self.ended = True
        self._inbox.put(Message("host ended"))


class ChildAgent(AgentHandle):
    """An agent that this process starts, here or through ssh."""

    def __init__(self, host: Host, command: list[str], question: Message, inbox: Inbox) -> None:
        self._child = AgentProcess(command)
        super().__init__(host, self._child.channel, question, inbox)

    def close(self) -> None:
        # A remote agent cleans up by itself, and one that has not done so by now may be cut off.
        self._child.end(is_patient=self.ended or self.host.shares_loopback)
        super().close()
        self._child.close()

    def _abandon(self) -> None:
        self._child.process.terminate()

    def _await_greeting(self) -> bool:
        return self._child.await_greeting()

    def _complaint(self) -> str:
        reason = self._child.complaint()
        return reason + advice_on(reason, self.host.name)
