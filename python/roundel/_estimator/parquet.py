"""The frames that `fit_on_parquet` trains on: a store's training files, and perhaps its validation files."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.schema import choose
from roundel._estimator.store import FilesystemStore

HELD_OUT = "_roundel_validation"  # the column that marks the rows of the validation files


def locate(store: FilesystemStore, dataset_idx: int | None, validation: bool) -> list[str]:
    """Return the training path, and then the validation path if there is to be one."""
    paths = [store.get_train_data_path(dataset_idx), store.get_val_data_path(dataset_idx)][: 1 + validation]
    for path in paths:
        if not store.is_parquet_dataset(path):
            raise ValueError(f"fit_on_parquet found no Parquet files at {path}")
    return paths


def read_here(store: FilesystemStore, paths: list[str], columns: list[str]) -> pa.RecordBatchReader:
    """Return a stream of the rows, for local processes."""
    datasets = [store._open_parquet(path) for path in paths]
    names = choose(columns, datasets[0].schema)
    schema = pa.schema([*map(datasets[0].schema.field, names), (HELD_OUT, pa.bool_())])

    def batches() -> Iterator[pa.RecordBatch]:
        for held_out, dataset in enumerate(datasets):
            for batch in dataset.to_batches(columns=choose(names, dataset.schema)):
                marks = pa.array(np.full(len(batch), bool(held_out)))
                yield pa.RecordBatch.from_arrays([*batch.columns, marks], schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def read_on_spark(store: FilesystemStore, paths: list[str], columns: list[str]) -> Any:
    """Return a DataFrame of the rows. Spark reads only the columns that are used."""
    from pyspark.sql import SparkSession
    from pyspark.sql import functions as sql

    spark = SparkSession.active()
    # Spark takes a path as a pattern, and has its own name for S3.
    urls = [path.translate({ord(c): f"\\{c}" for c in "\\*?[]{}"}) for path in paths]
    urls = ["s3a" + url.removeprefix("s3") if url.startswith("s3://") else url for url in urls]
    first, *rest = (
        spark.read.parquet(url).withColumn(HELD_OUT, sql.lit(i > 0)) for i, url in enumerate(urls)
    )
    return first.unionByName(rest[0], allowMissingColumns=True) if rest else first
