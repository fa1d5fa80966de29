"""Starts one host's ranks, passes on their output and their exits, and ends them when the driver goes.

It is a process of its own, here or behind ssh, and talks to the driver over its standard input and output.
So the command and the environment pass through no shell and appear in no command line, and the ranks are
ended even if the driver is killed outright.

An agent that was asked to preload a framework forks its ranks, and then waits for the next job.
"""

import contextlib
import ctypes
import fcntl
import os
import selectors
import signal
import subprocess
import sys
import threading
import time

from roundel._comm.channel import Channel, Message, keep_alive
from roundel._engines.local import preloading
from roundel._errors import HorovodInternalError
from roundel._job.ports import reserved_port
from roundel._job.resources import usable_cores

# Whatever comes before this line is the chatter of a remote login script.
GREETING = b"roundel agent, protocol 2\n"
GRACE_SECONDS = 1.0
PROGRAM = "roundel._engines.local.program"  # what a task's rank runs

_LOCATE_SECONDS = 3.0
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def _send(message: Message) -> None:
    with contextlib.suppress(OSError):  # the end of the input will say that the driver has gone
        for piece in message.encode():
            rest = memoryview(piece)
            while rest:
                rest = rest[os.write(1, rest) :]


def _receive() -> Message | None:
    try:
        return Message.read(lambda buffer: os.readv(0, [buffer]))
    except OSError:
        return None


def _driver_is_cut_off(address: str, secret: str, timeout: float) -> bool:
    """Hold an idle connection to the driver until it ends, and return whether its host fell silent.

    sshd would take hours to notice. The driver's kernel answers the probes, so a busy or suspended driver
    does not count.
    """
    try:
        with Channel.dial(address, secret.encode(), timeout).socket as line:
            keep_alive(line, timeout)
            line.recv(1)
    except HorovodInternalError:
        return False  # the ranks cannot reach it either, and will say so
    except OSError as error:
        return not isinstance(error, ConnectionError)
    return False


def _route_to(address: str, secret: str) -> list[str] | None:
    """Return this host's address and the driver's, as each reaches the other."""
    try:
        with Channel.dial(address, secret.encode(), _LOCATE_SECONDS).socket as line:
            return [end[0].removeprefix("::ffff:") for end in (line.getsockname(), line.getpeername())]
    except (HorovodInternalError, OSError):
        return None


