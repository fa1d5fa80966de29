"""`roundel doctor`: what is installed, what would be used, and whether two ranks can work together."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import time
from collections.abc import Iterator

from roundel import __version__, _core
from roundel._comm import state
from roundel._comm.launchers import foreign
from roundel._engines.local.crew import TaskCrew
from roundel._engines.local.hosts import place_ranks
from roundel._engines.local.processes import Placement
from roundel._job.resources import usable_cores
from roundel._job.task import Task

_FRAMEWORKS = ("torch", "lightning", "pytorch-lightning", "keras", "tensorflow", "jax")
_ENGINES = ("pyspark", "ray", "vineyard")
_PACKAGES = ("numpy", "pyarrow", "pandas", *_FRAMEWORKS, *_ENGINES, "roundel-horovod")
_TRANSPORTS = {"shm": "shared memory", "tcp": "TCP"}


def main() -> int:
    for name, value in _facts():
        _show(name, value)
    chosen = _self_test("self-test", {})
    if chosen == "shm":  # other hosts are reached by TCP, so try that too
        chosen = _self_test("", {"ROUNDEL_TRANSPORT": "tcp"})
    return 0 if chosen else 1


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def build_report() -> str:
    """What `horovodrun --check-build` shows, in the form that scripts search."""
    has_torch = _version("torch") is not None
    nccl = has_torch and bool(importlib.import_module("roundel.torch").nccl_built())
    sections = {
        "Frameworks": {
            "TensorFlow": _has("tensorflow"),
            "PyTorch": has_torch,
            "JAX": _has("jax"),
            "Keras": _has("keras"),
            "NumPy": True,
        },
        "Controllers": {"MPI": False, "Gloo": True},
        "Tensor Operations": {"Shared memory": True, "TCP": True, "NCCL": nccl, "MPI": False, "Gloo": True},
    }
    lines = [f"Roundel v{__version__}:"]
    for title, entries in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in entries.items()]
    return "\n".join([*lines, "", "Roundel's own core stands in for Gloo. `roundel doctor` tells more."])


def _show(name: str, value: str) -> None:
    print(f"{name:<21}{value}", flush=True)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _facts() -> Iterator[tuple[str, str]]:
    yield "roundel", __version__
    yield (
        "python",
        f"{platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}",
    )
    for package in _PACKAGES:
        yield package, _version(package) or "not installed"
    java_home = os.environ.get("JAVA_HOME") or None
    yield "java", shutil.which("java", path=java_home and f"{java_home}/bin") or "not found; Spark needs it"
    yield "ssh", shutil.which("ssh") or "not found; remote hosts need it"
    yield "cores", str(usable_cores())
    yield "vector instructions", _core.vector_instructions()
    tcp_only = os.environ.get("ROUNDEL_TRANSPORT") == "tcp"
    yield "transports", "TCP" if tcp_only else "shared memory within a host, TCP between hosts"
    yield "interfaces", ", ".join(f"{name} {address}" for name, address in _core.interface_addresses())
    yield "launcher", _launcher()
    for name, value in sorted(os.environ.items()):
        if name.startswith(("ROUNDEL_", "HOROVOD_")):
            yield "setting", f"{name}={'(hidden)' if 'SECRET' in name else value}"


def _launcher() -> str:
    try:
        place = foreign.find_place()
    except ValueError as error:
        return str(error)
    return "none" if place is None else f"{place.launcher}: rank {place.rank} of {place.size}"


def _self_test(label: str, env: dict[str, str]) -> str | None:
    """Return the transport that two ranks used, or None if they failed."""
    started = time.monotonic()
    try:
        transport, _ = TaskCrew(Task.of(_reduce), Placement(place_ranks(2), env=env)).attend().results()
    except (RuntimeError, OSError) as error:
        _show(label, f"FAILED: {error}")
        return None
    _show(label, f"ok: 2 ranks over {_TRANSPORTS[transport]}, in {time.monotonic() - started:.1f} s")
    return str(transport)


def _reduce() -> str:
    import numpy as np

    from roundel._comm import collectives

    state.init()
    for length in (1, 1_000_003):  # small and large messages take different paths
        values = np.arange(length, dtype=np.float32) + 1
        total = collectives.allreduce(values * (state.rank() + 1), op=collectives.Sum)
        np.testing.assert_array_equal(total, values * 3, "allreduce gave a wrong sum")
    return state.transport(1 - state.rank())
