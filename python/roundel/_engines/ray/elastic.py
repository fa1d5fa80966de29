"""Horovod's elastic programs on Ray: an actor for each slot that discovery finds."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import ray

from roundel._engines.ray import placement
from roundel._engines.ray.crew import hire
from roundel._engines.ray.options import RayBackend
from roundel._engines.ray.pickling import RayPickled
from roundel._job import checks
from roundel._job.elastic_program import ElasticProgram, HostDiscovery, Limits, Seat, as_member
from roundel._job.engine import Crew
from roundel._job.task import Task

T = TypeVar("T")
Callbacks = Iterable[Callable[[Any], object]] | None

_POLL_SECONDS = 0.5


class RayHostDiscovery(HostDiscovery):
    """Counts the workers that fit the total resources of each live node that is not draining."""

    def __init__(self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: float = 1) -> None:
        self.use_gpu, self.cpus_per_worker, self.gpus_per_worker = use_gpu, cpus_per_worker, gpus_per_worker

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Return the slots by each node's address."""
        wanted = {"CPU": self.cpus_per_worker} | ({"GPU": self.gpus_per_worker} if self.use_gpu else {})
        slots, draining = collections.Counter[str](), placement.draining_nodes()
        for node in (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining):
            slots[node["NodeManagerAddress"]] += placement.times(wanted, node["Resources"])
        return dict(+slots)


@dataclasses.dataclass
class Elastic:
    """What an executor needs to run a function elastically."""

    limits: Limits
    options: RayBackend
    discovery: HostDiscovery | None  # by default Ray's own nodes

    def await_slots(self) -> None:
        terms, began = self.limits.terms, time.monotonic()
        while (found := sum(self._discover().values())) < terms.first:
            if time.monotonic() - began > terms.timeout:
                raise TimeoutError(
                    f"the job needs {terms.first} slots, and has {found} after {terms.timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)

    def run(
        self, fn: Callable[..., T], args: Sequence[Any], kwargs: Mapping[str, Any], callbacks: Callbacks
    ) -> list[T]:
        Task.of(fn, args, kwargs, pickled=RayPickled)  # so that what cannot be sent is refused now
        listeners = list(callbacks or ())

        def start(seat: Seat) -> Crew:
            if self.options.use_gpu:  # its actor sees only its own
                seat = seat._replace(local_rank=0)
            return hire(
                Task.of(as_member, (seat, fn, args, kwargs), pickled=RayPickled), self.options, seat.host
            )

        interfaces = checks.interface_names(self.options.nics)
        program = ElasticProgram(self.limits, self._discover, start, interfaces=interfaces)
        return program.run(lambda event: [listener(event) for listener in listeners])

    def _discover(self) -> Mapping[str, int]:
        own = self.options._resources()
        discovery = self.discovery or RayHostDiscovery("GPU" in own, own["CPU"], own.get("GPU", 1))
        return discovery.find_available_hosts_and_slots()


def discovery_in(settings: Any, is_overridden: bool) -> HostDiscovery | None:
    if not is_overridden and getattr(settings, "discovery", None) is None:
        raise ValueError("with override_discovery=False, settings.discovery must be a HostDiscovery")
    return None if is_overridden else settings.discovery


@dataclasses.dataclass
class ElasticSettings:
    """What `ElasticRayExecutor.create_settings` returns."""

    limits: Limits
    nics: str | Iterable[str] | None = None
    discovery: HostDiscovery | None = None


class ElasticRayExecutor:
    """Horovod's older form of `RayExecutor(min_workers=...)`. A slot is a worker."""

    __module__ = "roundel.ray"

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        self.settings = settings
        options = RayBackend(
            cpus_per_worker=cpus_per_slot,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_slot,
            env=env_vars,
            nics=settings.nics,
        )
        self._elastic = Elastic(settings.limits, options, discovery_in(settings, override_discovery))

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: str | Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> ElasticSettings:
        """Return the settings. Of the further keywords, `cooldown_range` and `discovery` have an effect."""
        least, most = min_np or min_num_proc, max_np or max_num_proc
        limits = Limits.of(None, least, most, elastic_timeout, reset_limit, kwargs.get("cooldown_range"))
        return ElasticSettings(limits, nics, kwargs.get("discovery"))

    def start(self) -> None:
        """Wait until there are enough slots."""
        self._elastic.await_slots()

    def run(self, worker_fn: Callable[[], T], callbacks: Callbacks = None) -> list[T]:
        """Call `worker_fn()` on each worker, and return the results of those that finish."""
        return self._elastic.run(worker_fn, (), {}, callbacks)
