"""The engine for Spark DataFrames."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import lit

from roundel._data.held_out import HELD_OUT
from roundel._engines.spark.backend import SparkBackend
from roundel._engines.spark.classic import ClassicCluster
from roundel._engines.spark.crew import crew_for, offer_of
from roundel._engines.spark.layout import arrow_schema
from roundel._engines.spark.options import Options
from roundel._engines.spark.predictions import append_predictions, quoted
from roundel._engines.spark.sessions import cluster_of, is_connect
from roundel._job.engine import Crew, Engine, Offer, Source, Workers
from roundel._job.prediction import Predict
from roundel._job.task import Task


class SparkEngine(Engine):
    divides_by_bytes = prepares_rows_first = True

    def open(self, df: DataFrame, backend: Any = None) -> Source:
        if not isinstance(backend, SparkBackend | None):
            raise TypeError(f"only a SparkBackend can hand rows to its workers, not {type(backend).__name__}")
        return Source(self, df, df, backend and backend._options())

    def schema(self, source: Source) -> pa.Schema:
        return arrow_schema(source.df)

    def start(self, task: Task, source: Source, workers: Workers) -> Crew:
        df = source.df
        if df.isStreaming:
            raise ValueError("a streaming DataFrame has no end, so it cannot be trained on; use foreachBatch")
        options = source.options or Options(workers.count)
        return crew_for(task, cluster_of(df.sparkSession), options, df, workers)

    def offer(self, source: Source, workers: Workers) -> Offer | None:
        cluster = cluster_of(source.df.sparkSession)
        if not isinstance(cluster, ClassicCluster):
            return None
        return offer_of(cluster, source.options or Options(), workers)

    def transform(self, source: Source, predict: Predict) -> DataFrame:
        return append_predictions(source.df, predict)

    def join(self, source: Source, held_out: Source, columns: list[str]) -> Source:
        first, second = (
            each.df.select(*map(quoted, columns), lit(each is held_out).alias(HELD_OUT))
            for each in (source, held_out)
        )
        return dataclasses.replace(source, df=first.union(second))

    def reaches_driver(self, source: Source) -> bool:
        return not is_connect(source.df.sparkSession)

    def can_deliver(self, source: Source, shares_files: Callable[[], bool]) -> bool:
        if not is_connect(session := source.df.sparkSession):
            return True
        one_task = dataclasses.replace(source.options or Options(), num_proc=1)
        return all(crew_for(Task.of(shares_files), cluster_of(session), one_task).attend().results())


ENGINE = SparkEngine()
