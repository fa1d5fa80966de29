"""The seam between Roundel and the engines, and the table that says whose a frame is."""

import abc
import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from roundel._job import checks
from roundel._job.supervisor import OnEvent, Supervisor
from roundel._job.task import Task
from roundel._pickling import Pickled

if TYPE_CHECKING:
    import pyarrow as pa

    from roundel._job.prediction import Predict

# By folder in `_engines`: the package and the name of its frames' class. Any other frame is "local".
_FRAMES = {
    "spark": ("pyspark.sql", "DataFrame"),
    "ray": ("ray.data", "Dataset"),
    "vineyard": ("roundel.vineyard", "Frame"),
    "dask": ("dask.dataframe", "DataFrame"),
}


@dataclasses.dataclass(frozen=True)
class Workers:
    """What a job asks of its engine."""

    count: int | None = None  # by default the backend's, or the engine's choice
    use_gpu: bool | None = False  # None takes GPUs if there are enough
    count_gpus: Callable[[], int] = lambda: 0  # on this machine
    repeatable: bool = False  # whether a rank's rows must not depend on where they lie
    least: int = 1  # these two bound the engine's choice
    most: int | None = None
    is_elastic: bool = False  # if so, a rank must be able to outlive the others
    libraries: Sequence[
        str
    ] = ()  # modules that every rank imports, and that a process may have when it forks

    def bounded(self, choice: float) -> int:
        return int(max(min(choice, self.most or choice), self.least))

    def size(self, default: Callable[[], int]) -> int:
        return self.bounded(default()) if self.count is None else checks.check_count("num_proc", self.count)


@dataclasses.dataclass(frozen=True)
class Offer:
    """What an engine has for a job whose workers come and go."""

    room: Callable[[int], float]  # for so many more workers, given those that the job has
    hire: Callable[[Task], "Crew"]  # starts one, without rows. Any thread may call it.
    timeout: float  # for too few workers to become enough
    loopback_only: bool = False  # whether all run on the driver's host
    interfaces: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Source:
    """A frame that its engine has opened."""

    engine: "Engine"
    df: Any  # as the user gave it
    rows: Any  # in a form that can be asked for its schema first
    options: Any = None  # the engine's own, from the backend
    held_out: "Source | None" = None  # see `Engine.join`

    @functools.cached_property
    def schema(self) -> "pa.Schema | None":
        """None if the engine knows no columns, since the frame has no rows."""
        return self.engine.schema(self)


class Crew(abc.ABC):
    """One task's workers, as the driver sees them."""

    supervisor: Supervisor

    @abc.abstractmethod
    def wait(self) -> None:
        """Start whatever does not run yet, and supervise until every rank is done."""

    @abc.abstractmethod
    def stop(self, cause: BaseException | None) -> None:
        """Give the workers back, and close the supervisor. `cause` is what `wait` raised, if it did."""

    def recalled(self) -> list[int]:
        """Return the ranks whose places the engine is about to take away. Any thread may call it."""
        return []

    def results(self) -> list[Any]:
        """Return each rank's, once."""
        by_rank = map(self.supervisor.results.pop, range(self.supervisor.size))
        return [Pickled.of_blobs(blobs).open() if blobs else None for blobs in by_rank]

    def attend(self, on_event: OnEvent | None = None) -> "Crew":
        """See the task to its end, or raise its first failure. `on_event` is called on this thread."""
        self.supervisor.on_event = on_event
        try:
            self.wait()
        except BaseException as error:
            self.stop(error)
            raise
        self.stop(None)
        return self


class Engine(abc.ABC):
    """The module `engine` in each folder of `_engines` has one, as `ENGINE`."""

    pickled = Pickled  # how a call and its result travel
    divides_by_bytes = False  # whether further columns may change which rank gets a row
    prepares_rows_first = False  # whether the wait for its workers is mostly the work of computing their rows

    def open(self, df: Any, backend: Any = None) -> Source:
        """Check an estimator's `backend`, and read nothing yet."""
        if backend is not None:
            raise ValueError(
                f"a backend needs a Spark DataFrame or a Ray Dataset, not {type(df).__name__}; "
                "give num_proc instead"
            )
        return Source(self, df, df)

    @abc.abstractmethod
    def schema(self, source: Source) -> "pa.Schema | None":
        """Return the schema that the workers will see. Where only rows can tell, the first ones decide."""

    @abc.abstractmethod
    def start(self, task: Task, source: Source, workers: Workers) -> Crew:
        """Give every row to exactly one rank, and have each rank run `worker.work`."""

    @abc.abstractmethod
    def transform(self, source: Source, predict: "Predict") -> Any:
        """Return a frame of the same kind, with the predicted columns after its own."""

    def offer(self, source: Source, workers: Workers) -> Offer | None:
        """Return None if workers cannot be added to a running job."""
        return None

    def keep(self, source: Source, columns: list[str]) -> Source:
        """Return a source whose `columns` can be read more than once."""
        return source

    def join(self, source: Source, held_out: Source, columns: list[str]) -> Source:
        """Return the `columns` of both as one source, with a column `HELD_OUT` that marks the second's rows.

        By default that is left to `start`.
        """
        return dataclasses.replace(source, held_out=held_out)

    def first_rows(self, source: Source, columns: list[str]) -> "pa.Table | None":
        """Return a few rows, if that takes no time."""
        return None

    def reaches_driver(self, source: Source) -> bool:
        """Return whether a running worker can."""
        return True

    def can_deliver(self, source: Source, shares_files: Callable[[], bool]) -> bool:
        """Return whether a running worker can reach the driver, or else `shares_files` with it."""
        return True


def engine_name(df: Any) -> str:
    """Tell without importing any engine, which need not be installed."""
    kinds = [(f"{kind.__module__}.", kind.__name__) for kind in type(df).__mro__]
    for engine, (package, name) in _FRAMES.items():
        if any(module.startswith(f"{package}.") and kind == name for module, kind in kinds):
            return engine
    return "local"


def open_frame(df: Any, backend: Any = None, storage_options: Any = None) -> Source:
    from roundel._data.files.stated import located  # a job without data starts sooner without pyarrow

    engine: Engine = importlib.import_module(f"roundel._engines.{engine_name(df)}.engine").ENGINE
    return engine.open(located(df, storage_options), backend)
