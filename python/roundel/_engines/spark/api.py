"""The public functions of roundel.spark."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, TypeVar

from roundel._engines.spark import crew
from roundel._engines.spark.classic import ClassicCluster
from roundel._engines.spark.engine import ENGINE
from roundel._engines.spark.options import Options
from roundel._engines.spark.sessions import active_cluster
from roundel._job.elastic_program import ElasticProgram, Limits, as_member
from roundel._job.engine import Source, Workers, engine_name
from roundel._job.run import run_job
from roundel._job.task import ShardOptions, Task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

T = TypeVar("T")


def run(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | os.PathLike[str] | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` in each task of one barrier stage, and return the results by rank.

    `fn` calls `init()` itself. The ranks on a host are consecutive. If a rank fails, dies or freezes, the
    Spark job is cancelled and `WorkerError` is raised.

    Args:
        num_proc: the number of ranks. By default it is Spark's default parallelism, or its slots if fewer.
        start_timeout: seconds allowed for slots to come free, and for all ranks to call `init()`. By default
            it is `HOROVOD_SPARK_START_TIMEOUT`, or 600.
        env: environment variables to set in the workers while `fn` runs.
        stdout, stderr: where the workers' output goes. By default it goes to the driver's own streams.
        verbose: from 2 up, say what is started.
        nics: the network interfaces that ranks on different hosts may use.
        prefix_output_with_timestamp: put the time before each line of output.
        executable: the Python that the workers run. By default it is Spark's.

    `use_mpi`, `use_gloo` and `extra_mpi_args` have no effect.
    """
    options = Options(
        num_proc=num_proc,
        start_timeout=start_timeout,
        use_mpi=use_mpi,
        use_gloo=use_gloo,
        extra_mpi_args=extra_mpi_args,
        env=env,
        stdout=stdout,
        stderr=stderr,
        verbose=verbose,
        nics=nics,
        prefix_output_with_timestamp=prefix_output_with_timestamp,
        executable=executable,
    )
    return crew.run_task(Task.of(fn, args, kwargs), options)


def run_on_dataframe(
    fn: Callable[..., T],
    df: "DataFrame",
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    columns: Sequence[str] | None = None,
    balance: bool = True,
    memory_limit: int | str | None = None,
    **options: Any,
) -> list[T]:
    """As `roundel.run_on_dataframe`, for a Spark DataFrame, with any further `options` of `run`.

    With `balance=False`, partition `p` of `df` goes whole to rank `p % num_proc`.
    """
    if engine_name(df) != "spark":
        raise TypeError(
            f"df must be a Spark DataFrame, not {type(df).__name__}; see roundel.run_on_dataframe"
        )
    source = Source(ENGINE, df, df, Options(num_proc, **options))
    return run_job(fn, source, Workers(), ShardOptions(columns, bool(balance), memory_limit), args, kwargs)


def run_elastic(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """As `run`, for a function that uses `elastic.run`. The results are the last group's, by rank.

    It submits `max_num_proc` tasks, and starts once `num_proc` of them run. Both bounds default to that.
    A task that fails is started again, as a new host, until it has failed `spark.task.maxFailures` times.
    """
    if not isinstance(cluster := active_cluster(), ClassicCluster):
        raise NotImplementedError(
            "the workers of run_elastic must reach the driver, which Spark Connect rules out"
        )
    options = Options(
        None,
        start_timeout,
        None,
        None,
        None,
        env,
        stdout,
        stderr,
        verbose,
        nics,
        prefix_output_with_timestamp,
    )
    Task.of(fn, args := tuple(args), kwargs)  # so that what cannot be sent is refused now
    first = cluster.default_size(options.timeout()) if num_proc is None else num_proc
    most, tries = max_np or max_num_proc or first, int(cluster.setting("spark.task.maxFailures", "4"))
    limits = Limits.of(first, min_np or min_num_proc, most, elastic_timeout, reset_limit)
    offer = crew.offer_of(cluster, options, Workers())
    return ElasticProgram(
        limits._replace(
            terms=limits.terms._replace(start_timeout=options.timeout()),
            ban=lambda failures: 0 if failures < tries else math.inf,
        ),
        lambda: {f"task {number}": 1 for number in range(most)},
        lambda seat: offer.hire(Task.of(as_member, (seat, fn, args, kwargs or {}))),
        offer.loopback_only,
        offer.interfaces,
        starts_at_once=False,
    ).run()
