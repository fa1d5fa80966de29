"""Running a function on a DataFrame. Its type picks the engine, and only that engine is imported."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from roundel._engine import checks, local
from roundel._engine.cores import usable_cores
from roundel._engine.hosts import place_ranks
from roundel._engine.kinds import is_ray_dataset, is_spark_frame
from roundel._engine.output import Output
from roundel._engine.processes import Placement
from roundel._engine.supervisor import OnEvent
from roundel._engine.task import ShardOptions, Task

if TYPE_CHECKING:
    import pyarrow as pa

    from roundel.ray._options import RayBackend

T = TypeVar("T")


def run_on_dataframe(
    fn: Callable[..., T],
    df: Any,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    columns: Sequence[str] | None = None,
    balance: bool = True,
    memory_limit: int | str | None = None,
) -> list[T]:
    """Call `fn(shard, *args, **kwargs)` on every rank, with the group initialised; return results by rank.

    Every row of `df` is in exactly one rank's `Shard`. A Spark DataFrame is trained on where it lies, in a
    barrier stage, and a Ray Dataset in actors. Anything else that `Shard` accepts goes to local processes.

    Args:
        num_proc: the number of ranks. By default it is Spark's default parallelism, Ray's CPUs, or this
            machine's cores.
        columns: the columns that the workers need. By default they get all.
        balance: move surplus rows between ranks, until shards differ by at most one row.
        memory_limit: the memory that each shard may take, in bytes or as a string such as `"2GB"`.

    Raises:
        ValueError: a column is missing, there are no rows, or the engine cannot run so many workers.
        TimeoutError: the cluster did not make room for the workers in time.
        WorkerError: a rank failed, died or froze.
    """
    if is_ray_dataset(df):
        from roundel.ray import _api

        return _api.run_on_dataframe(fn, df, args, kwargs, num_proc, columns, balance, memory_limit)
    task = Task.of(fn, args, kwargs, ShardOptions(balance, memory_limit))
    return _run_on(df, task, num_proc, columns)


def run_job(
    fn: Callable[[Any], T],
    df: Any,
    *,
    num_proc: int | None = None,
    columns: Sequence[str] | None = None,
    balance: bool = True,
    memory_limit: int | str | None = None,
    backend: Any = None,
    on_event: OnEvent | None = None,
    use_gpu: bool | None = False,
    repeatable: bool = False,
    local_gpus: Callable[[], int] = lambda: 0,
) -> list[T]:
    """As `run_on_dataframe`, with a backend's options and a receiver for the workers' events.

    Local processes are by default one for each of the `local_gpus`, if there are any.

    Only Ray needs the rest. `use_gpu` reserves GPUs, and None does so if there are enough. With `repeatable`,
    a rank's rows do not depend on where the blocks lie.
    """
    if backend is not None and num_proc is not None:
        raise ValueError("give either num_proc or backend, not both")
    shard = ShardOptions(balance, memory_limit)
    if is_ray_dataset(df):
        from roundel.ray import _call, _driver

        options = _driver.options_for_fit(_ray_options(backend, num_proc), use_gpu, repeatable)
        return _driver.run_on_dataset(_call.Work.of(fn, shard=shard), df, columns, options, on_event)
    return _run_on(df, Task.of(fn, shard=shard), num_proc, columns, backend, on_event, local_gpus)


def schema_of(df: Any, backend: Any = None) -> "pa.Schema":
    """Return the Arrow schema of any frame. Only a Ray Dataset may have to compute some rows for that."""
    if is_ray_dataset(df):
        from roundel.ray._datasets import schema_of_dataset

        return schema_of_dataset(df, _ray_options(backend))
    if is_spark_frame(df):
        from roundel.spark._columns import arrow_schema

        return arrow_schema(df)
    from roundel._data import sources

    return sources.schema_of(df)


def _ray_options(backend: Any, num_proc: int | None = None) -> "RayBackend":
    from roundel.ray._options import RayBackend

    if not isinstance(backend, RayBackend | None):
        raise TypeError(f"the backend for a Ray Dataset must be a RayBackend, not {type(backend).__name__}")
    return backend or RayBackend(num_proc)


def _run_on(
    df: Any,
    task: Task,
    num_proc: int | None,
    columns: Sequence[str] | None,
    backend: Any = None,
    on_event: OnEvent | None = None,
    local_gpus: Callable[[], int] = lambda: 0,
) -> list[Any]:
    if is_spark_frame(df):
        from roundel.spark import _driver
        from roundel.spark._options import Options
        from roundel.spark.common.backend import SparkBackend

        if backend is not None and not isinstance(backend, SparkBackend):
            raise TypeError(f"only a SparkBackend can hand rows to its workers, not {type(backend).__name__}")
        options = Options(num_proc) if backend is None else backend._options()
        return _driver.run_on_frame(task, df, columns, options, on_event)
    if backend is not None:
        raise ValueError(
            f"a backend needs a Spark DataFrame or a Ray Dataset, not {type(df).__name__}; "
            "give num_proc instead"
        )

    from roundel._data import sources

    if sources.is_vineyard_frame(df):
        from roundel.vineyard._driver import run_on_frame

        return run_on_frame(task, df, num_proc, columns, on_event)
    size = local_gpus() or usable_cores() if num_proc is None else checks.check_count("num_proc", num_proc)
    parts = sources.split(df, size, columns, task.shard.memory_limit if task.shard else None)
    return local.run_task(task, Placement(place_ranks(size)), Output(size), parts, on_event)
