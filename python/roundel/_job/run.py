"""Running a function on a frame, on whichever engine has it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from roundel._job.engine import Source, Workers, open_frame
from roundel._job.supervisor import OnEvent
from roundel._job.task import ShardOptions, Task

T = TypeVar("T")


def run_job(
    fn: Callable[..., T],
    source: Source,
    workers: Workers,
    shard: ShardOptions,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    on_event: OnEvent | None = None,
) -> list[T]:
    """Start a crew, see it to its end, and return the results by rank. An elastic job has only one."""
    if workers.is_elastic and on_event and (offer := source.engine.offer(source, workers)):
        from roundel._job.elastic_job import ElasticJob  # a job without data starts sooner without tqdm

        return [ElasticJob(fn, source, workers, offer, shard).run(on_event)]
    task = Task.of(fn, args, kwargs, shard, source.engine.pickled)
    return source.engine.start(task, source, workers).attend(on_event).results()


def run_on_dataframe(
    fn: Callable[..., T],
    df: Any,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    columns: Sequence[str] | None = None,
    balance: bool = True,
    memory_limit: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[T]:
    """Call `fn(shard, *args, **kwargs)` on every rank, with the group initialised; return results by rank.

    Every row of `df` is in exactly one rank's `Shard`. A frame of Spark, Ray or Dask is read on its own
    cluster. Anything else that `Shard` accepts goes to local processes.

    Args:
        num_proc: the number of ranks. By default it is Spark's default parallelism, Ray's CPUs, Dask's
            workers, or this machine's cores.
        columns: the columns that the workers need. By default they get all.
        balance: move surplus rows between ranks, until shards differ by at most one row.
        memory_limit: the memory that each shard may take, in bytes or as a string such as `"2GB"`.
        storage_options: for the file system of a path, such as its credentials.

    Raises:
        ValueError: a column is missing, there are no rows, or the engine cannot run so many workers.
        TimeoutError: the cluster did not make room for the workers in time.
        WorkerError: a rank failed, died or froze.
    """
    shard = ShardOptions(columns, bool(balance), memory_limit)
    return run_job(fn, open_frame(df, None, storage_options), Workers(num_proc), shard, args, kwargs)
