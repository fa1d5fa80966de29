"""An agent that imports a framework once, and then forks its ranks instead of starting Python for each."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import os
import pathlib
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import NoReturn

_GPU_DRIVERS = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/dxg")
_HARMLESS_THREADS = {"jemalloc_bg_thd"}  # pyarrow's, which its allocator does without in a child


def preload(modules: Sequence[str], path: Sequence[str]) -> bool:
    """Import these, and return whether this process can still be forked safely."""
    sys.path[:] = path
    channel = os.dup(1)
    os.dup2(2, 1)  # what an import prints is no message to the driver
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
    except Exception:  # a fresh rank meets the same error, and reports it
        return False
    finally:
        sys.stdout.flush()
        os.dup2(channel, 1)
        os.close(channel)
        gc.freeze()  # so that a rank's collections neither visit these objects nor copy their pages
        gc.enable()
    return not _holds_gpu() and not _has_threads()


def _holds_gpu() -> bool:
    """CUDA cannot be used in the child of a process that has started it."""
    return any(
        os.path.realpath(fd).startswith(_GPU_DRIVERS) for fd in pathlib.Path("/proc/self/fd").iterdir()
    )


def _has_threads() -> bool:
    """A child would wait for ever for a thread's lock or work. OpenBLAS ends its own at a fork."""
    if threading.active_count() > 1:
        return True
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    others = [task for task in pathlib.Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    try:
        return any((task / "comm").read_text().strip() not in _HARMLESS_THREADS for task in others)
    except OSError:  # it was just ending
        return _has_threads()


def run_forked(program: str, folder: str, env: Mapping[str, str]) -> NoReturn:
    """Be a rank, which calls the `main` of that module."""
    preloaded = set(sys.modules)
    _start_afresh(folder, env)
    importlib.import_module(program).main()
    _exit_quickly(preloaded)


def _exit_quickly(preloaded: set[str]) -> NoReturn:
    """End as Python does, but leave the preloaded modules. Taking them apart is half of a small fit."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for name in sys.modules.keys() - preloaded:
        del sys.modules[name]
    gc.collect()
    left = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
    for stream in (*reversed(left), sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)


def _start_afresh(folder: str, env: Mapping[str, str]) -> None:
    """Redo what the imports would have done differently in a new process."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    importlib.invalidate_caches()  # the user may have written a module since
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = int(env["RANK"])
