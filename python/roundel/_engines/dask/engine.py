"""The engine for Dask DataFrames."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import dask
import pyarrow as pa
from dask.dataframe.utils import make_meta
from distributed import Client, get_client

from roundel._comm import settings
from roundel._data import sources
from roundel._engines.dask.crew import DaskCrew
from roundel._job import checks
from roundel._job.engine import Crew, Engine, Source, Workers
from roundel._job.prediction import Predict, extended, load_once
from roundel._job.task import Task
from roundel._pickling import Pickled


class DaskEngine(Engine):
    prepares_rows_first = True

    def schema(self, source: Source) -> pa.Schema:
        """pandas does not say what a column of objects holds, so the first partition with rows is asked."""
        df = source.df
        if any(dtype.name in ("object", "category") for dtype in df.dtypes):
            for partition in df.to_delayed():
                if (schema := dask.delayed(_schema_of)(partition).compute()) is not None:
                    return schema
        return sources.schema_of(make_meta(df))

    def start(self, task: Task, source: Source, workers: Workers) -> Crew:
        """The partitions become Arrow tables, which Dask keeps and spills until the ranks have them."""
        assert task.shard is not None
        client, columns = _client(), task.shard.columns
        size = checks.count_or("num_proc", workers.count, lambda: len(client.nthreads()))
        convert = dask.delayed(functools.partial(sources.to_table, columns=columns), "roundel-arrow")
        tables = client.compute(list(map(convert, _projected(source.df, columns).to_delayed())))
        sizes = client.gather(client.map(len, tables))
        if not any(sizes):
            raise ValueError("the data has zero rows")
        return DaskCrew(task, client, size, tables, sizes, workers.repeatable)

    def transform(self, source: Source, predict: Predict) -> Any:
        """It is lazy, and needs no client."""
        pickled, fields = Pickled(predict), predict.fields
        key = hashlib.sha256(pickled.data).hexdigest()
        model = dask.delayed(pickled, name=f"roundel-model-{key}", traverse=False)  # once in the graph
        meta = extended(make_meta(source.df), fields, [pa.array([], field.type) for field in fields])
        return source.df.map_partitions(_roundel_predict, model, key, meta=meta, enforce_metadata=False)


def _client() -> Client:
    try:
        client = get_client()
    except ValueError:
        raise ValueError(
            "a Dask DataFrame is read on a cluster, and there is no client: "
            "make a dask.distributed.Client first, or pass df.compute()"
        ) from None
    client.wait_for_workers(1, settings.start_timeout())
    return client


def _projected(df: Any, columns: Sequence[str] | None) -> Any:
    labels = {str(label): label for label in df.columns}
    return df if columns is None else df[[labels[name] for name in sources.needed(columns, list(labels))]]


def _schema_of(partition: Any) -> pa.Schema | None:
    return sources.schema_of(partition) if len(partition) else None


def _roundel_predict(partition: Any, model: Pickled, key: str) -> Any:  # the name shows in Dask's dashboard
    predict = load_once(key, model.open)
    return extended(partition, predict.fields, predict(sources.to_table(partition, predict.columns)))


ENGINE = DaskEngine()
