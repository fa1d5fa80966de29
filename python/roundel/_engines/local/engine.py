"""The engine for frames that this process has or can read."""

import dataclasses
import importlib.util
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from roundel._comm import settings
from roundel._data import sources
from roundel._engines.local import spares
from roundel._engines.local.agent import PROGRAM
from roundel._engines.local.crew import TaskCrew, offer_here, parts_of
from roundel._engines.local.hosts import place_ranks
from roundel._engines.local.processes import Placement
from roundel._job.engine import Crew, Engine, Offer, Source, Workers
from roundel._job.prediction import Predict, extended
from roundel._job.resources import usable_cores
from roundel._job.task import Task

_FIRST_ROWS = 16


class LocalEngine(Engine):
    def open(self, df: Any, backend: Any = None) -> Source:
        return dataclasses.replace(super().open(df, backend), rows=sources.rereadable(df))

    def schema(self, source: Source) -> pa.Schema:
        return sources.schema_of(source.rows)

    def start(self, task: Task, source: Source, workers: Workers) -> Crew:
        assert task.shard is not None
        gpus = (lambda: 0) if workers.use_gpu is False else workers.count_gpus
        size = workers.size(lambda: gpus() or usable_cores())
        limit, libraries = task.shard.memory_limit, _to_preload(workers)
        if libraries:
            spares.take(libraries, size).release()  # it imports them while the rows are read
        parts = parts_of(source, task, lambda each, columns: sources.split(each.rows, size, columns, limit))
        return TaskCrew(task, Placement(place_ranks(size), libraries=libraries), parts=parts)

    def offer(self, source: Source, workers: Workers) -> Offer:
        return offer_here(workers)

    def transform(self, source: Source, predict: Predict) -> Any:
        df, fields, predict = source.df, predict.fields, predict.on_gpu("0")
        if isinstance(df, pa.RecordBatchReader):
            batches = (extended(batch, fields, predict(batch)) for batch in df)
            return pa.RecordBatchReader.from_batches(
                pa.schema([*df.schema, *fields], df.schema.metadata), batches
            )
        # Only the features go through Arrow: the index and the other columns may hold anything.
        if sources.is_a(df, "pandas", "DataFrame"):
            return extended(df, fields, predict(sources.to_table(df, predict.columns)))
        if sources.is_a(df, "polars", "DataFrame"):
            return _extended_polars(df, predict)
        if sources.is_a(df, "polars", "LazyFrame"):
            return _extended_polars(df.collect(), predict).lazy()
        if sources.is_a(df, "datasets", "Dataset"):
            return _extended_dataset(df, predict)
        data = df if isinstance(df, pa.Table | pa.RecordBatch) else sources.to_table(source.rows)
        return extended(data, fields, predict(data))

    def first_rows(self, source: Source, columns: list[str]) -> pa.Table | None:
        return sources.first_rows(source.rows, columns, _FIRST_ROWS)

    def keep(self, source: Source, columns: list[str]) -> Source:
        """A stream gives its rows only once, so they are put aside, on disk if they are many."""
        if not isinstance(source.rows, pa.RecordBatchReader | Iterator):
            return source
        return dataclasses.replace(source, rows=sources.split(source.rows, 1, columns)[0])


def _to_preload(workers: Workers) -> list[str]:
    if not workers.libraries or not settings.forks():
        return []
    # pyarrow imports pandas, if there is one, as soon as it is given a Python value.
    return [*workers.libraries, PROGRAM, *(["pandas"] if importlib.util.find_spec("pandas") else [])]


def _extended_dataset(df: Any, predict: Predict) -> Any:
    package = sys.modules["datasets"]
    added = pa.Table.from_arrays(predict(sources.to_table(df, predict.columns)), schema=predict.fields)
    if len(df):
        result = package.concatenate_datasets(
            [df, package.Dataset(added, fingerprint=uuid.uuid4().hex)], axis=1
        )
    else:
        result = package.Dataset(extended(df.data.table[:0], predict.fields, added.columns))
    return result.with_format(df.format["type"], **df.format["format_kwargs"])


def _extended_polars(df: Any, predict: Predict) -> Any:
    columns = predict(sources.to_table(df, predict.columns))
    return df.with_columns(map(sys.modules["polars"].Series, predict.fields.names, columns))


ENGINE = LocalEngine()
