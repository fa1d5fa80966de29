"""The environment variables that shape a group, read so that a bad one is named."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence

from roundel._comm import cgroups
from roundel._comm.launch import Launch

# About 23 days. Python's sockets and timers overflow on much more, and "inf" is a way to ask for no limit.
LONGEST_WAIT = 2e6

_LOG_LEVELS = ("trace", "debug", "info", "warning", "error", "fatal")


@dataclasses.dataclass(frozen=True)
class Settings:
    interfaces: list[str]
    tcp_only: bool
    start_timeout: float
    timeout: float
    stall_warning: float
    stall_limit: float
    log_time: bool
    ports: list[int]
    encrypt: bool
    core_quota: int

    @staticmethod
    def read(launch: Launch) -> "Settings":
        """What `launch` says comes before the environment."""
        warning = _seconds("HOROVOD_STALL_CHECK_TIME_SECONDS", 60)
        limit = _seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0, zero_allowed=True)
        if flag("HOROVOD_STALL_CHECK_DISABLE"):
            warning = limit = 0
        if 0 < limit <= warning:
            raise ValueError(
                f"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS ({limit:g}) must exceed "
                f"HOROVOD_STALL_CHECK_TIME_SECONDS ({warning:g})"
            )
        quiet = _choice("HOROVOD_LOG_LEVEL", _LOG_LEVELS) in ("error", "fatal")
        return Settings(
            interfaces=interfaces(launch.interfaces),
            tcp_only=_choice("ROUNDEL_TRANSPORT", ("auto", "shm", "tcp")) == "tcp",
            start_timeout=launch.start_timeout or start_timeout(),
            timeout=timeout(),
            stall_warning=0 if quiet else warning,
            stall_limit=limit,
            log_time=not flag("HOROVOD_LOG_HIDE_TIME"),
            ports=_ports_besides(launch.meeting_port),
            encrypt=_choice("ROUNDEL_ENCRYPT", ("1", "0")) != "0",
            core_quota=max(int(min(cgroups.cpu_quota(), 1 << 16)), 1),
        )


def interfaces(given: Sequence[str] = ()) -> list[str]:
    """Return the network interfaces to listen on. Empty means all."""
    listed = os.environ.get("ROUNDEL_INTERFACE") or os.environ.get("HOROVOD_GLOO_IFACE", "")
    return [*given] or [name.strip() for name in listed.split(",") if name.strip()]


def port_range() -> range:
    """Return the TCP ports that a job may listen on. Empty means any."""
    if not (text := os.environ.get("ROUNDEL_PORT_RANGE", "").strip()):
        return range(0)
    match = re.fullmatch(r"([0-9]{1,5})\s*-\s*([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) <= 65535:
        raise _refusal("ROUNDEL_PORT_RANGE", "a first and a last port, such as 20000-20099")
    return range(int(match[1]), int(match[2]) + 1)


def _ports_besides(taken: int | None) -> list[int]:
    ports = [*port_range()]
    if ports == [taken]:
        raise _refusal("ROUNDEL_PORT_RANGE", f"wider than the port at which the ranks meet, {taken}")
    return [port for port in ports if port != taken]


def timeout(env: Mapping[str, str] = os.environ) -> float:
    return _seconds("ROUNDEL_TIMEOUT", 0, env=env) or _seconds("HOROVOD_GLOO_TIMEOUT_SECONDS", 60, env=env)


def start_timeout(variable: str = "HOROVOD_START_TIMEOUT", default: float = 600) -> float:
    return min(_seconds(variable, default), LONGEST_WAIT)


def forks() -> bool:
    """Return whether a local fit's workers may be forked from a process that has imported their framework."""
    return _choice("ROUNDEL_FORK", ("1", "0")) != "0"


def flag(name: str) -> bool:
    return _choice(name, ("0", "1", "false", "true", "no", "yes")) in ("1", "true", "yes")


def _choice(name: str, choices: Sequence[str]) -> str:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in choices:
        raise _refusal(name, f"one of {', '.join(choices)}")
    return value


def _seconds(
    name: str, default: float, zero_allowed: bool = False, env: Mapping[str, str] = os.environ
) -> float:
    text = env.get(name, "").strip()
    try:
        value = float(text) if text else None
    except ValueError:
        value = math.nan
    if value is None:
        return default
    if not (value > 0 or (zero_allowed and value == 0)):
        raise _refusal(name, "a positive number of seconds", env)
    return value


def _refusal(name: str, wanted: str, env: Mapping[str, str] = os.environ) -> ValueError:
    return ValueError(f"the environment variable {name} must be {wanted}, but is {env[name]!r}")
