"""Imports modules, then runs each program that a `warm_client` asks for in a fork of itself.

    python -P warm_server.py FOLDER MODULE...

It ends with its standard input. A module that has a file in FOLDER/absent is imported from there.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import io
import marshal
import os
import runpy
import selectors
import signal
import socket
import sys
import tempfile
import threading
import types
from importlib.machinery import PathFinder

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


class _Blocker:
    """A worker takes the driver's `sys.path`, which would lack the folder that hides a module."""

    def __init__(self, folder):
        self._folder = folder

    def find_spec(self, name, path=None, target=None):
        return PathFinder.find_spec(name, [self._folder]) if path is None else None


def _serve(listener):
    """Return a request, in a new process that leads a group, which ends when its client does."""
    selector = selectors.PollSelector()
    selector.register(0, selectors.EVENT_READ)
    selector.register(listener, selectors.EVENT_READ)
    running = {}  # by pid: its connection and its pidfd

    def signal_group(pid, number):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, number)

    while True:
        key, _ = selector.select()[0]
        if key.fd == 0:
            for pid in running:
                signal_group(pid, signal.SIGKILL)
            os._exit(0)
        elif key.fileobj is listener:
            client = listener.accept()[0]
            request = _read_request(client)
            if request and (pid := os.fork()) == 0:
                for each in (listener, client, *(end for ends in running.values() for end in ends)):
                    each.close()
                os.setpgid(0, 0)
                _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                return request
            if request:
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)  # whichever of the two runs first
                for fd in request[0]:
                    os.close(fd)
                running[pid] = client, io.FileIO(os.pidfd_open(pid))
                for end in running[pid]:
                    selector.register(end, selectors.EVENT_READ, pid)
        elif key.fileobj is (client := running[key.data][0]):
            if number := client.recv(1):
                signal_group(key.data, number[0])
            else:
                signal_group(key.data, signal.SIGKILL)
                selector.unregister(client)
        else:
            with contextlib.suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(key.data, 0)[1]))
            for end in running.pop(key.data):
                with contextlib.suppress(KeyError):
                    selector.unregister(end)
                end.close()


def _read_request(client):
    """Return None if the client was killed meanwhile."""
    size, fds, _, _ = socket.recv_fds(client, 4, 250)
    try:
        return fds, *marshal.loads(client.recv(int.from_bytes(size, "little"), socket.MSG_WAITALL))
    except (EOFError, ValueError, OSError):
        for fd in fds:
            os.close(fd)
        return None


def _enter_namespaces(pid):
    paths = {kind: f"/proc/{pid}/ns/{kind}" for kind in ("user", "net", "mnt")}
    for kind, path in paths.items():
        if os.readlink(path) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(path) as namespace:
                if _libc.setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def _take_files(received, numbers):
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*received, *numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def _python_path():
    return [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _become(received, pid, numbers, env, folder):
    """Take from the client all that a new process would inherit."""
    _take_files(received, numbers)
    _enter_namespaces(pid)
    os.chdir(folder)
    own_path = _python_path()
    os.environ.clear()
    os.environ.update(env)
    # Spark puts pyspark's archive first, whose modules would be compiled, and its index read, for every task.
    given = [entry for entry in _python_path() if not entry.endswith((".zip", ".jar"))]
    sys.path[:] = [*given, *(entry for entry in sys.path if entry not in own_path)]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    for name in ("numpy.random", "torch"):  # fresh processes would each draw their own numbers
        if name in sys.modules:
            sys.modules[name].seed()


def _run(arguments):
    """Do what `python ARGUMENTS` does."""
    flags = []
    while arguments[0] in ("-u", "-P"):
        flags.append(arguments.pop(0))
    first, *rest = arguments
    if first.startswith("-") and first not in ("-c", "-m"):
        sys.exit(f"a warm Python does not take {first}")
    if "-P" not in flags:
        sys.path.insert(0, {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first))))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv[:] = [first, *rest[1:]] if first in ("-c", "-m") else arguments
    if first == "-m":
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


def _status_of(call):
    try:
        call()
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) & 0xFF
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def main(folder, *modules):
    sys.meta_path.insert(0, _Blocker(os.path.join(folder, "absent")))
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or each fork's collections would visit, and so copy, all of it
    gc.enable()
    sys.executable = os.path.join(folder, "python")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(os.path.join(folder, "socket"))
    listener.listen(256)
    print("ready", flush=True)

    *inherited, arguments = _serve(listener)
    status = _status_of(lambda: _become(*inherited) or _run(arguments))
    _status_of(threading._shutdown)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)  # taking the modules apart would cost more than most programs do


if __name__ == "__main__":
    main(*sys.argv[1:])
