"""The process that `support.ranks` forks its ranks from."""

import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))

import cloudpickle
import pytest  # noqa: F401

from roundel._comm import state
from roundel._comm.launch import Launch


def enter_host(pid):
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "net"):
        path = f"/proc/{pid}/ns/{kind}"
        if os.readlink(path) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(path) as namespace:
                if libc.setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def be_rank(pipe):
    job = pipe.recv()

    def share_address(address):
        if not address:
            return pipe.recv()
        pipe.send(("address", address))
        return address

    try:
        os.environ.clear()
        os.environ.update(job["env"])
        if job["host"] is not None:
            enter_host(job["host"])
        state.set_launch(Launch(job["rank"], job["size"], job["secret"], share_address, job["host"] is None))
        fn, args = cloudpickle.loads(job["call"])
        if job["init"]:
            state.init()
        report = "result", cloudpickle.dumps(fn(job["rank"], job["size"], *args))
    except BaseException:
        report = "error", traceback.format_exc()
    state.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(report)


def serve(requests):
    while fds := socket.recv_fds(requests, 1, 3)[1]:
        if (pid := os.fork()) == 0:
            try:
                requests.close()
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
                os.dup2(fds[1], 1)
                os.dup2(fds[2], 2)
                be_rank(Connection(fds[0]))
            finally:
                os._exit(0)
        process = os.pidfd_open(pid)
        socket.send_fds(requests, [b"p"], [process])
        for fd in (process, *fds):
            os.close(fd)
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    os._exit(0)


for module in sys.argv[2:]:
    importlib.import_module(module)
gc.freeze()
serve(socket.socket(fileno=int(sys.argv[1])))
