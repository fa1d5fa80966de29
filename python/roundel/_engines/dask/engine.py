"""The engine for Dask DataFrames."""

import contextlib
import functools
import hashlib
import uuid
from collections.abc import Sequence
from typing import Any

import dask
import pyarrow as pa
from dask.dataframe.utils import make_meta
from distributed import Client, get_client, secede

from roundel._comm import settings
from roundel._data import sources
from roundel._data.cells import pandas_names
from roundel._data.held_out import HELD_OUT, marked
from roundel._engines.dask.crew import DaskCrew
from roundel._engines.dask.host import own_gpu
from roundel._job.engine import Crew, Engine, Offer, Source, Workers
from roundel._job.prediction import Predict, extended, load_once
from roundel._job.reused_process import project_path
from roundel._job.task import Task
from roundel._pickling import Pickled


class DaskEngine(Engine):
    prepares_rows_first = True

    def schema(self, source: Source) -> pa.Schema:
        """pandas does not say what a column of objects holds, so the first partition with rows is asked."""
        df = source.df
        unknown = [label for label, dtype in df.dtypes.items() if dtype.name in ("object", "category")]
        schema = sources.schema_of(make_meta(df))
        partitions, count = df[unknown].to_delayed() if unknown else [], 1
        while partitions:
            asked, partitions, count = partitions[:count], partitions[count:], count * 8
            for found in filter(None, dask.compute(*map(dask.delayed(_schema_of), asked))):
                return pa.schema(found.field(f.name) if f.name in found.names else f for f in schema)
        return schema

    def start(self, task: Task, source: Source, workers: Workers) -> Crew:
        """The partitions become Arrow tables, which Dask keeps and spills until the ranks have them."""
        assert task.shard is not None
        client, columns = _client(), task.shard.columns
        workers.size(lambda: 1)  # a bad count is refused before the frame is computed
        tables = _tables(client, source.df, columns, None if source.held_out is None else False)
        if source.held_out is not None:
            tables += _tables(client, source.held_out.df, columns, True)
        lengths = client.map(len, tables)
        client.wait_for_workers(1, settings.start_timeout())  # an adaptive cluster grows once it has tasks
        sizes = client.gather(lengths)
        if not any(sizes):
            raise ValueError("the data has zero rows")
        return DaskCrew(
            task, client, workers.size(lambda: len(client.nthreads())), tables, sizes, workers.repeatable
        )

    def offer(self, source: Source, workers: Workers) -> Offer:
        client = _client()
        return Offer(
            room=lambda running: max(count := len(client.nthreads()), count and workers.least) - running,
            hire=lambda task: DaskCrew(task, client, 1, [], [], False),
            timeout=settings.start_timeout(),
        )

    def transform(self, source: Source, predict: Predict) -> Any:
        """It is lazy, and needs no client."""
        pickled, fields = Pickled(predict), predict.fields
        key = hashlib.sha256(pickled.data).hexdigest()
        model = dask.delayed(pickled, name=f"roundel-model-{key}", traverse=False)  # once in the graph
        meta = extended(make_meta(source.df), fields, [pa.array([], field.type) for field in fields])
        function = functools.partial(_roundel_predict, key=key, path=project_path())
        return source.df.map_partitions(function, model, meta=meta, enforce_metadata=False)


def _client() -> Client:
    with contextlib.suppress(ValueError):
        secede()  # within a task, the job may need its thread
    try:
        return get_client()
    except ValueError:
        raise ValueError(
            "a Dask DataFrame is read on a cluster, and there is no client: "
            "make a dask.distributed.Client first, or pass df.compute()"
        ) from None


def _tables(client: Client, df: Any, columns: Sequence[str] | None, is_held_out: bool | None) -> list[Any]:
    columns = columns if is_held_out is None else [name for name in columns or () if name != HELD_OUT]
    partitions = client.compute(_projected(df, columns).to_delayed())
    return client.map(
        _table, partitions, columns=columns, is_held_out=is_held_out, key=f"roundel-{uuid.uuid4()}"
    )


def _table(partition: Any, columns: Sequence[str] | None, is_held_out: bool | None) -> pa.Table:
    table = sources.to_table(partition, columns)
    return table if is_held_out is None else marked(table, is_held_out)


def _projected(df: Any, columns: Sequence[str] | None) -> Any:
    if columns is None:
        return df
    wanted = sources.needed(columns, pandas_names(make_meta(df)))  # a level of the index may be among them
    return df[[label for label in df.columns if str(label) in wanted]]


def _schema_of(partition: Any) -> pa.Schema | None:
    return sources.schema_of(partition) if len(partition) else None


def _roundel_predict(partition: Any, model: Pickled, key: str, path: list[str]) -> Any:
    predict = load_once(key, model.open, path, own_gpu() or None)
    return extended(partition, predict.fields, predict(sources.to_table(partition, predict.columns)))


ENGINE = DaskEngine()
