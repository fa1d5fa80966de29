"""The engine for Ray Datasets."""

import dataclasses
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.data import Dataset
from ray.data.dataset import MaterializedDataset

from roundel._data.held_out import marked
from roundel._engines.ray import datasets, placement
from roundel._engines.ray.blocks import BlockPart, Slice, read_block
from roundel._engines.ray.crew import RayCrew, offer_of
from roundel._engines.ray.options import RayBackend
from roundel._engines.ray.pickling import RayPickled
from roundel._engines.ray.team import Team
from roundel._job.assignment import assign
from roundel._job.engine import Crew, Engine, Offer, Source, Workers, engine_name
from roundel._job.prediction import Predict, extended, load_once
from roundel._job.reused_process import project_path
from roundel._job.run import run_job
from roundel._job.task import ShardOptions, Task

T = TypeVar("T")

_GPU_TASK_ROWS = 8192  # Ray does not give a task with a GPU whole blocks


class RayEngine(Engine):
    pickled = RayPickled

    def open(self, df: Dataset, backend: Any = None) -> Source:
        if not isinstance(backend, RayBackend | None):
            raise TypeError(
                f"the backend for a Ray Dataset must be a RayBackend, not {type(backend).__name__}"
            )
        return Source(self, df, df, backend)

    def schema(self, source: Source) -> pa.Schema | None:
        return datasets.schema_of_dataset(source.df, source.options or RayBackend()) or None

    def start(self, task: Task, source: Source, workers: Workers) -> Crew:
        """The Dataset is computed before the workers are placed, so neither waits for the other's CPUs."""
        assert task.shard is not None
        options = _options(source, workers)
        resources, use_current = options._resources(), options.use_current_placement_group
        size = int(options.num_proc or workers.bounded(placement.capacity(resources, use_current)))
        ds = datasets.projected(source.df, task.shard.columns)
        if not isinstance(ds, MaterializedDataset) and not (use_current and placement.current_group()):
            # A job that cannot be placed should say so before the work of computing its rows.
            placement.await_free(placement.Demand(resources, size), options._placement_timeout())
        blocks = datasets.blocks_of(ds, options)
        sizes = [block.rows for block in blocks]
        if not any(sizes):
            raise ValueError("the data has zero rows")
        is_local = not workers.repeatable if options.locality is None else options.locality
        homes = datasets.homes_of(blocks) if is_local else None
        strategy = "SPREAD" if len({*(homes or ())} - {None}) > 1 else "PACK"
        team = Team(placement.Demand(resources, size, 1, strategy, not workers.is_elastic), options)
        try:
            parts = [
                BlockPart([Slice(i, blocks[i].ref, *rows) for i, *rows in own], task.shard.columns)
                for own in assign(sizes, homes, team.nodes, task.shard.balance)
            ]
            return RayCrew(team, task, parts)
        except BaseException as error:
            team.abort(error)
            raise

    def offer(self, source: Source, workers: Workers) -> Offer:
        return offer_of(_options(source, workers))

    def join(self, source: Source, held_out: Source, columns: list[str]) -> Source:
        def with_mark(ds: Dataset, is_held_out: bool) -> Dataset:
            def roundel_mark(block: Any) -> Any:
                return marked(read_block(block, columns), is_held_out)

            ds = datasets.projected(ds, columns)
            return ds.map_batches(roundel_mark, batch_size=None, batch_format=None, zero_copy_batch=True)

        return dataclasses.replace(source, df=with_mark(source.df, False).union(with_mark(held_out.df, True)))

    def transform(self, source: Source, predict: Predict) -> Dataset:
        """It runs as tasks. A pool of actors would hold CPUs that earlier steps, or a later fit, may need."""
        ds: Dataset = source.df
        if isinstance(ds, MaterializedDataset) and ds.count() == 0:  # Ray calls nothing for an empty block
            known = ds.schema()
            types = (each if isinstance(each, pa.DataType) else pa.null() for each in known.types)
            fields = [*zip(known.names, types, strict=True), *predict.fields]
            return ray.data.from_arrow(pa.Table.from_batches([], pa.schema(fields)))
        key, ref, path = uuid.uuid4(), ray.put(RayPickled(predict)), project_path()

        def roundel_predict(block: Any) -> Any:  # the name shows in Ray's progress bars
            loaded = load_once(
                key, lambda: ray.get(ref).open(), path, next(map(str, ray.get_gpu_ids()), None)
            )
            return extended(block, loaded.fields, loaded(read_block(block, loaded.columns)))

        # By default a GPU is asked for only if one is free, since its holder may be waiting for these rows.
        is_free = predict.use_gpu is None and ray.available_resources().get("GPU", 0) >= 1
        on_gpus = (predict.use_gpu or is_free) and placement.has_gpu(True)
        options: Any = {"num_gpus": 1, "batch_size": _GPU_TASK_ROWS} if on_gpus else {"batch_size": None}
        # With no format a block comes as it is, so only its features are converted.
        return ds.map_batches(roundel_predict, batch_format=None, zero_copy_batch=True, **options)


def _options(source: Source, workers: Workers) -> RayBackend:
    options = source.options or RayBackend()
    if workers.count is not None:
        options = dataclasses.replace(options, num_proc=workers.count)
    # Every worker of an elastic job is to have a GPU, or none, however many it starts with.
    judged = dataclasses.replace(options, num_proc=workers.least) if workers.is_elastic else options
    return dataclasses.replace(options, use_gpu=with_gpus(judged, workers.use_gpu).use_gpu)


def with_gpus(options: RayBackend, use_gpu: bool | None) -> RayBackend:
    """Fill in what `options` leaves to the estimator."""
    if options.use_gpu is not None or use_gpu is False:
        return options
    on_gpus, use_current = dataclasses.replace(options, use_gpu=True), options.use_current_placement_group
    if use_gpu:  # as in Horovod, it falls back to the CPU where there is no GPU at all
        return on_gpus if placement.has_gpu(use_current) else options
    is_enough = placement.capacity(on_gpus._resources(), use_current) >= (options.num_proc or 1)
    return on_gpus if is_enough else options


ENGINE = RayEngine()


def run_on_dataframe(
    fn: Callable[..., T],
    df: Dataset,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    columns: Sequence[str] | None = None,
    balance: bool = True,
    memory_limit: int | str | None = None,
    **options: Any,
) -> list[T]:
    """As `roundel.run_on_dataframe`, for a Ray Dataset, with any further `options` of `RayBackend`.

    With `balance=False`, each block goes whole to one rank.
    """
    if engine_name(df) != "ray":
        raise TypeError(f"df must be a Ray Dataset, not {type(df).__name__}; see roundel.run_on_dataframe")
    source = ENGINE.open(df, RayBackend(num_proc, **options))
    return run_job(fn, source, Workers(), ShardOptions(columns, bool(balance), memory_limit), args, kwargs)
