"""The options of a Spark job."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import IO

from roundel._engine import checks
from roundel._engine.environment import interface_variables, job_settings
from roundel._runtime import settings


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
    # The driver's own variables, which a backend passes on when it has been given none.
    _inherited: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.num_proc is not None:
            checks.check_count("num_proc", self.num_proc)
        checks.check_one_controller(self.use_gloo, self.use_mpi)
        self.timeout()
        for name, value in (self.env or {}).items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise TypeError(
                    f"env must map strings to strings, but its {name!r} is {type(value).__name__}"
                )

    def timeout(self) -> float:
        if self.start_timeout is None:
            return settings.start_timeout("HOROVOD_SPARK_START_TIMEOUT")
        return checks.check_timeout(self.start_timeout)

    def interfaces(self) -> tuple[str, ...]:
        return checks.interface_names(self.nics)

    def worker_environment(self, inherit: bool) -> dict[str, str]:
        unasked = {**job_settings(), **(self._inherited if inherit else {})}
        for name in ("ROUNDEL_SECRET", "MASTER_ADDR", "MASTER_PORT"):  # they may have been inherited
            unasked.pop(name, None)
        return {**unasked, **(self.env or {}), **interface_variables(self.interfaces())}
