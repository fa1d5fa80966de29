"""Keeping Ray off the network. It needs only the standard library, so that the benchmarks can use it too.

Left alone, Ray connects outward to learn its address, asks cloud metadata services where it is, reports usage
and listens on every interface. The settings here stop what is known, and a network namespace stops the rest.

    python tests/python/support/loopback.py COMMAND...
"""

import atexit
import ctypes
import fcntl
import os
import shutil
import site
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_REQUEST = struct.Struct("16sH22x")

RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # a cluster reports once even with statistics off
}


def confine():
    """Move this process, and all that it starts, to where there is only loopback, and set Ray up for that.

    Call it before any thread starts, which importing NumPy does: a thread stays where it was.
    """
    if is_confined():  # by a parent, as Ray's workers are
        return
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before it had been confined to loopback")
    if len(os.listdir("/proc/self/task")) > 1:
        raise RuntimeError("a process that has threads cannot be confined to loopback")
    if interfaces_up() != ["lo"]:
        _enter_namespace()
    assert interfaces_up() == ["lo"]
    make_home()


def make_home():
    """Give this process and its children a new folder for Ray's files."""
    home = tempfile.mkdtemp(prefix="home")  # a short name, since Ray keeps its sockets here
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(home, ignore_errors=True))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray looks for a cloud provider
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(RAY_SETTINGS, PYTHONUSERBASE=site.getuserbase(), HOME=home, RAY_TMPDIR=home)


def interfaces_up():
    with socket.socket() as probe:
        return [name for _, name in socket.if_nameindex() if _flags(probe, name) & _IFF_UP]


def is_confined():
    has_settings = RAY_SETTINGS.items() <= os.environ.items()
    return has_settings and (Path.home() / "ray_bootstrap_config.yaml").exists() and interfaces_up() == ["lo"]


def _flags(probe, name):
    return _REQUEST.unpack(fcntl.ioctl(probe, _SIOCGIFFLAGS, _REQUEST.pack(name.encode(), 0)))[1]


def _enter_namespace():
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)) != 0:
        raise OSError(ctypes.get_errno(), "a network namespace needs root, or user namespaces")
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, _REQUEST.pack(b"lo", _flags(probe, "lo") | _IFF_UP))


if __name__ == "__main__":
    confine()
    sys.exit(subprocess.call(sys.argv[1:]))
