"""Runs a command as every rank of a job, on this machine or over ssh, through one agent per host."""

import contextlib
import dataclasses
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from roundel._channel import Channel, Message
from roundel._engine import agent
from roundel._engine.environment import (
    LOOPBACK,
    interface_variables,
    rank_variables,
    remote_environment,
    stale_names,
    with_master,
)
from roundel._engine.failure import Failure
from roundel._engine.hosts import Host
from roundel._engine.output import Output
from roundel._engine.ssh import Ssh, advice_on
from roundel._engine.supervisor import Supervisor
from roundel._runtime import settings
from roundel._runtime.launchers import own

_HOST_START_SECONDS = 30.0
_INTERRUPTED_GRACE_SECONDS = 3.0  # time for the ranks to save their work after Ctrl-C or SIGTERM
_EXIT_SECONDS = 1.0
_KILL_SECONDS = 0.5
_LIFELINE_TIMEOUTS = 2  # a host gives up on its driver later than ranks do on each other
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where the ranks run, and how they are reached."""

    hosts: Sequence[Host]
    ssh: Ssh = dataclasses.field(default_factory=Ssh)
    interfaces: Sequence[str] = ()
    start_timeout: float | None = None  # for reaching each host, and for init()
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    python: str = sys.executable
    verbose: bool = False

    @property
    def size(self) -> int:
        return self.hosts[-1].ranks.stop


def python_command(python: str, module: str) -> list[str]:
    """Return the command that calls `module.main()`, whatever the working directory holds."""
    path = "sys.path[:] = [*filter(None, sys.path), sys.argv.pop()]"
    return [python, "-c", f"import sys; {path}; from {module} import main; main()", _PACKAGE_PARENT]


class _RemoteAgent:
    """The driver's handle on one host's agent."""

    def __init__(self, host: Host, command: list[str], question: Message, supervisor: Supervisor) -> None:
        self.host = host
        self.answer: Message | None = None  # to the question, which comes before any rank starts
        self.started = False
        self.ended = False
        self._inbox = supervisor.inbox
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours.detach())
        with theirs:
            theirs.setblocking(True)
            # In its own session, so that Ctrl-C reaches only the driver, which then stops the job in order.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read, args=(question,), name="roundel-host", daemon=True)
        self._reader.start()

    def start(self, order: Message) -> None:
        self._channel.send(order)

    def stop(self, grace: float) -> None:
        if self.started:
            self._channel.send(Message("stop", grace=grace))
        else:
            self._process.terminate()

    def close(self) -> None:
        # A remote agent cleans up by itself, and one that has not done so by now may be cut off.
        patience = agent.GRACE_SECONDS + _EXIT_SECONDS if self.ended or self.host.shares_loopback else 0
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        self._process.wait()
        self._reader.join()
        self._errors.close()

    def _read(self, question: Message) -> None:
        running = list(self.host.ranks)
        if self._await_greeting() and self._channel.send(question):
            while (message := self._channel.receive()) is not None:
                if message.kind == "ready":
                    self.answer = message
                else:
                    self.started = True
                if message.kind == "exit":
                    running.remove(message["rank"])
                self._inbox.put(message)
        if running:
            self._inbox.put(self._loss(running[0]).message())
        self.ended = True
        self._inbox.put(Message("host ended"))

    def _await_greeting(self) -> bool:
        with contextlib.suppress(OSError), self._channel.socket.makefile("rb", buffering=0) as lines:
            return any(line.endswith(agent.GREETING) for line in lines)
        return False

    def _loss(self, rank: int) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._errors.seek(0)
        reason = self._errors.read().decode(errors="replace").strip() or "the connection ended"
        reason += advice_on(reason, self.host.name)
        what = "was lost with" if self.started else "could not be started on"
        return Failure(rank, f"{what} the host {self.host.name}: {reason}")


class ProcessJob:
    """A job's processes, from their start until none is left."""

    def __init__(self, placement: Placement, output: Output, **supervision: Any) -> None:
        """`supervision` goes to the Supervisor."""
        self._placement = placement
        self._start_timeout = placement.start_timeout or settings.start_timeout(default=_HOST_START_SECONDS)
        self._one_host = all(host.shares_loopback for host in placement.hosts)
        self._agents: list[_RemoteAgent] = []
        self.supervisor = Supervisor(
            placement.size,
            output,
            loopback_only=self._one_host,
            interfaces=placement.interfaces,
            **supervision,
        )

    def run(self, command: Sequence[str], linger: float = _EXIT_SECONDS) -> None:
        """Return when every rank has succeeded, after giving them `linger` seconds to exit by themselves."""
        supervisor = self.supervisor
        with self._stopping():
            self._reach_hosts(command)
            self._await_hosts(lambda host: host.answer is not None)
            self._start(command)
            self._await_hosts(lambda host: host.started)
            supervisor.wait(lambda: len(supervisor.results) == supervisor.size)
            supervisor.drain(self._all(lambda host: host.ended), linger)

    def _await_hosts(self, test: Callable[[_RemoteAgent], bool]) -> None:
        self.supervisor.wait(self._all(test), self._start_timeout)
        if late := next((host for host in self._agents if not test(host)), None):
            waited = f"no answer within {self._start_timeout:g} s (the start timeout)"
            text = f"could not be started on the host {late.host.name}: {waited}"
            raise Failure(late.host.ranks[0], text).error()

    def _all(self, test: Callable[[_RemoteAgent], bool]) -> Callable[[], bool]:
        return lambda: all(map(test, self._agents))

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        grace = agent.GRACE_SECONDS
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            try:
                yield
            except KeyboardInterrupt:
                grace = _INTERRUPTED_GRACE_SECONDS
                raise
            finally:
                for host in self._agents:
                    host.stop(grace)
                self.supervisor.drain(self._all(lambda host: host.ended), grace + _KILL_SECONDS)

    def _close(self) -> None:
        self.supervisor.close()
        for host in self._agents:
            host.close()

    def _reach_hosts(self, command: Sequence[str]) -> None:
        """Ask rank 0's host for a port, and the first remote one how it reaches this one."""
        placement, relay, ports = self._placement, self.supervisor.relay, settings.port_range()
        remote = next((host for host in placement.hosts if not host.shares_loopback), None)
        for host in placement.hosts:
            question = Message(
                "prepare",
                ports=[ports.start, ports.stop] if host is placement.hosts[0] else None,
                relay=[relay.address, relay.secret] if host is remote and len(placement.hosts) > 1 else None,
            )
            start = python_command(placement.python, agent.__name__)
            if not host.is_this_machine:
                start = placement.ssh.command(host.name, start)
            if placement.verbose:
                numbers = ", ".join(map(str, host.ranks))
                note = f"{time.asctime()} roundel: starting ranks {numbers} on {host.name}"
                print(f"{note}: {shlex.join(command)}", file=sys.stderr)
            self._agents.append(_RemoteAgent(host, start, question, self.supervisor))

    def _master(self) -> tuple[str, int]:
        """Return where rank 0's host is reached. Its name may be `localhost`, or known only to ssh."""
        first, answers = self._placement.hosts[0], [each.answer for each in self._agents if each.answer]
        if self._one_host or len(answers) == 1:
            address = LOOPBACK
        elif route := next((answer["route"] for answer in answers if answer["route"]), None):
            address = route[1] if first.shares_loopback else route[0]
        else:
            address = socket.gethostname() if first.shares_loopback else first.name.rpartition("@")[2]
        return address, answers[0]["port"]

    def _start(self, command: Sequence[str]) -> None:
        placement, relay = self._placement, self.supervisor.relay
        variables = rank_variables([host.name for host in placement.hosts for _ in host.ranks])
        one_host = self._one_host or len(placement.hosts) == 1
        env = {
            **remote_environment(),
            **interface_variables(placement.interfaces),
            **placement.env,
            **own.job_variables(relay.address, relay.secret, one_host),
        }
        if placement.start_timeout is not None:
            env["HOROVOD_START_TIMEOUT"] = str(placement.start_timeout)
        timeout, master = settings.timeout(env), self._master()
        for each in self._agents:
            ranks = [(rank, with_master(variables[rank], *master)) for rank in each.host.ranks]
            order = Message(
                "start", command=list(command), cwd=os.getcwd(), env=env, stale=stale_names(), ranks=ranks
            )
            if not each.host.shares_loopback:
                order.fields["lifeline"] = relay.address, relay.secret, _LIFELINE_TIMEOUTS * timeout
            each.start(order)