def defaults(ranks: int) -> dict[str, str]:
    """Return what each of a host's ranks has unless the environment says otherwise."""
    return {"OMP_NUM_THREADS": str(max(usable_cores() // ranks, 1)), "PYTHONUNBUFFERED": "1"}


class _Forked(BaseException):
    """Takes a forked rank out of the agent's code."""


class _Fork:
    """As much of a `Popen` as is needed here. In the child, making one raises `_Forked`."""

    def __init__(self, cwd: str, env: dict[str, str], stdout: int, stderr: int) -> None:
        has_session, told = os.pipe()
        if pid := os.fork():
            self.pid = pid
            os.close(told)
            os.read(has_session, 1)  # until then, a signal to its group would be lost
            os.close(has_session)
            return
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDONLY)
        for stream, source in enumerate((nothing, stdout, stderr)):
            os.dup2(source, stream)
        for fd in (nothing, has_session, told):
            os.close(fd)
        raise _Forked(cwd, env)

    def wait(self) -> None:
        os.waitpid(self.pid, 0)


class _Rank:
    """A rank's process, which leads a process group of its own."""

    def __init__(self, rank: int, command: list[str] | None, cwd: str, env: dict[str, str]) -> None:
        """Without a command, it is a fork."""
        self.rank = rank
        self.running = True
        self.status = 0
        pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self.streams = {read_end: stream for stream, (read_end, _) in pipes.items()}
        stdout, stderr = (write_end for _, write_end in pipes.values())
        try:
            self.process = (
                _Fork(cwd, env, stdout, stderr)
                if command is None
                else subprocess.Popen(
                    command,
                    cwd=cwd,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                    preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                )
            )
        except BaseException:
            self.close()
            raise
        finally:
            os.close(stdout)
            os.close(stderr)
        for fd in self.streams:
            os.set_blocking(fd, False)

    def close(self) -> None:
        for fd in self.streams:
            os.close(fd)

    def forward(self, fd: int) -> bool:
        """Pass on all that the pipe holds. Return False at its end."""
        try:
            data = os.read(fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return True
        if data:
            _send(Message("output", [data], rank=self.rank, stream=self.streams[fd]))
        return bool(data)

    def report_exit(self) -> None:
        # The process is left unreaped, so that its id still names its group and nothing else.
        ended = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is not None:
            self.running = False
            for fd in self.streams:
                self.forward(fd)
            self.status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            _send(Message("exit", rank=self.rank, status=self.status))

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


class _Agent:
    def __init__(self) -> None:
        self._ranks: list[_Rank] = []
        self._kill_at: float | None = None
        self._selector = selectors.PollSelector()
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        heeded = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in heeded}
        self.may_go_on = True  # to another job
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._selector.register(0, selectors.EVENT_READ)

    def close(self) -> None:
        """Leave the process as it was, for another job or for a forked rank."""
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        os.close(signal.set_wakeup_fd(-1))
        os.close(self._signals)
        for rank in self._ranks:
            rank.close()

    def start(self, order: Message, forks: bool) -> None:
        for number, variables in order["ranks"]:
            env = {**defaults(len(order["ranks"])), **os.environ, **order["env"], **variables}
            env = {name: value for name, value in env.items() if name not in order["stale"]}
            rank = _Rank(number, None if forks else order["command"], order["cwd"], env)
            self._ranks.append(rank)
            for fd in rank.streams:
                self._selector.register(fd, selectors.EVENT_READ, rank)
        if lifeline := order.fields.get("lifeline"):
            threading.Thread(target=self._hold, args=lifeline, daemon=True).start()

    def watch(self) -> None:
        """Return once every rank has exited, or has been asked to stop and has had its time."""
        while any(rank.running for rank in self._ranks):
            timeout = None if self._kill_at is None else self._kill_at - time.monotonic()
            if timeout is not None and timeout <= 0:
                return
            for key, _ in self._selector.select(timeout):
                if key.fd == 0:
                    self._obey(_receive())
                elif key.fd == self._signals:
                    self._notice(set(os.read(self._signals, 4096)))
                elif not key.data.forward(key.fd):
                    self._selector.unregister(key.fd)

    def kill(self) -> None:
        """End what is left of the ranks, and of the processes that they started."""
        for rank in self._ranks:
            rank.signal_group(signal.SIGKILL)
        for rank in self._ranks:
            rank.process.wait()

    def _hold(self, address: str, secret: str, timeout: float) -> None:
        if _driver_is_cut_off(address, secret, timeout):
            # The main thread may be stuck in a write that nobody will ever read.
            self._stop(GRACE_SECONDS)
            time.sleep(GRACE_SECONDS)
            self.kill()
            os._exit(1)

    def _obey(self, message: Message | None) -> None:
        if message is None:
            self._selector.unregister(0)
        self._stop(GRACE_SECONDS if message is None else message["grace"])

    def _notice(self, signals: set[int]) -> None:
        if signals - {signal.SIGCHLD}:
            self.may_go_on = False
            self._stop(GRACE_SECONDS)
        for rank in self._ranks:
            if rank.running:
                rank.report_exit()
                if rank.status < 0 and self._kill_at is None:  # memory may be short, or the libraries spoilt
                    self.may_go_on = False

    def _stop(self, grace: float) -> None:
        if self._kill_at is None:
            for rank in self._ranks:
                rank.signal_group(signal.SIGTERM)
                rank.signal_group(signal.SIGCONT)  # a frozen rank cannot act on a signal
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + grace)


def main() -> None:
    os.write(1, GREETING)
    try:
        _serve()
        os._exit(0)  # whatever threads a library has started
    except _Forked as forked:
        place = forked.args
    preloading.run_forked(PROGRAM, *place)


def _serve() -> None:
    preloaded: set[str] = set()
    forks = False
    while (message := _receive()) is not None:
        if message.kind == "preload" and not preloaded.issuperset(message["modules"]):
            forks = (forks or not preloaded) and preloading.preload(message["modules"], message["path"])
            preloaded.update(message["modules"])
        elif message.kind == "prepare":
            if not (_do_job(message, forks) and preloaded):
                return
            _send(Message("idle"))


def _do_job(question: Message, forks: bool) -> bool:
    """Return whether another may follow."""
    with contextlib.ExitStack() as stack:
        ports, relay = question["ports"], question["relay"]
        port = stack.enter_context(reserved_port(range(*ports))) if ports else None
        _send(Message("ready", port=port, route=_route_to(*relay) if relay else None))
        if (order := _receive()) is None:
            return False
        agent, me = stack.enter_context(contextlib.closing(_Agent())), os.getpid()
        try:
            agent.start(order, forks)
            _send(Message("started"))
            agent.watch()
        except OSError as error:
            sys.exit(f"{error.strerror}: {error.filename}" if error.filename else str(error))
        finally:
            if os.getpid() == me:
                agent.kill()
        return agent.may_go_on
