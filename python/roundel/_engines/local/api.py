"""Running a function in fresh processes, here or over ssh."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from roundel._engines.local.crew import TaskCrew
from roundel._engines.local.elastic import program_on_hosts
from roundel._engines.local.hosts import Ssh, place_ranks
from roundel._engines.local.processes import Placement
from roundel._job import checks
from roundel._job.elastic_program import Limits, Seat, as_member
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
        host_discovery_script: a shell command that prints lines `host:slots`, or `host` with `slots`.
        min_num_proc, max_num_proc: the bounds of an elastic job. The first, or the script, makes it one.
        reset_limit: how often its workers may change.
        cooldown_range: the least and the most seconds for which a failure bans a host. By default, for ever.

    `np`, `min_np`, `max_np` and `network_interface` are deprecated spellings. `use_gloo`, `use_mpi`,
    `mpi_args` and `disable_cache` have no effect.
    """
    checks.check_one_controller(use_gloo, use_mpi)
    if min_np is not None or max_np is not None:
        warnings.warn(
            "min_np and max_np are deprecated; use min_num_proc and max_num_proc", DeprecationWarning, 2
        )
        min_num_proc, max_num_proc = min_np or min_num_proc, max_np or max_num_proc
    is_elastic = min_num_proc is not None or host_discovery_script is not None
    if not is_elastic and (max_num_proc, slots, reset_limit, cooldown_range) != (None,) * 4:
        raise ValueError("max_num_proc, slots, reset_limit and cooldown_range need min_num_proc or a script")
    if np is not None:
        warnings.warn("np is deprecated; use num_proc", DeprecationWarning, stacklevel=2)
        num_proc = np
    if network_interface is not None:
        warnings.warn("network_interface is deprecated; use network_interfaces", DeprecationWarning, 2)
        network_interfaces = network_interfaces or network_interface

    placement = Placement(
        [] if is_elastic else place_ranks(checks.check_count("num_proc", num_proc), hosts, hostfile),
        Ssh(ssh_port, ssh_identity_file),
        interfaces=checks.interface_names(network_interfaces),
        start_timeout=None if start_timeout is None else checks.check_timeout(start_timeout),
        env=checks.check_env(env),
        python=os.fspath(executable or sys.executable),
        verbose=bool(verbose),
    )
    task = Task.of(func, args := tuple(args), kwargs)
    if is_elastic:

        def start(seat: Seat, own: Placement) -> TaskCrew:
            output = Output(1, folder=output_filename, first=seat.rank)
            return TaskCrew(Task.of(as_member, (seat, func, args, kwargs or {})), own, output)

        limits = Limits.of(num_proc, min_num_proc, max_num_proc, None, reset_limit, cooldown_range)
        return program_on_hosts(limits, placement, start, host_discovery_script, slots, hosts, hostfile).run()
    return TaskCrew(task, placement, Output(placement.size, folder=output_filename)).attend().results()
