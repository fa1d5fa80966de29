"""Horovod's `RayExecutor`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from roundel._engines.ray.actor import BaseHorovodWorker
from roundel._engines.ray.background import Background
from roundel._engines.ray.crew import RayCrew
from roundel._engines.ray.elastic import Callbacks, Elastic, discovery_in
from roundel._engines.ray.options import PLACEMENT_SECONDS, RayBackend
from roundel._engines.ray.pickling import RayPickled
from roundel._engines.ray.placement import Demand
from roundel._engines.ray.team import Team
from roundel._job import checks
from roundel._job.elastic_program import HostDiscovery, Limits
from roundel._job.engine import Crew
from roundel._job.task import Task

T = TypeVar("T")

_SETTLE_SECONDS = 0.2


@dataclasses.dataclass
class Settings:
    """What `RayExecutor.create_settings` returns."""

    timeout_s: float = 30
    ssh_identity_file: str | os.PathLike[str] | None = None
    ssh_str: str | None = dataclasses.field(default=None, repr=False)
    placement_group_timeout_s: float = PLACEMENT_SECONDS
    nics: str | Iterable[str] | None = None
    discovery: HostDiscovery | None = None

    def __post_init__(self) -> None:
        checks.check_positive("timeout_s", self.timeout_s)
        checks.check_positive("placement_group_timeout_s", self.placement_group_timeout_s)


class RayExecutor:
    """Long-lived Ray actors, one for each rank, that run functions together.

    Nothing is reserved until `start`. If a rank fails, dies or freezes, or the caller is interrupted, the
    actors are ended and their resources freed; `start` then makes new ones.

    Args:
        settings: from `create_settings`.
        num_workers: the number of ranks, packed on as few nodes as hold them.
        num_hosts, num_workers_per_host: in place of `num_workers`, that many ranks on each of so many nodes.
        cpus_per_worker: the CPUs that each rank reserves, and so its number of threads.
        use_gpu: reserve GPUs. Each rank sees all of the job's on its node, and its local rank picks one.
        gpus_per_worker: how many each rank reserves; by default one.
        use_current_placement_group: inside a placement group, as in a Tune trial, put the ranks in it.
        min_workers, max_workers: in place of `num_workers`, the bounds of an elastic job. Each call makes
            its own actors, for all the slots that there are, and returns the results of those that finish.
            With GPUs each sees only its own, and its `local_rank()` is 0.
        reset_limit, cooldown_range, elastic_timeout: as for `roundel.run`, and the seconds to wait for slots.
        override_discovery: if False, `settings.discovery` lists the hosts in place of Ray.
    """

    __module__ = "roundel.ray"

    def __init__(
        self,
        settings: Settings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, Settings):
            raise TypeError(f"settings must come from RayExecutor.create_settings(), not be {settings!r}")
        if min_workers is not None and num_workers is not None:
            raise ValueError("give num_workers, or min_workers for elastic training, not both")
        if max_workers is not None and min_workers is None:
            raise ValueError("max_workers needs min_workers; for a fixed number of ranks give num_workers")
        if min_workers is None and (reset_limit, cooldown_range) != (None, None):
            raise ValueError("reset_limit and cooldown_range need min_workers")
        if num_workers is None and num_hosts is None and min_workers is None:
            raise ValueError("give num_workers, or num_hosts with num_workers_per_host")
        self.settings = settings
        self._workers = None if num_workers is None else checks.check_count("num_workers", num_workers)
        self._hosts = None if num_hosts is None else checks.check_count("num_hosts", num_hosts)
        self._per_host = checks.check_count("num_workers_per_host", num_workers_per_host)
        self._options = RayBackend(
            cpus_per_worker=cpus_per_worker,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_worker,
            use_current_placement_group=use_current_placement_group,
        )
        self._team: Team | None = None
        self._background: Background | None = None
        self._elastic: Elastic | None = None
        self._make_executable: Callable[[], Any] | None = None  # of an elastic executor that has started
        if min_workers is not None:
            limits = Limits.of(None, min_workers, max_workers, elastic_timeout, reset_limit, cooldown_range)
            self._elastic = Elastic(limits, self._options, discovery_in(settings, override_discovery))

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | os.PathLike[str] | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = PLACEMENT_SECONDS,
        nics: str | Iterable[str] | None = None,
    ) -> Settings:
        """Return the settings for an executor.

        Args:
            timeout_s: seconds allowed for all ranks to call `init()`. Training may take any time.
            ssh_identity_file, ssh_str: the text is written to the file, if that is missing. Roundel itself
                uses no ssh on Ray.
            placement_group_timeout_s: seconds allowed for the resources to come free.
            nics: the network interfaces that ranks on different hosts may use.
        """
        settings = Settings(timeout_s, ssh_identity_file, ssh_str, placement_group_timeout_s, nics)
        if ssh_str:
            if ssh_identity_file is None:
                raise ValueError("ssh_str needs ssh_identity_file, the path to write it to")
            private = functools.partial(os.open, mode=0o600)
            with contextlib.suppress(FileExistsError), open(ssh_identity_file, "x", opener=private) as file:
                file.write(ssh_str)
        return settings

    @property
    def num_workers(self) -> int:
        """The number of ranks."""
        return self._workers or (self._hosts or 0) * self._per_host

    @property
    def workers(self) -> list[Any]:
        """The running actors, by rank. Each has the methods of `BaseHorovodWorker`."""
        return [*self._team.actors] if self._team else []

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the actors, set their environment, and build `executable_cls` in each.

        It does not call `init()`. Raises `TimeoutError` if Ray does not grant the resources in time.
        """
        if self._workers and self._hosts:
            raise AssertionError("give num_workers or num_hosts, not both")  # the type that Horovod raises
        if self._team and self._team.active:
            raise RuntimeError("this RayExecutor is already running; call shutdown() first")
        options = dataclasses.replace(
            self._options,
            placement_group_timeout_s=self.settings.placement_group_timeout_s,
            start_timeout=self.settings.timeout_s,
            nics=self.settings.nics,
            env=extra_env_vars,
        )
        if self._elastic is not None:
            self._elastic.options = options
            self._elastic.await_slots()
            make = executable_cls or (lambda: None)
            self._make_executable = functools.partial(make, *executable_args or (), **executable_kwargs or {})
            return
        build = _task(
            BaseHorovodWorker.start_executable, (executable_cls, executable_args, executable_kwargs)
        )
        if self._hosts:
            demand = Demand(options._resources(), self._hosts, self._per_host, "STRICT_SPREAD")
        else:
            demand = Demand(options._resources(), self.num_workers)
        self._team, self._background = Team(demand, options), None
        if executable_cls is not None:
            self._call(build, on_worker=True)

    def run(
        self,
        fn: Callable[..., T],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[T]:
        """Call `fn(*args, **kwargs)` on every rank, and return the results by rank.

        What `fn` leaves in its process is there for the next call, the initialised group included. A rank
        whose `fn` has returned counts as joined until all have. In an elastic job `callbacks` get, here,
        each dict that a worker gives to `ray_logger.log`.
        """
        if self._elastic is not None:
            if self._make_executable is None:
                raise RuntimeError("this RayExecutor is not running; call start()")
            return self._elastic.run(fn, tuple(args or ()), kwargs or {}, callbacks)
        return self._call(_task(fn, args, kwargs)).results()

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """As `run`, but return an `ObjectRef` for each rank at once. `ray.get` raises any `WorkerError`."""
        task, team = _task(fn, args, kwargs), self._running()
        self._background = self._background or Background(team)
        return self._background.serve(RayCrew(team, task))

    def execute(self, fn: Callable[[Any], T], callbacks: Callbacks = None) -> list[T]:
        """As `run`, calling `fn(executable)`: the object that `start` built, or None."""
        if self._elastic is not None:
            return self.run(lambda make: fn(make()), [self._make_executable], callbacks=callbacks)
        return self._call(_on_executable(fn), on_worker=True).results()

    def execute_single(self, fn: Callable[[Any], T]) -> T:
        """Call `fn(executable)` on rank 0 alone, and return its result. It cannot use collectives."""
        result: T = self._call(_on_executable(fn), on_worker=True, rank_0_only=True).results()[0]
        return result

    def shutdown(self) -> None:
        """End the actors, and remove the placement group if `start` made it. A repeat is harmless."""
        team, background = self._team, self._background
        self._team = self._background = self._make_executable = None
        if team is None:
            return
        if background is not None:
            background.join(_SETTLE_SECONDS)  # the caller may have had the results a moment before
            if background.busy:
                team.abort(None)
                background.join()
        team.dismiss()

    def _running(self) -> Team:
        if self._elastic is not None:
            raise NotImplementedError("an elastic RayExecutor has only run and execute")
        team = self._team
        if team is None or not team.active:
            cause = team.cause if team else None
            why = "" if cause is None else f", since {type(cause).__name__} ended its workers"
            raise RuntimeError(f"this RayExecutor is not running{why}; call start()") from cause
        return team

    def _call(self, task: Task, **options: Any) -> Crew:
        return RayCrew(self._running(), task, **options).attend()


_task = functools.partial(Task.of, pickled=RayPickled)


def _on_executable(fn: Callable[[Any], Any]) -> Task:
    if not callable(fn):
        raise TypeError(f"the function to run must be callable, not {type(fn).__name__}")
    return _task(BaseHorovodWorker.execute, (fn,))
