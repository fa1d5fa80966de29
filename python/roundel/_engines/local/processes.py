"""Runs a command as every rank of a job, on this machine or over ssh, through one agent per host."""

import dataclasses
import os
import shlex
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roundel._comm import settings
from roundel._comm.channel import Channel, Message
from roundel._comm.launchers import own
from roundel._engines.local import agent, spares
from roundel._engines.local.agent_handles import AgentHandle, AgentProcess, python_command
from roundel._engines.local.hosts import Host, Ssh
from roundel._job.engine import Crew
from roundel._job.environment import (
    LOOPBACK,
    interface_variables,
    rank_variables,
    remote_environment,
    stale_names,
    with_master,
)
from roundel._job.failure import Failure
from roundel._job.output import Output
from roundel._job.supervisor import Supervisor

_HOST_START_SECONDS = 30.0
_IMPORT_SECONDS = 600.0
_INTERRUPTED_GRACE_SECONDS = 3.0  # time for the ranks to save their work after Ctrl-C or SIGTERM
_EXIT_SECONDS = 1.0
_KILL_SECONDS = 0.5
_LIFELINE_TIMEOUTS = 2  # a host gives up on its driver later than ranks do on each other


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
    place: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of one rank, in an elastic job
    libraries: Sequence[str] = ()  # with any, a task's ranks on this machine are forked with these imported

    @property
    def size(self) -> int:
        return self.hosts[-1].ranks.stop


class ProcessCrew(Crew):
    """A job's processes, from their start until none is left."""

    _linger_seconds = _EXIT_SECONDS  # for them to exit by themselves, once every rank has succeeded

    def __init__(
        self, command: Sequence[str], placement: Placement, output: Output, **supervision: Any
    ) -> None:
        """`supervision` goes to the Supervisor."""
        self._command, self._placement = list(command), placement
        self._start_timeout = placement.start_timeout or settings.start_timeout(default=_HOST_START_SECONDS)
        if placement.libraries:  # the agent answers once it has imported them, perhaps from a slow disk
            self._start_timeout = max(self._start_timeout, _IMPORT_SECONDS)
        self._is_here = all(host.shares_loopback for host in placement.hosts)
        self._one_host = self._is_here or len({host.name for host in placement.hosts}) == 1
        self._agents: list[AgentHandle] = []
        self.supervisor = Supervisor(
            placement.size,
            output,
            loopback_only=self._is_here,
            interfaces=placement.interfaces,
            **supervision,
        )

    def wait(self) -> None:
        supervisor = self.supervisor
        self._reach_hosts()
        self._await_hosts(lambda host: host.answer is not None)
        self._start()
        self._await_hosts(lambda host: host.started)
        supervisor.wait(lambda: len(supervisor.results) == supervisor.size)
        supervisor.drain(self._all(lambda host: host.ended), self._linger_seconds)

    def stop(self, cause: BaseException | None) -> None:
        grace = _INTERRUPTED_GRACE_SECONDS if isinstance(cause, KeyboardInterrupt) else agent.GRACE_SECONDS
        try:
            for host in self._agents:
                host.stop(grace)
            self.supervisor.drain(self._all(lambda host: host.ended), grace + _KILL_SECONDS)
        finally:
            self.supervisor.close()
            for host in self._agents:
                host.close()

    def _reach(self, host: Host) -> AgentProcess | Channel:
        """Start a host's agent. An engine that has its own way to a host replaces this and `_process_on`."""
        placement = self._placement
        if placement.libraries:
            return spares.take(placement.libraries, placement.size)
        start = python_command(placement.python, agent.__name__)
        if not host.is_this_machine:
            start = placement.ssh.command(host.name, start)
        if placement.verbose:
            note = (
                f"{time.asctime()} roundel: starting ranks {', '.join(map(str, host.ranks))} on {host.name}"
            )
            print(f"{note}: {shlex.join(self._command)}", file=sys.stderr)
        return AgentProcess(start)

    def _process_on(self, host: Host) -> tuple[list[str], str, dict[str, str]]:
        """Return the command of a host's ranks, their folder, and what they get of this environment."""
        return self._command, os.getcwd(), remote_environment()

    def _await_hosts(self, test: Callable[[AgentHandle], bool]) -> None:
        self.supervisor.wait(self._all(test), self._start_timeout)
        if late := next((host for host in self._agents if not test(host)), None):
            waited = f"no answer within {self._start_timeout:g} s (the start timeout)"
            text = f"could not be started on the host {late.host.name}: {waited}"
            raise Failure(late.host.ranks[0], text).error()

    def _all(self, test: Callable[[AgentHandle], bool]) -> Callable[[], bool]:
        return lambda: all(map(test, self._agents))

    def _reach_hosts(self) -> None:
        """Ask rank 0's host for a port, and the first remote one how it reaches this one."""
        placement, relay, ports = self._placement, self.supervisor.relay, settings.port_range()
        remote = next((host for host in placement.hosts if not host.shares_loopback), None)
        for host in placement.hosts:
            question = Message(
                "prepare",
                ports=[ports.start, ports.stop] if host is placement.hosts[0] else None,
                relay=[relay.address, relay.secret] if host is remote and not self._one_host else None,
            )
            self._agents.append(AgentHandle(host, self._reach(host), question, self.supervisor.inbox))

    def _master(self) -> tuple[str, int]:
        """Return where rank 0's host is reached. Its name may be `localhost`, or known only to ssh."""
        first, answers = self._placement.hosts[0], [each.answer for each in self._agents if each.answer]
        if self._one_host:
            address = LOOPBACK
        elif route := next((answer["route"] for answer in answers if answer["route"]), None):
            address = route[1] if first.shares_loopback else route[0]
        else:
            address = socket.gethostname() if first.shares_loopback else first.name.rpartition("@")[2]
        return address, answers[0]["port"]

    def _start(self) -> None:
        placement, relay, master = self._placement, self.supervisor.relay, self._master()
        variables = rank_variables([host.name for host in placement.hosts for _ in host.ranks])
        of_job = {
            **interface_variables(placement.interfaces),
            **placement.env,
            **own.job_variables(relay.address, relay.secret, self._one_host),
        }
        if placement.start_timeout is not None:
            of_job["HOROVOD_START_TIMEOUT"] = str(placement.start_timeout)
        for each in self._agents:
            command, folder, env = self._process_on(each.host)
            env |= of_job
            ranks = [
                (rank, with_master({**variables[rank], **placement.place}, *master))
                for rank in each.host.ranks
            ]
            order = Message("start", command=command, cwd=folder, env=env, stale=stale_names(), ranks=ranks)
            if not each.host.shares_loopback:
                order.fields["lifeline"] = (
                    relay.address,
                    relay.secret,
                    _LIFELINE_TIMEOUTS * settings.timeout(env),
                )
            each.start(order)
