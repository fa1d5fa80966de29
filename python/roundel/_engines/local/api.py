"""Running a function in fresh processes, here or over ssh."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from roundel._engines.local.crew import TaskCrew
from roundel._engines.local.hosts import Ssh, place_ranks
from roundel._engines.local.processes import Placement
from roundel._job import checks
from roundel._job.output import Output
from roundel._job.task import Task

T = TypeVar("T")


def run(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | os.PathLike[str] | None = None,
    disable_cache: bool | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Iterable[str] | None = None,
    executable: str | os.PathLike[str] | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    env: Mapping[str, str] | None = None,
) -> list[T]:
    """Call `func(*args, **kwargs)` in `num_proc` fresh processes, and return the results by rank.

    `func` calls `init()` itself. If a rank fails, dies or freezes, the others are stopped and `WorkerError`
    is raised.

    Args:
        hosts: `"a:2,b:4"`, hosts with their slots, filled in order. By default all ranks run here.
        hostfile: a file with lines such as `a slots=2`, in place of `hosts`.
        start_timeout: seconds allowed for reaching each host, and for all ranks to call `init()`.
        ssh_port, ssh_identity_file: how remote hosts are reached.
        output_filename: a folder that also gets each rank's output, in `rank.N/stdout` and `stderr`.
        verbose: say what is started where.
        network_interfaces: the interfaces that ranks on different hosts may use.
        executable: the Python that the workers run. By default it is this one.
        env: variables for the ranks. Remote ones get only these, the search paths and the job's settings.

    `np` and `network_interface` are deprecated spellings. `use_gloo`, `use_mpi`, `mpi_args` and
    `disable_cache` have no effect. The other arguments are for elastic training, and raise
    `NotImplementedError`.
    """
    checks.check_one_controller(use_gloo, use_mpi)
    checks.refuse_elastic(
        min_num_proc=min_num_proc,
        max_num_proc=max_num_proc,
        slots=slots,
        reset_limit=reset_limit,
        cooldown_range=cooldown_range,
        host_discovery_script=host_discovery_script,
        min_np=min_np,
        max_np=max_np,
    )
    if np is not None:
        warnings.warn("np is deprecated; use num_proc", DeprecationWarning, stacklevel=2)
        num_proc = np
    if network_interface is not None:
        warnings.warn("network_interface is deprecated; use network_interfaces", DeprecationWarning, 2)
        network_interfaces = network_interfaces or network_interface

    placement = Placement(
        place_ranks(checks.check_count("num_proc", num_proc), hosts, hostfile),
        Ssh(ssh_port, ssh_identity_file),
        interfaces=checks.interface_names(network_interfaces),
        start_timeout=None if start_timeout is None else checks.check_timeout(start_timeout),
        env=checks.check_env(env),
        python=os.fspath(executable or sys.executable),
        verbose=bool(verbose),
    )
    task = Task.of(func, args, kwargs)
    return TaskCrew(task, placement, Output(placement.size, folder=output_filename)).attend().results()
