"""The ssh command that reaches a remote host."""

import dataclasses
import os
import shlex
import shutil
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Ssh:
    port: int | None = None
    identity_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.port is not None and not (str(self.port).isdigit() and 0 < int(self.port) < 65536):
            raise ValueError(f"the ssh port must be from 1 to 65535, not {self.port!r}")
        if self.identity_file is not None and not os.path.isfile(os.path.expanduser(self.identity_file)):
            raise ValueError(f"the ssh identity file {os.fspath(self.identity_file)!r} does not exist")

    def command(self, host: str, remote: Sequence[str]) -> list[str]:
        if shutil.which("ssh") is None:
            raise ValueError(f"the host {host!r} is reached by ssh, which is not installed")
        command = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=20"]
        if self.port is not None:
            command += ["-p", str(self.port)]
        if self.identity_file is not None:
            command += ["-i", os.path.expanduser(self.identity_file)]
        return [*command, "--", host, "exec " + shlex.join(remote)]


def advice_on(refusal: str, host: str) -> str:
    """Return what to add to ssh's own words."""
    if "Host key verification failed" not in refusal:
        return ""
    return (
        f" ssh does not trust this host's key, and nobody can be asked. Log in once with `ssh {host}` and "
        "check the key, or set StrictHostKeyChecking in your ssh configuration"
    )
