"""The options of a Spark job."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import IO

from roundel._comm import settings
from roundel._job import checks
from roundel._job.environment import interface_variables, job_settings


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `roundel.spark.run` that follow `kwargs`, in its order."""

    num_proc: int | None = None
    start_timeout: float | None = None
    use_mpi: bool | None = None
    use_gloo: bool | None = None
    extra_mpi_args: str | None = None
    env: Mapping[str, str] | None = dataclasses.field(default=None, repr=False)
    stdout: IO[str] | None = None
    stderr: IO[str] | None = None
    verbose: int = 1
    nics: str | Iterable[str] | None = None
    prefix_output_with_timestamp: bool = False
    executable: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.num_proc is not None:
            checks.check_count("num_proc", self.num_proc)
        checks.check_one_controller(self.use_gloo, self.use_mpi)
        self.timeout()
        checks.check_env(self.env)

    def timeout(self) -> float:
        if self.start_timeout is None:
            return settings.start_timeout("HOROVOD_SPARK_START_TIMEOUT")
        return checks.check_timeout(self.start_timeout)

    def interfaces(self) -> tuple[str, ...]:
        return checks.interface_names(self.nics)

    def worker_environment(self) -> dict[str, str]:
        return {**job_settings(), **(self.env or {}), **interface_variables(self.interfaces())}
