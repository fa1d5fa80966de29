"""The options of a Ray job."""

import dataclasses
from collections.abc import Iterable, Mapping

from roundel._comm import settings
from roundel._job import checks
from roundel._job.environment import interface_variables, job_settings

PLACEMENT_SECONDS = 100


@dataclasses.dataclass(frozen=True)
class RayBackend:
    """How a job on a Ray Dataset is run. An estimator takes one as its `backend`.

    Args:
        num_proc: the number of ranks. By default, as many as the cluster or the placement group can hold.
        cpus_per_worker: the CPUs that each rank reserves, and so its number of threads.
        use_gpu: reserve GPUs. Each rank sees all of the job's on its node, and its local rank picks one.
            By default an estimator's own `use_gpu` decides, and other jobs reserve none.
        gpus_per_worker: how many each rank reserves; by default one.
        use_current_placement_group: inside a placement group, as in a Tune trial, put the ranks in it.
        placement_group_timeout_s: seconds allowed for the resources to come free. By default it is
            `ROUNDEL_PLACEMENT_TIMEOUT`, or 100.
        start_timeout: seconds allowed for all ranks to join the group.
        locality: give ranks the blocks on their own node first. With False, a rank's rows depend only on the
            Dataset's order. By default it is True, except for a fit that must be repeatable.
        env: environment variables to set in the workers.
        nics: the network interfaces that ranks on different hosts may use.
    """

    __module__ = "roundel.ray"

    num_proc: int | None = None
    _: dataclasses.KW_ONLY
    cpus_per_worker: float = 1
    use_gpu: bool | None = None
    gpus_per_worker: float | None = None
    use_current_placement_group: bool = True
    placement_group_timeout_s: float | None = None
    start_timeout: float | None = None
    locality: bool | None = None
    env: Mapping[str, object] | None = dataclasses.field(default=None, repr=False)
    nics: str | Iterable[str] | None = None

    def __post_init__(self) -> None:
        if self.num_proc is not None:
            checks.check_count("num_proc", self.num_proc)
        if self.start_timeout is not None:
            checks.check_timeout(self.start_timeout)
        if self.gpus_per_worker and not self.use_gpu:
            raise ValueError(f"gpus_per_worker is {self.gpus_per_worker!r}, so use_gpu must be True")
        self._resources()
        self._placement_timeout()
        self._environment()

    def _resources(self) -> dict[str, float]:
        """What each rank reserves."""
        resources = {"CPU": checks.check_positive("cpus_per_worker", self.cpus_per_worker)}
        if self.use_gpu:
            gpus = 1 if self.gpus_per_worker is None else self.gpus_per_worker
            resources["GPU"] = checks.check_positive("gpus_per_worker", gpus)
        return resources

    def _placement_timeout(self) -> float:
        if self.placement_group_timeout_s is None:
            return settings.start_timeout("ROUNDEL_PLACEMENT_TIMEOUT", PLACEMENT_SECONDS)
        return checks.check_positive("placement_group_timeout_s", self.placement_group_timeout_s)

    def _environment(self) -> dict[str, str]:
        return {
            **job_settings(),
            **variables(self.env),
            **interface_variables(checks.interface_names(self.nics)),
        }


def variables(env: Mapping[str, object] | None) -> dict[str, str]:
    """Horovod's programs give numbers too."""
    if not isinstance(env, Mapping | None):
        raise TypeError(f"environment variables must be given as a dict, not as {type(env).__name__}")
    texts = {name: str(value) for name, value in (env or {}).items()}
    for name, text in texts.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name + text:
            raise ValueError(f"the environment variable {name!r} has a name or a value that none can have")
    return texts
