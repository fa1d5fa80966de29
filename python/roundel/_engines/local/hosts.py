"""Host lists, the ranks that each host gets, and the ssh command that reaches one."""

import dataclasses
import functools
import ipaddress
import os
import re
import shlex
import shutil
import socket
from collections.abc import Sequence

from roundel import _core

# A name never starts with a dash, so ssh cannot take it for an option.
_NAME = r"(?P<name>\w[\w.@-]*|\[[0-9A-Fa-f:.]+\])"
_SLOTS = r"(?P<slots>[1-9][0-9]*)"
_LIST_ENTRY = re.compile(rf"{_NAME}(?::{_SLOTS})?")
_FILE_ENTRY = re.compile(rf"{_NAME}(?:(?::|\s+slots\s*=\s*){_SLOTS})?(?:\s+max[_-]slots\s*=\s*[0-9]+)?")


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    ranks: range

    @functools.cached_property
    def is_this_machine(self) -> bool:
        """Whether its ranks can be started without ssh."""
        own_name = socket.gethostname()
        if self.name in ("localhost", "127.0.0.1", "::1", own_name, own_name.partition(".")[0]):
            return True
        try:
            found = [] if "@" in self.name else socket.getaddrinfo(self.name, None)
        except (OSError, UnicodeError):  # ssh may still know the name, from its configuration
            return False
        own_addresses = {address for _, address in _core.interface_addresses()}
        return any(entry[4][0] in own_addresses for entry in found)

    @property
    def shares_loopback(self) -> bool:
        """Whether its ranks can reach this process on loopback."""
        try:
            return self.is_this_machine or ipaddress.ip_address(self.name.rpartition("@")[2]).is_loopback
        except ValueError:
            return False


def listed_slots(num_proc: int, hosts: str | None, hostfile: str | os.PathLike[str] | None) -> dict[str, int]:
    """Return each host's, having checked that they are enough."""
    if hosts is not None and hostfile is not None:
        raise ValueError("give either hosts or a host file, not both")
    if hostfile is not None:
        entries = _read_file(hostfile)
    elif hosts is not None:
        entries = [_parse(_LIST_ENTRY, entry.strip(), "host list", "host:2") for entry in hosts.split(",")]
    else:
        entries = [("localhost", num_proc)]

    slots: dict[str, int] = {}
    for name, count in entries:
        slots[name] = slots.get(name, 0) + count
    if (total := sum(slots.values())) < num_proc:
        raise ValueError(f"{num_proc} processes were asked for, but the hosts have only {total} slots")
    return slots


def slots_in(lines: str, default: int | None) -> dict[str, int]:
    """Read what a discovery script has printed."""
    slots = {}
    for line in filter(None, map(str.strip, lines.splitlines())):
        name, count = _parse(_LIST_ENTRY, line, "the discovery script", "host:2")
        if (is_bare := line.strip("[]") == name) and default is None:
            raise ValueError(f"the discovery script gives {line!r} no slots, and --slots-per-host is not set")
        slots[name] = default if is_bare and default else count
    return slots


def place_ranks(
    num_proc: int, hosts: str | None = None, hostfile: str | os.PathLike[str] | None = None
) -> list[Host]:
    """Fill the hosts in the order listed, and leave out those that are not needed."""
    slots = listed_slots(num_proc, hosts, hostfile)
    placed = []
    first = 0
    for name, count in slots.items():
        if first < num_proc:
            placed.append(Host(name, range(first, min(first + count, num_proc))))
        first += count
    return placed


def count_slots(hosts: str) -> int:
    return sum(_parse(_LIST_ENTRY, entry.strip(), "host list", "host:2")[1] for entry in hosts.split(","))


def _read_file(path: str | os.PathLike[str]) -> list[tuple[str, int]]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = [line.partition("#")[0].strip() for line in file]
    except OSError as error:
        raise ValueError(f"cannot read the host file {os.fspath(path)!r}: {error.strerror}") from None
    return [
        _parse(_FILE_ENTRY, line, f"{os.fspath(path)}, line {number}", "host slots=2")
        for number, line in enumerate(lines, start=1)
        if line
    ]


def _parse(pattern: re.Pattern[str], entry: str, source: str, example: str) -> tuple[str, int]:
    if not (match := pattern.fullmatch(entry)):
        raise ValueError(f"{source}: {entry!r} is not a host with at least one slot, such as {example!r}")
    return match["name"].strip("[]"), int(match["slots"] or 1)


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
