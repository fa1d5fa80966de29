"""The driver's agents that have a framework imported, kept from one local fit to the next."""

import atexit
import os
import pathlib
import sys
import threading
from collections.abc import Sequence

from roundel._comm.channel import Message
from roundel._engines.local import agent
from roundel._engines.local.agent_handles import AgentProcess, python_command
from roundel._job.environment import stale_names

_INHERITED = ("Umask", "Uid", "Gid", "Groups", "SigIgn", "Cpus_allowed", "Mems_allowed")


class Spare(AgentProcess):
    def __init__(self, heritage: object, defaults: dict[str, str], env: dict[str, str]) -> None:
        super().__init__(python_command(sys.executable, agent.__name__), defaults | env)
        self.heritage, self.defaults = heritage, defaults

    def release(self) -> None:
        with _lock:
            _idle.append(self)


_idle: list[Spare] = []
_lock = threading.Lock()


def take(modules: Sequence[str], ranks: int) -> Spare:
    """Return an agent that is importing these modules, or has. One that a new one would differ from ends."""
    stale, path = stale_names(), [os.path.abspath(entry) for entry in sys.path]
    env, defaults = (
        {name: value for name, value in os.environ.items() if name not in stale},
        agent.defaults(ranks),
    )
    heritage = sys.executable, env, path, _attributes()
    with _lock:
        sound = [each for each in _idle if each.heritage == heritage and each.process.poll() is None]
        # OpenMP reads its threads once. One agent with another number stays, as for `evaluate` after a fit.
        others = [each for each in sound if each.defaults != defaults][-1:]
        suitable = [each for each in sound if each.defaults == defaults]
        outdated = [each for each in _idle if each not in others + suitable]
        spare = suitable.pop() if suitable else None
        _idle[:] = others + suitable
    for each in outdated:
        each.end(is_patient=False)
    spare = spare or Spare(heritage, defaults, env)
    spare.channel.send(Message("preload", modules=modules, path=path))
    return spare


def _attributes() -> object:
    """Return what else a new process would have from this one."""
    me = pathlib.Path("/proc/thread-self")
    status = [
        line
        for line in (me / "status").read_bytes().splitlines()
        if line.partition(b":")[0].decode() in _INHERITED
    ]
    places = [os.readlink(me / name) for name in ("cwd", "ns/net", "ns/mnt")]
    return status, places, [(me / name).read_bytes() for name in ("limits", "cgroup")], os.nice(0)


@atexit.register
def end_all() -> None:
    """An agent also ends by itself once its driver has gone."""
    with _lock:
        while _idle:
            _idle.pop().end(is_patient=False)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_idle)  # dropping one would warn that its process still runs
    _idle.clear()


_inherited: list[Spare] = []
os.register_at_fork(after_in_child=_forget)
