"""Starts one host's ranks, passes on their output and their exits, and ends them when the driver goes.

It is a process of its own, here or behind ssh, and talks to the driver over its standard input and output.
So the command and the environment pass through no shell and appear in no command line, and the ranks are
ended even if the driver is killed outright.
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
from roundel._errors import HorovodInternalError
from roundel._job.ports import reserved_port
from roundel._job.resources import usable_cores

# Whatever comes before this line is the chatter of a remote login script.
GREETING = b"roundel agent, protocol 2\n"
GRACE_SECONDS = 1.0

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


class _Rank:
    """A rank's process, which leads a process group of its own."""

    def __init__(self, rank: int, command: list[str], cwd: str, env: dict[str, str]) -> None:
        self.rank = rank
        self.running = True
        pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=pipes["stdout"][1],
            stderr=pipes["stderr"][1],
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self.streams = {}
        for stream, (read_end, write_end) in pipes.items():
            os.close(write_end)
            os.set_blocking(read_end, False)
            self.streams[read_end] = stream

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
            status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            _send(Message("exit", rank=self.rank, status=status))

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
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._selector.register(0, selectors.EVENT_READ)

    def start(self, order: Message) -> None:
        threads = max(usable_cores() // len(order["ranks"]), 1)
        defaults = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
        for number, variables in order["ranks"]:
            env = {**defaults, **os.environ, **order["env"], **variables}
            env = {name: value for name, value in env.items() if name not in order["stale"]}
            rank = _Rank(number, order["command"], order["cwd"], env)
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
            self._stop(GRACE_SECONDS)
        for rank in self._ranks:
            if rank.running:
                rank.report_exit()

    def _stop(self, grace: float) -> None:
        if self._kill_at is None:
            for rank in self._ranks:
                rank.signal_group(signal.SIGTERM)
                rank.signal_group(signal.SIGCONT)  # a frozen rank cannot act on a signal
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + grace)


def main() -> None:
    os.write(1, GREETING)
    if (question := _receive()) is None:
        return
    with contextlib.ExitStack() as stack:
        ports, relay = question["ports"], question["relay"]
        port = stack.enter_context(reserved_port(range(*ports))) if ports else None
        _send(Message("ready", port=port, route=_route_to(*relay) if relay else None))
        if (order := _receive()) is not None:
            _run(order)


def _run(order: Message) -> None:
    agent = _Agent()
    try:
        agent.start(order)
        _send(Message("started"))
        agent.watch()
    except OSError as error:
        sys.exit(f"{error.strerror}: {error.filename}" if error.filename else str(error))
    finally:
        agent.kill()
