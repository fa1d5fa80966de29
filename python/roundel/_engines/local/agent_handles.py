"""The driver's end of each host's agent."""

import contextlib
import pathlib
import socket
import subprocess
import tempfile
import threading

from roundel._comm.channel import Channel, Message
from roundel._engines.local import agent
from roundel._engines.local.hosts import Host, advice_on
from roundel._job.failure import Failure
from roundel._job.relay import Inbox

_EXIT_SECONDS = 1.0
_PACKAGE_PARENT = str(pathlib.Path(__file__).absolute().parents[3])


def python_command(python: str, module: str) -> list[str]:
    """Return the command that calls `module.main()`, whatever the working directory holds."""
    path = "sys.path[:] = [*filter(None, sys.path), sys.argv.pop()]"
    return [python, "-c", f"import sys; {path}; from {module} import main; main()", _PACKAGE_PARENT]


class AgentProcess:
    """An agent, or the ssh that leads to one, with a channel to its standard input and output."""

    def __init__(self, command: list[str], env: dict[str, str] | None = None) -> None:
        self._has_greeted = False
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by end()
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours.detach())
        with theirs:
            theirs.setblocking(True)
            # In its own session, so that Ctrl-C reaches only the driver, which then stops the job in order.
            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )

    def await_greeting(self) -> bool:
        with contextlib.suppress(OSError), self.channel.socket.makefile("rb", buffering=0) as lines:
            self._has_greeted = self._has_greeted or any(line.endswith(agent.GREETING) for line in lines)
        return self._has_greeted

    def release(self) -> None:
        """Called in place of `end` if it has said that it is idle."""
        self.end()

    def complaint(self) -> str:
        """Return what it has said on its standard error."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        with contextlib.suppress(ValueError):  # it has been ended meanwhile
            self._errors.seek(0)
            return self._errors.read().decode(errors="replace").strip()
        return ""

    def end(self, is_patient: bool = True) -> None:
        """An agent whose input has ended stops its ranks, and needs a moment for that."""
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(is_patient * (agent.GRACE_SECONDS + _EXIT_SECONDS))
        self.process.kill()
        self.process.wait()
        self._errors.close()


class AgentHandle:
    """Asks an agent its `question`, and puts all that it says in the inbox.

    The agent is a child of this process, or else at the other end of a channel that an engine has made.
    """

    def __init__(self, host: Host, agent: AgentProcess | Channel, question: Message, inbox: Inbox) -> None:
        self._child = None if isinstance(agent, Channel) else agent
        self._channel = agent if isinstance(agent, Channel) else agent.channel
        self.host = host
        self.answer: Message | None = None  # to the question, which comes before any rank starts
        self.started = False
        self.ended = False
        self._is_idle = False
        self._inbox = inbox
        self._reader = threading.Thread(target=self._read, args=(question,), name="roundel-host", daemon=True)
        self._reader.start()

    def start(self, order: Message) -> None:
        self._channel.send(order)

    def stop(self, grace: float) -> None:
        if self.started:
            self._channel.send(Message("stop", grace=grace))
        elif self._child:
            self._child.process.terminate()
        else:
            self._channel.close()

    def close(self) -> None:
        if self._child and self._is_idle:
            self._reader.join()
            return self._child.release()
        self._channel.close()
        if self._child:  # a remote agent cleans up by itself, and one that has not by now may be cut off
            self._child.end(is_patient=self.ended or self.host.shares_loopback)
        self._reader.join()

    def _read(self, question: Message) -> None:
        running, complaint = list(self.host.ranks), ""
        if (not self._child or self._child.await_greeting()) and self._channel.send(question):
            while (message := self._channel.receive()) is not None:
                if message.kind == "idle":
                    self._is_idle = True
                    break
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
            reason = (self._child.complaint() if self._child else complaint) or "the connection ended"
            reason += advice_on(reason, self.host.name)
            self._inbox.put(Failure(running[0], f"{what} the host {self.host.name}: {reason}").message())
        self.ended = True
        self._inbox.put(Message("host ended"))
