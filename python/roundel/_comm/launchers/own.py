"""The environment of a rank that Roundel's own launcher started."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys

from roundel._comm.channel import Channel, Message
from roundel._comm.launch import Launch
from roundel._comm.launchers.board import ask_board
from roundel._comm.launchers.pulse import start_pulse
from roundel._comm.launchers.variables import is_under_torchrun, rank_and_size
from roundel._comm.settings import start_timeout
from roundel._errors import HorovodInternalError, lost_peer

DIAL_SECONDS = 30.0

_ADDRESS = "ROUNDEL_LAUNCHER_ADDRESS"
_SECRET = "ROUNDEL_LAUNCHER_SECRET"
_ONE_HOST = "ROUNDEL_LAUNCHER_ONE_HOST"


def job_variables(address: str, secret: str, one_host: bool) -> dict[str, str]:
    """Return what the launcher adds to every rank's environment."""
    host, _, port = address.partition("/")[2].partition(",")[0].rpartition(":")
    return {
        _ADDRESS: address,
        _SECRET: secret,
        _ONE_HOST: str(int(one_host)),
        # Only for programs that read them.
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": host.strip("[]"),
        "HOROVOD_GLOO_RENDEZVOUS_PORT": port,
    }


@dataclasses.dataclass(frozen=True)
class Job:
    rank: int
    size: int
    address: str  # the launcher's
    secret: str = dataclasses.field(repr=False)
    one_host: bool

    @staticmethod
    def from_environment() -> "Job | None":
        if _ADDRESS not in os.environ or is_under_torchrun():
            return None
        rank, size = rank_and_size("HOROVOD_RANK", "HOROVOD_SIZE")
        return Job(rank, size, os.environ[_ADDRESS], os.environ[_SECRET], os.environ[_ONE_HOST] == "1")

    @staticmethod
    def take_from_environment() -> "Job":
        """Read the job and remove it, so that no process started from here takes itself for a rank."""
        job = Job.from_environment()
        assert job is not None
        for name in (_ADDRESS, _SECRET, _ONE_HOST):
            del os.environ[name]
        return job

    def launch(self) -> Launch:
        secret = self.secret.encode()
        return Launch(self.rank, self.size, secret, self._share_address, self.one_host, gathers=True)

    @functools.cache  # noqa: B019 - so that it happens once, however often init() is called
    def keep_launcher_informed(self) -> None:
        """Let it notice if this program freezes, and name the peer instead if the loss of one ends it."""
        atexit.register(self._report_lost_peer)
        if pulse := start_pulse(self.address, self.secret, self.rank):
            pulse.socket.close()  # the beats go on through a copy, until the process ends

    def _share_address(self, address: str) -> str:
        shared = ask_board(
            self.address, self.secret.encode(), self.rank, address, DIAL_SECONDS, start_timeout()
        )
        if shared is None:
            raise HorovodInternalError("the connection to the launcher was lost during init()")
        return shared

    def _report_lost_peer(self) -> None:
        error = getattr(sys, "last_value", None)
        if (peer := lost_peer(error)) is not None:
            with contextlib.suppress(HorovodInternalError):
                channel = Channel.dial(self.address, self.secret.encode(), 1.0)
                channel.send(Message("lost peer", rank=self.rank, peer=peer, reason=str(error)))
                channel.socket.settimeout(1.0)
                channel.receive()  # the launcher hangs up once it has taken note
                channel.close()
